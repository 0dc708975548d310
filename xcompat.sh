#!/bin/sh
# Every command of xcompat, with nothing to install: sh xcompat.sh --help
# It takes the Python of the app that this folder is an extension of, or else the system's.
here=$(dirname -- "$0")
app=$here/../..
for python in "$XCOMPAT_PYTHON" "$app/venv/bin/python" "$app/.venv/bin/python" "$app/env/bin/python" python3 python; do
    if command -v "$python" >/dev/null 2>&1; then
        exec "$python" "$here/src/xcompat/launchers/boot/xcompat_command.py" "$@"
    fi
done
echo "xcompat: found no Python. Set XCOMPAT_PYTHON to the one that starts your app." >&2
exit 2
