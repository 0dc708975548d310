import os
import sys

# `python -m` puts the current folder first, where an app's json.py would replace Python's own.
if sys.path[:1] == [os.getcwd()]:
    del sys.path[0]

try:
    from xcompat.cli.app import main

    main()
except ModuleNotFoundError as missing:  # Under `xcompat run`, an app's Python has xcompat without these.
    if missing.name not in ("typer", "click", "rich"):
        raise
    from xcompat.text import say

    say(
        f"This Python lacks {missing.name}, which the command needs. To test it, use the xcompat that you "
        f'installed, without `run`: xcompat probe --app "{sys.executable}"'
    )
    sys.exit(2)
