"""Everyday operands at a glance, since for small ones the look-up is most of a call."""

from collections.abc import Hashable, Iterable
from itertools import combinations
from typing import Any

import numpy as np

from ust.codegen.tracing.symbols import is_structural
from ust.formats.validation import readable

from .. import tensor
from ..interop import View
from ..interop.passing import inspected, passing_view
from .operands import Held, alike


def glance(operands: Iterable[Any]) -> tuple[list[Hashable], list[Held]] | None:
    """What a formula and its routine depend on, unless it reads a number; and what it runs on.

    None unless each operand is sparse on the host and wants no gradient, a NumPy array or a number.
    """
    kinds: list[Any] = []
    held: list[Any] = []
    views: list[View] = []
    for each in operands:
        kind = type(each)
        if kind is tensor.Tensor:
            view = each._current()
            if view.origin is not None and view.origin.tensor.requires_grad:
                return None
        elif kind is np.ndarray and each.ndim:
            kinds.append((each.shape, each.dtype))
            held.append(readable(each))
            continue
        elif kind in _NUMBERS and (kind is not int or -(2**63) <= each < 2**63):
            kinds.append((kind, each if is_structural(each) else None))
            held.append(np.asarray(each))
            continue
        elif found := inspected(each):
            view = passing_view(each, found)
        else:
            return None
        if view.library.device is not None or view.storage.format.is_strided:
            return None
        kinds += view.kind, view.library
        held.append(view)
        views.append(view)
    if len(views) > 1:
        kinds += [
            first is second or alike(first, second) for first, second in combinations(views, 2)
        ]
    return kinds, held


_NUMBERS = {type(None), bool, int, float, complex, *(np.dtype(code).type for code in "?ilfdFD")}
