"""Overhear an app's error output while it still sees the kind of stream that it was given."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

from xcompat.launchers import stderr_relay
from xcompat.learning.exit_watcher import bare_python

_SCREEN_LINES, _KEPT_BYTES = 2000, 1 << 19


class StderrCapture:
    """Give the app `stdout` and `stderr` (None: inherit), call `finish` when it has ended."""

    def __init__(self) -> None:
        self.stdout: int | None = None
        self.stderr: int | None = None
        self._kept = b""  # In memory only, since an app may print its secrets.
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._screen_before = _windows_screen()
        if self._screen_before is None:
            with contextlib.suppress(OSError):  # With no stderr there is nothing to overhear.
                self._start_relay()

    def _start_relay(self) -> None:
        # One channel for both keeps their lines in order.
        shared = os.fstat(2).st_ino != 0 and os.path.sameopenfile(1, 2)
        reader, writer = _terminal_like_stderr() or os.pipe()
        try:  # Out of the terminal's reach, so that it passes on what the app says after Ctrl-C.
            self._relay = subprocess.Popen(
                bare_python(stderr_relay.__file__), 0, stdin=reader, stdout=2, stderr=subprocess.PIPE,
                start_new_session=True, creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )  # fmt: skip
        finally:
            os.close(reader)
        self.stdout, self.stderr = writer if shared else None, writer
        self._keeper.start()

    def _keep(self) -> None:
        with self._relay as relay:
            while relay.stderr and (chunk := relay.stderr.read(1 << 16)):
                self._kept = self._kept[-_KEPT_BYTES:] + chunk

    def finish(self) -> str:
        """The end of what the app printed."""
        if self._screen_before is not None:
            screen, last_seen = _windows_screen() or "", self._screen_before[-500:]
            return screen.rpartition(last_seen)[2] if last_seen else screen
        if self.stderr is None:
            return ""
        if sys.platform != "win32":
            signal.signal(signal.SIGWINCH, signal.SIG_DFL)
        os.close(self.stderr)
        self._keeper.join(1)  # The app may have left a process running.
        return self._kept.replace(b"\0", b"").decode("utf-8", "replace")


def _terminal_like_stderr() -> tuple[int, int] | None:
    """Both ends of a pseudo-terminal that keeps the size of the real one and changes no byte."""
    if sys.platform == "win32" or not os.isatty(2):
        return None
    import fcntl
    import termios

    reader, writer = os.openpty()
    modes = termios.tcgetattr(writer)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(writer, termios.TCSANOW, modes)

    def copy_size(*_: object) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(2, termios.TIOCGWINSZ, bytes(8)))

    copy_size()
    signal.signal(signal.SIGWINCH, copy_size)
    return reader, writer


def _windows_screen() -> str | None:
    """The console's text up to the cursor, or None if stderr is not a Windows console."""
    if sys.platform != "win32":
        return None
    import ctypes
    import msvcrt

    kernel32 = ctypes.WinDLL("kernel32")
    try:
        console = ctypes.c_void_p(msvcrt.get_osfhandle(2))
    except OSError:
        return None
    info = (ctypes.c_short * 11)()  # CONSOLE_SCREEN_BUFFER_INFO: width, height, cursor column, cursor row...
    if not kernel32.GetConsoleScreenBufferInfo(console, info):
        return None
    width, cursor_row = info[0], info[3]
    cells, count, text = ctypes.create_unicode_buffer(width + 1), ctypes.c_ulong(), ""
    for row in range(max(cursor_row - _SCREEN_LINES, 0), cursor_row + 1):
        kernel32.ReadConsoleOutputCharacterW(console, cells, width, row << 16, ctypes.byref(count))
        line = cells.value[: count.value]
        text += line.rstrip() + "\n" if line.endswith("  ") else line  # A full row goes on in the next.
    return text.rstrip()
