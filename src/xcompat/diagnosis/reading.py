"""An open log to blocks of text. Anything but a log of a tolerable size is refused."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from xcompat.errors import UsageError
from xcompat.text import encoding_of

BLOCK_SIZE = 1 << 20
SIZE_LIMIT = 512 << 20

_FORMATS = {
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a"): "a picture. Copy the console's text into a file",
    (b"PK\x03\x04", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!\x1a", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): (
        "an archive or a document. Unpack the log, or save it as plain text"
    ),
    (b"%PDF-",): "a PDF. Save the log as plain text",
}
# Consoles do print bell, backspace, tab, the line ends and escape.
_CONTROL = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")


def check_size(size: int) -> None:
    if size > SIZE_LIMIT:
        raise UsageError(
            f"The log is over the limit of {SIZE_LIMIT >> 20} MiB. "
            "Start the app again with a new log, or pass only the end of this one."
        )


def text_blocks(stream: IO[Any]) -> Iterator[str]:
    """Of a stream in binary or in text mode."""
    blocks = _blocks(stream)
    if not isinstance(stream.read(0), str):
        if stream.seekable():
            start = stream.tell()
            check_size(stream.seek(0, io.SEEK_END) - start)
            stream.seek(start)
        head = next(blocks, b"")
        blocks = codecs.iterdecode(itertools.chain([head], blocks), _text_encoding(head), "replace")
    # A crash leaves a run of zeros in a good log, and PowerShell's >> appends UTF-16 to any file.
    return (block.replace("\0", "") for block in blocks)


def _blocks(stream: IO[Any]) -> Iterator[Any]:
    size = 0
    while block := stream.read(BLOCK_SIZE):
        check_size(size := size + len(block))
        yield block


def _text_encoding(head: bytes) -> str:
    for marks, advice in _FORMATS.items():
        if head.startswith(marks):
            raise UsageError(f"This is not a text log but {advice}.")
    encoding = encoding_of(head.rstrip(bytes(range(128, 256))))  # The block may end inside a character.
    sample = head.decode(encoding, "replace").replace("\0", "")
    if (head and not sample) or len(_CONTROL.findall(sample)) > max(len(sample) / 50, 1):
        raise UsageError("This is a binary file, not a text log. Pass what the app printed in its console.")
    return encoding
