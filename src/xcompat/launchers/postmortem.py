"""Learns from one journal in the dead app's own Python: `python -m ... JOURNAL IMPORT_PATH...`."""

import contextlib
import sys

from xcompat.process import dependencies

if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    dependencies.borrow()
    from pathlib import Path

    from xcompat.learning.crashes import settle

    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(settle(Path(sys.argv[1]), announce=False))
