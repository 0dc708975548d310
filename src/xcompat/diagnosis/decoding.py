"""A byte stream to blocks of text, however the log was saved."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from typing import IO

from xcompat.errors import UsageError
from xcompat.text import decode

BLOCK_SIZE = 1 << 20
SIZE_LIMIT = 512 << 20

_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_FORMATS = {
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a"): "a picture. Copy the console's text into a file",
    (b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!\x1a", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): (
        "an archive or a document. Unpack the log, or save it as plain text"
    ),
    (b"%PDF-",): "a PDF. Save the log as plain text",
}
# Consoles do print bell, backspace, tab, the line ends and escape.
_CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
# Runs of box-drawing characters are printable bytes in UTF-16 too, but every other one is "%".
_NARROW_MASK = bytes(ord("x") if 32 <= byte < 127 and byte != ord("%") else 0 for byte in range(256))


def check_size(size: int) -> None:
    if size > SIZE_LIMIT:
        raise UsageError(
            f"The log is over the limit of {SIZE_LIMIT >> 20} MiB. "
            "Start the app again with a new log, or pass only the end of this one."
        )


def text_blocks(stream: IO[bytes]) -> Iterator[str]:
    """Raise UsageError for binary data and for a stream past the size limit."""
    if stream.seekable():
        start = stream.tell()
        check_size(stream.seek(0, io.SEEK_END) - start)
        stream.seek(start)
    block = _read_block(stream)
    wide = _wide_encoding(block)
    _refuse_binary(block, wide)
    size, held = 0, b""
    while block:
        size += len(block)
        check_size(size)
        if wide:
            yield _decode_wide(block, wide)
        else:
            text, held = _decode_narrow(held + block)
            yield text
        block = _read_block(stream)


def decoded_blocks(stream: IO[str]) -> Iterator[str]:
    size = 0
    try:
        while block := stream.read(BLOCK_SIZE):
            size += len(block)
            check_size(size)
            yield block.replace("\0", "")
    except UnicodeError as error:
        raise UsageError(
            f"The log is not in the encoding that it was opened with ({error}). Use mode 'rb'."
        ) from None


def _read_block(stream: IO[bytes]) -> bytes:
    """A whole block even from a pipe, so that wide characters stay aligned."""
    block = bytearray()
    while len(block) < BLOCK_SIZE and (more := stream.read(BLOCK_SIZE - len(block))):
        block += more
    return bytes(block)


def _wide_encoding(block: bytes) -> str | None:
    for mark, encoding in _WIDE_MARKS.items():
        if block.startswith(mark):
            return encoding
    head = block[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(odd - even) * 4 > len(head):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _refuse_binary(block: bytes, wide: str | None) -> None:
    for marks, advice in _FORMATS.items():
        if block.startswith(marks):
            raise UsageError(f"This is not a text log but {advice}.")
    # A crash or a log rotation can leave a run of zeros in a good log.
    sample = (_decode_wide(block, wide).encode() if wide else block).replace(b"\0", b"")
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    if (block and not sample) or (controls > 1 and controls * 50 > len(sample)):
        raise UsageError("This is a binary file, not a text log. Pass what the app printed in its console.")


def _decode_narrow(data: bytes) -> tuple[str, bytes]:
    """The text, and the start of a character that the next block ends."""
    data = data.replace(b"\0", b"")  # PowerShell's >> appends UTF-16 to any file.
    try:
        text, used = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        lenient = data.decode("utf-8", "replace")
        spoilt = lenient.count("\ufffd")
        is_mostly_utf8 = len(data) - len(lenient) > spoilt
        # The space keeps stray bytes at the start from passing for a byte order mark.
        return (lenient if is_mostly_utf8 else decode(b" " + data)[1:]), b""
    return text, data[used:]


def _decode_wide(block: bytes, encoding: str) -> str:
    appended = block.translate(_NARROW_MASK).find(b"x" * 24)  # By cmd's >>, to a file from PowerShell.
    if appended < 0:
        return block.decode(encoding, "replace")
    appended -= appended % 2
    return block[:appended].decode(encoding, "replace") + _decode_narrow(block[appended:])[0]
