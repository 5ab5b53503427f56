"""Text files that may be compressed, as their names say."""

import bz2
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, TextIO

COMPRESSIONS: dict[str, Callable[[BinaryIO, str], Any]] = {
    # With no name and no time in its header, the same tensor gives the same bytes.
    ".gz": lambda file, mode: gzip.GzipFile("", mode, compresslevel=6, fileobj=file, mtime=0),
    ".bz2": bz2.open,
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    # Numbers are ASCII, so a byte that is replaced lies in a comment or causes an error.
    with (
        path.open("rb") as file,
        stream_over(file, path, "rb") as stream,
        io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text,
    ):
        try:
            yield text
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"cannot be read to its end: {error}") from None


def stream_over(file: BinaryIO, path: Path, mode: str) -> AbstractContextManager[BinaryIO]:
    """It leaves `file` open."""
    wrap = COMPRESSIONS.get(path.suffix.lower())
    return wrap(file, mode) if wrap else nullcontext(file)
