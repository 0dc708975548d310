"""Learns from one journal in the dead app's own Python: `python -m ... JOURNAL IMPORT_PATH...`."""

import contextlib
import sys

from xcompat.launchers import lending

if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    lending.borrow()
    from pathlib import Path

    from xcompat.launchers.crashes import settle

    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(settle(Path(sys.argv[1]), announce=False))
