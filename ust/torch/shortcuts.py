"""Quicker ways to the same result, for the two calls that cost most in normalising a graph.

Each returns None where it does not apply.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..interop.torch_dense import library

_MOST_RUNS = 4
_HOST = library(None)


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    return tensor.is_cpu and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())


def _sorted(keys: torch.Tensor, *arguments: Any, stable: Any = None, **options: Any) -> Any:
    """Edges and new loops are sorted already, and NumPy's stable sort only merges such runs."""
    if arguments or options or not _is_plain(keys) or keys.ndim != 1:
        return None
    array = _HOST.array(keys)
    if np.count_nonzero(array[1:] < array[:-1]) >= _MOST_RUNS:
        return None
    order = torch.from_numpy(array.argsort(kind="stable"))
    return torch.return_types.sort((keys.index_select(0, order), order))


def _is_whole(key: Any) -> bool:
    return type(key) is slice and key.start is key.stop is key.step is None


def _selected(tensor: torch.Tensor, key: Any) -> Any:
    """`vector[order]` and `matrix[:, order]`, which torch's general indexing does slowly."""
    *leading, order = key if type(key) is tuple and key else [key]
    if not (_is_plain(order) and order.dtype == torch.int64 and order.ndim == 1):
        return None
    if not (_is_plain(tensor) and tensor.dtype in (torch.int64, torch.float32, torch.float64)):
        return None
    if len(leading) != tensor.ndim - 1 or not all(map(_is_whole, leading)):
        return None
    return _HOST.adopt(_HOST.array(tensor).take(_HOST.array(order), -1))


SHORTCUTS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.Tensor.sort: _sorted,
    torch.Tensor.__getitem__: _selected,
}
