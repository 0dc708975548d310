import os
import sys

# `python -m` puts the current folder first, where an app's json.py would replace Python's own.
if sys.path[:1] == [os.getcwd()]:
    del sys.path[0]

from xcompat.cli.app import main

main()
