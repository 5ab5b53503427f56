"""`ust.tune`: the format and the schedule that are measured fastest for one product."""

from collections.abc import Iterable
from typing import Any

from ust.formats.devices import module_of
from ust.formats.format import TensorFormat, as_format

from .. import gradients
from ..creation import asarray
from ..interop import library_of, view_of
from ..notation import matmul_indices
from ..operations import sparse_factor
from ..tensor import Tensor
from .numbering import Numbering
from .race import Race
from .report import Report
from .tuned import Tuned

__all__ = ["Report", "Tuned", "tune"]


def tune(
    a: Any,
    x: Any,
    formats: Iterable[TensorFormat | str] = (),
    transpose: bool = False,
    budget: float = 2.0,
) -> Tuned:
    """A copy of `a` in whatever makes `a @ x` fastest, for any `x` of this shape and type.

    `formats` join the race. With `transpose`, a second copy serves `a.T @ y` and `y @ a`. `budget`
    is in seconds, compiles apart; with `math.inf`, every candidate is timed.
    """
    tensor = asarray(a)
    if gradients.wanted(tensor, x):
        with gradients.paused():
            tuned = tune(tensor.detach(), x, formats, transpose, budget)
        if not tensor.requires_grad:
            return tuned
        values = tensor.values()
        return tuned._over(view_of(values if values.ndim == 1 else values.reshape(-1)))
    if not tensor.format.parts[0].is_sparse and len(tensor.parts) == 1:
        raise TypeError('tune takes a sparse tensor; make one with `ust.asarray(a, "csr")`')
    if not budget >= 0:
        raise ValueError(f"budget is a number of seconds, not {budget!r}")
    if isinstance(formats, str | TensorFormat):
        formats = [formats]
    own = [as_format(format, tensor.ndim) for format in formats]
    if any(format.is_strided for format in own):
        raise ValueError("only sparse formats can be tuned; for a dense array, use `to_numpy()`")
    _, _, dense = sparse_factor(tensor.parts[0], x)
    library = library_of(dense)
    dense = library.native(dense)
    shape = matmul_indices(tensor.shape, tuple(dense.shape)).shape
    if not transpose:
        return _tune(tensor, dense, own, budget)
    if tensor.ndim != 2:
        raise ValueError(f"transpose=True is for a matrix, not for shape {tensor.shape}")
    with library.working():
        array = library.array(dense)
        other = library.adopt(module_of(array).ones(shape, array.dtype))
    tuned = _tune(tensor, dense, own, budget / 2)
    return tuned.with_mirror(_tune(tensor.T, other, own, budget / 2))


def _tune(tensor: Tensor, dense: Any, formats: list[TensorFormat], budget: float) -> Tuned:
    numbering = Numbering(tensor)
    winner, report = Race(tensor, numbering, dense, formats, budget).run()
    tuned = numbering.build(winner, report)
    tuned.set_values(numbering.values)
    return tuned
