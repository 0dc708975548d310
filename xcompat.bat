@echo off
rem Every command of xcompat, with nothing to install: xcompat --help
rem It takes the Python of the app that this folder is an extension of, or else the system's.
setlocal
set "python="
if defined XCOMPAT_PYTHON set "python=%XCOMPAT_PYTHON:"=%"
for %%F in (venv\Scripts .venv\Scripts env\Scripts env python_embeded ..\python_embeded ..\python_embedded ..\system\python) do (
    if not defined python if exist "%~dp0..\..\%%F\python.exe" set "python=%~dp0..\..\%%F\python.exe"
)
for %%P in (py python) do (
    if not defined python %%P -c "" >nul 2>nul && set "python=%%P"
)
if not defined python (
    echo xcompat: found no Python. Set XCOMPAT_PYTHON to the python.exe that starts your app. 1>&2
    exit /b 2
)
"%python%" "%~dp0src\xcompat\launchers\boot\xcompat_command.py" %*
exit /b %ERRORLEVEL%
