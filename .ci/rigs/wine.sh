#!/bin/bash
# Windows Python 3.10 with torch 2.7.1 (CPU) under Wine. Run it as $XCOMPAT_RIGS/wine/python.
source "$(dirname "$0")/common.sh"
need_packages wine wine64 gcc-mingw-w64-x86-64-win32
start

conda_prefix "$rig/windows" --platform win-64 python=3.10
rm -rf "$rig/windows/lib" "$rig/windows/bin" # A lower-case lib/ would shadow Lib/.

install() {
    python3 -m pip install --quiet --quiet --no-compile --platform win_amd64 --python-version 3.10 \
        --only-binary=:all: --target "$rig/windows/Lib/site-packages" "$@"
}
# pip reads markers for the host, so what only Windows or Python 3.10 needs is listed by hand.
install "${requirements[@]}" numpy pip colorama exceptiongroup tomli \
    setuptools typing-extensions sympy networkx jinja2 fsspec
install --no-deps torch==2.7.1

# Wheels written in Rust need this system DLL, which Wine 8 lacks.
x86_64-w64-mingw32-gcc -shared -x c -o "$rig/windows/bcryptprimitives.dll" - <<'C'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL ProcessPrng(BYTE *data, SIZE_T size) { return RtlGenRandom(data, size); }
C

cat >"$rig/python" <<'WRAPPER'
#!/bin/bash
rig=$(dirname "$(readlink -f "$0")")
export WINEPREFIX=$rig/prefix WINEARCH=win64 WINEDEBUG=-all
export WINEDLLOVERRIDES="mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d;ucrtbase=n,b"
export KMP_AFFINITY=disabled # Intel OpenMP asks for NUMA calls that Wine lacks.
set -o pipefail
# Debian's Wine has no preloader, so a randomised heap may land on a page that Windows needs, and the start fails.
if setarch -R true 2>/dev/null; then wine=(setarch -R wine); else wine=(wine); fi # A container may refuse it.
# Python under Wine cannot use a file as a standard stream, so each one goes through a pipe.
{ : | "${wine[@]}" "$rig/windows/python.exe" "$@" 2>&1 >&3 3>&- | cat >&2; } 3>&1 | cat
WRAPPER
chmod +x "$rig/python"

export WINEPREFIX=$rig/prefix WINEARCH=win64 WINEDEBUG=-all
export WINEDLLOVERRIDES="mscoree,mshtml=;winemenubuilder.exe=d"
{ wineboot --init && wine winecfg -v win10 && wineserver --wait; } </dev/null >/dev/null 2>&1
"$rig/python" -c "import cffi, pytest, torch, typer"
finish
