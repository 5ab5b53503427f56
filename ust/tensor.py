"""The tensor that users hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial, reduce
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ust.formats.devices import device_name
from ust.formats.dtypes import Array, DType
from ust.formats.format import TensorFormat, as_format
from ust.formats.storage import Storage
from ust.planner.conversions import conversion

from . import gradients
from .binding import repeated
from .extras import require
from .gradients import wanted
from .interop import View, is_sparse
from .interop import values as given_values
from .interop.transfers import as_device, moved
from .methods import Algebra
from .products import as_dtype

if TYPE_CHECKING:
    import torch


class Tensor(Algebra):
    """Values in a format. Make one with `ust.asarray`, `ust.from_coords` or `ust.from_levels`."""

    __slots__ = ("__weakref__", "_transposes", "_view")

    def __init__(self, view: View) -> None:
        if not isinstance(view, View):
            raise TypeError("make a Tensor with ust.asarray, ust.from_coords or ust.from_levels")
        self._view = view
        self._transposes: dict[tuple[int, ...], Tensor] = {}

    def _current(self) -> View:
        view = self._view
        if not view.unchanged():
            self._transposes = {}
            view = self._view = view.renew()
        return view

    def _lent(self) -> Storage:
        """The storage, for someone who may keep its arrays and rearrange them."""
        view = self._current()
        if view.sealed:
            return view.derive(Storage.copy).storage
        view.pin()
        return view.storage

    def _own(self) -> Storage:
        """The storage that `val` and `indices` show."""
        view = self._current()
        view.pin()
        return view.storage

    def _cast(self, dtype: DType) -> Tensor:
        """A copy with the same slots, and values of another type."""
        return Tensor(self._current().derive(lambda storage: storage.copy().astype(dtype)))

    def _leaf(self) -> torch.Tensor | None:
        """The parameter that `with_values` would make this tensor from, if there is one."""
        origin = self._view.origin
        if origin is None or not (origin.tensor.requires_grad and origin.tensor.is_leaf):
            return None
        fits = not is_sparse(origin.tensor) and origin.tensor.shape in self._value_shapes()
        return origin.tensor if fits else None

    def _value_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Those that `with_values` takes."""
        val = self._current().storage.val
        return val.shape, (val.size,)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """A tensor like this one, with a function applied to each ordinary tensor in it."""
        return function(self)

    def _storages(self) -> list[Storage]:
        return [part._current().storage for part in self.parts]

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The terms of a sum of formats, or else the tensor alone."""
        return (self,)

    @property
    def format(self) -> TensorFormat:
        return reduce(operator.add, [storage.format for storage in self._storages()])

    @property
    def shape(self) -> tuple[int, ...]:
        return self._current().storage.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.parts[0]._current().storage.val.dtype

    @property
    def device(self) -> str:
        """Either "cpu", or one such as "cuda:0"."""
        return device_name(self._storages()[0].device)

    @property
    def nse(self) -> int:
        """The number of stored values, fill and padding included."""
        return sum(storage.val.size for storage in self._storages())

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for storage in self._storages() for array in storage.arrays)

    @property
    def val(self) -> Array:
        """The stored values, shared: by position, then by each trailing dense level."""
        return self._own().val[...]

    @property
    def requires_grad(self) -> bool:
        """Whether the values come from a torch tensor that requires a gradient."""
        origin = self._view.origin
        return origin is not None and origin.tensor.requires_grad

    def values(self) -> Any:
        """`val` as an array of the tensor's own library. Gradients pass through torch's."""
        view = self._current()
        if view.origin is not None:
            return view.origin.values()
        with view.library.working():
            return view.library.adopt(self.val)

    def with_values(self, values: Any) -> Tensor:
        """The same pattern over other values, flat or in the shape of `val`. Both are shared."""
        return self._over(given_values.checked(values, self._view.storage, self._value_shapes()))

    def _over(self, values: View) -> Tensor:
        return Tensor(given_values.revalued(self._current(), values))

    def detach(self) -> Tensor:
        """The same pattern and values, shared, through which no gradient passes."""
        return self.with_values(self.values().detach()) if self.requires_grad else self

    def pos(self, level: int) -> Array:
        """The `pos` array of a level, shared and read-only."""
        return self.indices("pos", level)

    def crd(self, level: int) -> Array:
        """The `crd` array of a level, shared and read-only."""
        return self.indices("crd", level)

    def indices(self, name: str, level: int) -> Array:
        """Any array of a level, by name."""
        storage, shown = self._own(), self.parts[0]._view.shown
        if source := shown and shown():
            source.pin()
            storage = replace(storage, indices=source.storage.indices)
        having = [k for k, arrays in enumerate(storage.indices) if name in arrays]
        if level not in having:
            raise ValueError(
                f"level {level} of {storage.format} has no {name}; the levels with one are {having}"
            )
        array = storage.indices[level][name][...]
        if storage.device is None:
            array.flags.writeable = False  # kernels trust what was validated
        return array

    def transpose(self, *order: Any, axes: Any = None) -> Tensor:
        """The same arrays with their dimensions permuted as in NumPy: reversed, by default."""
        ndim = self.ndim
        given = order[0] if len(order) == 1 else order or axes
        order = tuple(reversed(range(ndim))) if given is None else normalize_axis_tuple(given, ndim)
        if len(order) != ndim:
            raise ValueError(f"a transpose of {ndim} dimensions takes {ndim} axes, not {order}")
        # Kept, so that `A.T @ x` in a loop finds its program bound.
        if order not in self._transposes:
            self._transposes[order] = self._transposed(order)
        return self._transposes[order]

    def _transposed(self, order: tuple[int, ...]) -> Tensor:
        return self._mapped(lambda part: Tensor(part._current().transposed(order)))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """Each matrix of a batch, transposed."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least 2 dimensions, not {self.ndim}")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def convert(self, format: TensorFormat | str, dtype: Any = None) -> Tensor:
        """A copy in another format, sorted and with duplicates added up."""
        target = as_format(format, self.ndim)
        if len(target.parts) > 1:
            return import_module("ust.sums").split(self, target, dtype)
        dtype = self.dtype if dtype is None else as_dtype(dtype)
        convert = partial(conversion.convert, target=target, dtype=dtype)
        return gradients.copied(self, dtype, lambda: Tensor(self._current().derive(convert)))

    def to(self, device: Any) -> Tensor:
        """The tensor on "cpu", "cuda" or "cuda:1": itself if it is there, and else a copy."""
        device = as_device(device)
        if device_name(device) == self.device:
            return self
        there = self._mapped(lambda part: Tensor(moved(part._current(), device)))
        return there.with_values(self.values().to(there.device)) if wanted(self) else there

    def to_numpy(self) -> Array:
        """A dense array on the host, shared if the tensor is one already."""
        on_host = self.to("cpu")
        return (on_host if self.format.is_strided else on_host.convert("dense"))._lent().strided

    def to_scipy(self) -> Any:
        """A SciPy sparse array that shares all of this tensor's arrays if it can, and else none."""
        import scipy.sparse

        from .interop.matrices import export

        return export(self.to("cpu")._lent(), scipy.sparse)

    def to_cupy(self) -> Any:
        """A CuPy array, sparse unless the format is dense, that shares all arrays or none."""
        from .interop.matrices import export

        tensor = (self.to("cuda") if self.device == "cpu" else self)._sparse_or_strided()
        if tensor.format.is_strided:
            return tensor._lent().strided
        with tensor._view.library.working():
            return export(tensor._lent(), import_module("cupyx.scipy.sparse"))

    def to_torch(self) -> torch.Tensor:
        """A torch tensor on the same device, that shares all or none of this tensor's arrays."""
        require("torch")
        from .interop.torch_tensors import export

        tensor = self._sparse_or_strided()
        if wanted(tensor) and tensor.format.is_strided:
            return import_module("ust.gradients.carriers").strided(tensor._current())
        with self._view.library.working():
            return gradients.copied(tensor, self.dtype, lambda: export(tensor._lent()))

    def to_nvmath(self) -> Any:
        """An nvmath-python tensor on the same device, that shares all of the arrays or none."""
        require("nvmath")
        from .interop.nvmath_tensors import export

        with self._view.library.working():
            return export(self._sparse_or_strided()._lent(), self._view.library)

    def _sparse_or_strided(self) -> Tensor:
        """No other library has dense levels that are blocked or skewed."""
        return self if self.format.is_sparse or self.format.is_strided else self.convert("dense")

    def draw(self, kind: Literal["pattern", "storage"] = "pattern", ax: Any = None) -> Any:
        """A matplotlib figure of the "pattern" or, for a small tensor, of the "storage"."""
        from .drawing import draw

        return draw(self, kind, ax)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        from .drawing import notebook_bundle

        return notebook_bundle(self)

    def __matmul__(self, other: Any) -> Any:
        if type(other) is np.ndarray and (out := repeated(self._view, True, other)) is not None:
            return out
        return operations.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return operations.matmul(other, self)

    def __reduce__(self) -> tuple[Any, ...]:
        from .state import flatten, unflatten

        with gradients.paused():
            if (leaf := self._leaf()) is None:
                return unflatten, flatten(self)
            return _with_parameter, (flatten(self), leaf)

    def __copy__(self) -> Tensor:
        return self._mapped(lambda part: Tensor(part._current()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """In the copy of a module, a tensor over a parameter follows that parameter's copy."""
        if (leaf := self._leaf()) is not None:
            return self.with_values(deepcopy(leaf, memo))
        return self._copied()

    def _copied(self) -> Tensor:
        return self._mapped(lambda part: Tensor(part._current().derive(Storage.copy)))

    def __repr__(self) -> str:
        size = math.prod(self.shape)
        share = f" ({100 * self.nse / size:.3g}%)" if size else ""
        head = (
            f"ust.Tensor of shape {self.shape}, {self.dtype}, on {self.device}: "
            f"{self.nse:,} stored values{share} in {self.nbytes:,} bytes"
        )
        return "\n  ".join([head, *(line for each in self._storages() for line in _listing(each))])


def _with_parameter(state: Any, parameter: torch.Tensor) -> Tensor:
    """Pickles name this function."""
    from .state import unflatten

    return unflatten(*state).to(parameter.device).with_values(parameter)


def _listing(storage: Storage) -> Iterator[str]:
    """The format, and the start of each array."""
    yield str(storage.format)
    names = [f"{name}({k})" for k, level in enumerate(storage.indices) for name in level]
    for name, array in zip([*names, "val"], storage.arrays):
        head = array.flat[:8] if storage.device is None else array.ravel()[:8].get()  # type: ignore[attr-defined]
        first = np.array2string(head, precision=4, max_line_width=200)[1:-1]
        yield f"{name:6} = [{first}{' ...' * (array.size > 8)}] {array.dtype}"


from . import operations  # noqa: E402 (its functions take and return tensors)
