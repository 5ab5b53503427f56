"""Lines of numbers in a text file, read strictly, with errors that name the line."""

import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import TextIO

import numpy as np

from ..formats.dtypes import Array

MAX_LINE = 2**20  # characters
_INTEGER = re.compile(r"[+-]?[0-9]+")
_FORTRAN_REAL = re.compile(r"[+-]?[0-9.]+[dD][+-]?[0-9]+")


class LineError(ValueError):
    """A fault in a text file, at a line counted from 1."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)
        self.line = line
        self.cause = cause

    def __str__(self) -> str:
        return f"line {self.line}: {self.cause}"


class LongLine(LineError):
    """It is never read, so there is nothing more to say about it."""


def quoted(text: str) -> str:
    """A piece of a file, made short and printable for a message."""
    text = text.strip()
    return repr(text if len(text) <= 60 else text[:60] + "...")


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """A small compressed file can hold a line that no memory can."""
    for line, text in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
        if len(text) > MAX_LINE:
            raise LongLine(line, f"a line is limited to {MAX_LINE:,} characters")
        yield line, text


class TextTable:
    """The lines of a seekable file after line `start`. Blank lines and comments are not rows."""

    def __init__(self, file: TextIO, start: int, comment: str) -> None:
        self._file = file
        self._start = start
        self._comment = comment
        self._last_line = (start, "")

    def read(self, columns: Mapping[str, type[np.number]], most: int | None = None) -> Array:
        """A record for each row, which must hold exactly the given columns, up to `most` rows."""
        try:
            return self._parse(islice(self._rows(), most), np.dtype(list(columns.items())))
        except LongLine:
            raise
        except ValueError:
            # `loadtxt` counts rows and not lines, but it stops reading at the faulty one.
            line, text = self._last_line
            raise LineError(line, self._diagnose(text, columns)) from None

    def line_of(self, row: int) -> int:
        """The line that holds a row. It reads the file again, so it is for error messages."""
        rows = (self._last_line[0] for _ in self._rows())
        return next(islice(rows, row, None))

    def _rows(self) -> Iterator[str]:
        self._file.seek(0)
        no_row = "", self._comment
        for numbered in islice(numbered_lines(self._file), self._start, None):
            if numbered[1].lstrip()[:1] not in no_row:
                self._last_line = numbered
                yield numbered[1]

    def _words(self, text: str) -> list[str]:
        return text.partition(self._comment)[0].split()

    def _parse(self, lines: Iterator[str], dtype: np.dtype[np.generic]) -> Array:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "loadtxt: input contained no data")
            # Before NumPy 2.3, reading 1.5 as the integer 1 only warns.
            warnings.simplefilter("error", DeprecationWarning)
            return np.loadtxt(lines, dtype=dtype, comments=self._comment, ndmin=1)

    def _diagnose(self, text: str, columns: Mapping[str, type[np.number]]) -> str:
        words = self._words(text)
        if len(words) != len(columns):
            layout = " ".join(f"<{name}>" for name in columns)
            amount = "many" if len(words) > len(columns) else "few"
            return f"too {amount} fields in {quoted(text)}; expected {layout}"
        for word, (name, kind) in zip(words, columns.items()):
            try:
                self._parse(iter([word]), np.dtype(kind))
            except ValueError:
                return f"the {name} {quoted(word)} {_fault(word, kind)}"
        return f"cannot read {quoted(text)}"


def _fault(word: str, kind: type[np.number]) -> str:
    if issubclass(kind, np.integer):
        if _INTEGER.fullmatch(word):
            return "does not fit one 64-bit integer type with the rest of its column"
        return "is not written as an integer"
    if _FORTRAN_REAL.fullmatch(word):
        return "has a Fortran exponent; write E for D"
    if "," in word:
        return "has a comma; write a decimal point, and no separators"
    return "is not a number"
