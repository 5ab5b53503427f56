"""Zip archives of NumPy arrays, checked before anything is allocated on their word."""

import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tokenize import TokenError
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo, is_zipfile

from numpy.lib import format as npy

from ..planner import memory

MAX_MEMBERS = 10_000

# The most that each method can expand its input by.
_EXPANSIONS = {ZIP_STORED: 1, ZIP_DEFLATED: 1032}
# What zipfile, NumPy, JSON or a constructor may raise on a damaged archive.
_DAMAGE = (
    ArithmeticError,
    AttributeError,
    BadZipFile,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
    zlib.error,
)


@contextmanager
def reporting_damage(verdict: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{verdict}: {cause!s:.1000}") from None


def require_zip(file: BinaryIO, suffix: str) -> None:
    with reporting_damage(f"not a {suffix} archive, or one that was cut short"):
        if not is_zipfile(file):
            raise ValueError("it does not end as a zip file does")


def open_archive(file: BinaryIO) -> ZipFile:
    """An archive whose members are no larger than the file allows."""
    size = file.seek(0, os.SEEK_END)
    archive = ZipFile(file)
    if len(archive.infolist()) > MAX_MEMBERS:
        raise ValueError(
            f"it has {len(archive.infolist()):,} members, and the limit is {MAX_MEMBERS:,}"
        )
    if sum(member.compress_size for member in archive.infolist()) > size:
        raise ValueError(f"its members declare more than the file's {size:,} bytes")
    for member in archive.infolist():
        if member.compress_type not in _EXPANSIONS:
            raise ValueError(f"{member.filename} is neither stored nor deflated")
        if member.file_size > member.compress_size * _EXPANSIONS[member.compress_type]:
            raise ValueError(
                f"{member.filename} declares {member.file_size:,} bytes, "
                f"but takes only {member.compress_size:,}"
            )
    if (total := sum(member.file_size for member in archive.infolist())) > memory.PHYSICAL:
        raise memory.refusal(total, f"the arrays of {file.name}", "load it on a larger machine")
    return archive


def check_array(archive: ZipFile, member: ZipInfo) -> None:
    """An array must fill its member exactly: zipfile tests the checksum only at the last byte."""
    with archive.open(member) as stream:
        is_short = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        held = member.file_size - stream.tell()
    if dtype.hasobject:
        raise ValueError(f"{member.filename} holds pickled objects, which are never loaded")
    if math.prod(shape) * dtype.itemsize != held:
        raise ValueError(
            f"{member.filename} declares shape {shape} of {dtype}, but holds {held:,} bytes"
        )
