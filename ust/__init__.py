"""A sparse-aware tensor runtime: describe storage in one line, get a compiled kernel for it."""

from importlib import import_module
from typing import Any

from ust.formats.axes import Dimension, dimensions
from ust.formats.format import TensorFormat
from ust.formats.levels import Batch, Compressed, Dense, Level, Range, Singleton
from ust.formats.parser import FormatError
from ust.planner.threads import get_num_threads, set_num_threads

from . import cache, functions, levels, schedules, testing
from . import indexing as indexing
from . import structure as structure
from . import tracing as tracing
from .creation import asarray, from_coords, from_levels
from .files import load, save
from .functions import *  # noqa: F403
from .gpu_products import set_deterministic
from .joining import concatenate
from .operations import einsum, matmul
from .plans import Plan, plan
from .structure import (
    astype,
    count_nonzero,
    diagonal,
    eliminate_zeros,
    nonzero,
    reshape,
    trace,
    tril,
    triu,
)
from .tensor import Tensor
from .tuning import tune
from .uncompiled import uncompiled as _uncompiled

__all__ = [
    "Batch",
    "Compressed",
    "Dense",
    "Dimension",
    "FormatError",
    "Level",
    "Plan",
    "Range",
    "Singleton",
    "Tensor",
    "TensorFormat",
    "asarray",
    "astype",
    "cache",
    "concatenate",
    "count_nonzero",
    "diagonal",
    "dimensions",
    "einsum",
    "eliminate_zeros",
    "from_coords",
    "from_levels",
    "get_num_threads",
    "levels",
    "load",
    "matmul",
    "nonzero",
    "plan",
    "reshape",
    "save",
    "schedules",
    "set_deterministic",
    "set_num_threads",
    "testing",
    "trace",
    "tril",
    "triu",
    "tune",
]
__all__ += functions.__all__

for _name in __all__:
    _uncompiled(globals()[_name])

# Pickles name it, and must open wherever it comes to be defined.
TensorFormat.__module__ = __name__


def __getattr__(name: str) -> Any:
    """These bring in torch and sympy, so they wait for their first use."""
    if name == "torch":
        return import_module("ust.torch")
    if name == "superoptimize":
        return import_module("ust.superoptimizer").superoptimize
    raise AttributeError(f"module 'ust' has no attribute {name!r}")
