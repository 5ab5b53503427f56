"""The .ust file: a zip of one JSON header and a .npy for each array. docs/files.md has the layout.

Whatever a release has written here, every later one must read.
"""

import json
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy

from .. import state
from ..formats.dtypes import Array, DType, value_type
from ..tensor import Tensor
from .archive import check_array, open_archive, reporting_damage, require_zip

VERSION = 1
_HEADER = "ust.json"
_MAX_HEADER_BYTES = 2**22
_DAMAGED = "not a valid .ust file"
# .npy has no name for these types, so their bits are stored as integers.
_CARRIERS: dict[str, DType] = {"bfloat16": np.dtype(np.uint16)}


def write_container(file: BinaryIO, tensor: Tensor) -> None:
    description, arrays = state.flatten(tensor)
    types = {name: array.dtype.name for name, array in arrays.items()}
    header = {"version": VERSION, "tensor": description, "arrays": types}
    with ZipFile(file, "w") as archive:
        archive.writestr(_member(_HEADER), json.dumps(header, indent=1))
        for name, array in arrays.items():
            carrier: Any = _CARRIERS.get(array.dtype.name, array.dtype)
            with archive.open(_member(f"{name}.npy"), "w", force_zip64=True) as stream:
                npy.write_array(stream, array.view(carrier), allow_pickle=False)


def read_container(path: Path) -> Tensor:
    with path.open("rb") as file:
        require_zip(file, ".ust")
        with reporting_damage(_DAMAGED):
            archive = open_archive(file)
            if _find(archive, _HEADER).file_size > _MAX_HEADER_BYTES:
                raise ValueError(f"{_HEADER} is over the limit of {_MAX_HEADER_BYTES:,} bytes")
            header = json.loads(archive.read(_HEADER))
            version = header["version"]
            if type(version) is not int or version < 1:
                raise ValueError(f"its version is {version!r}")
        if version > VERSION:
            raise ValueError(
                f"the file has version {version}, but this release of ust reads up to version "
                f"{VERSION}; upgrade ust"
            )
        with reporting_damage(_DAMAGED):
            arrays = {
                name: _read_array(archive, f"{name}.npy", type_name)
                for name, type_name in header["arrays"].items()
            }
            return state.unflatten(header["tensor"], arrays)


def _member(name: str) -> ZipInfo:
    """Its date is the default one, so that the same tensor gives the same bytes."""
    member = ZipInfo(name)
    member.external_attr = 0o644 << 16
    return member


def _find(archive: ZipFile, name: str) -> ZipInfo:
    try:
        return archive.getinfo(name)
    except KeyError:
        raise KeyError(name) from None


def _read_array(archive: ZipFile, name: str, type_name: str) -> Array:
    check_array(archive, _find(archive, name))
    with archive.open(name) as stream:
        array = npy.read_array(stream, allow_pickle=False)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if type_name in _CARRIERS and array.dtype == _CARRIERS[type_name]:
        array = array.view(value_type(type_name))
    if array.dtype.name != type_name:
        raise ValueError(f"{name} holds {array.dtype}, but the header says {type_name}")
    return array
