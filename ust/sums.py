"""A tensor stored as a sum of formats, such as diagonals and a remainder."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial, reduce
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ust.formats.devices import module_of
from ust.formats.dtypes import DType
from ust.formats.format import TensorFormat
from ust.formats.storage import Storage
from ust.formats.validation import readable
from ust.planner.conversions import splitting

from . import binding, dense_products, gpu_products, operations, products
from .gradients import copied, wanted
from .interop import Library, View, library_of
from .interop import values as given_values
from .products import Options
from .tensor import Tensor


class Sum(Tensor):
    """Products run on the parts. Every other operation forms their sum, and works on that."""

    __slots__ = ("_bound", "_parts")

    def __init__(self, parts: Sequence[Tensor]) -> None:
        if len({(part.shape, part.dtype, part.device) for part in parts}) != 1:
            raise ValueError("the parts of a sum must have one shape, one type and one device")
        if any(isinstance(part, Sum) or part.format.is_strided for part in parts):
            raise ValueError("each part of a sum must be one sparse tensor")
        self._bound = [part._current() for part in parts]
        for view in self._bound:
            view.sealed = True
        super().__init__(replace(self._bound[0], programs={}))
        self._parts = tuple(parts)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self._parts

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.storage.shape

    @property
    def requires_grad(self) -> bool:
        return any(part.requires_grad for part in self._parts)

    def values(self) -> Any:
        """Those of one part after another, flat. It is a copy."""
        if self._view.origin is not None:
            return import_module("torch").cat([part.values().reshape(-1) for part in self._parts])
        flat = [storage.val.reshape(-1) for storage in self._storages()]
        with self._view.library.working():
            return self._view.library.adopt(module_of(flat[0]).concatenate(flat))

    def _value_shapes(self) -> tuple[tuple[int, ...], ...]:
        return ((self.nse,),)

    def _over(self, values: View) -> Tensor:
        ends = pairwise(accumulate((part.nse for part in self._parts), initial=0))
        return Sum(
            [
                Tensor(given_values.revalued(part._current(), values, slice(*window)))
                for part, window in zip(self._parts, ends)
            ]
        )

    def _programs(self) -> dict[Hashable, Any]:
        """Those that are bound to the parts' values where they are now."""
        views = [part._current() for part in self._parts]
        if views != self._bound:
            self._bound = views
            self._view.programs.clear()
        return self._view.programs

    def _current(self) -> View:
        return self._whole()._current()

    def _whole(self) -> Tensor:
        """An ordinary tensor with these entries, that shares nothing."""
        return reduce(operator.add, (part.convert("coo") for part in self._parts))

    def _own(self) -> Storage:
        if len(self._parts) > 1:
            raise ValueError(
                f"a sum of formats has no arrays of its own; take those of `.parts`: {self.format}"
            )
        return self._parts[0]._own()

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return Sum([function(part) for part in self._parts])

    def _cast(self, dtype: DType) -> Tensor:
        return Sum([part._cast(dtype) for part in self._parts])

    def _serving(self, on_left: bool) -> Sum:
        """The tensor whose parts run a product on this side."""
        return self

    def __matmul__(self, other: Any) -> Any:
        if type(other) is np.ndarray and not (self._view.origin and wanted(self)):
            run = self._programs().get((other.dtype, other.shape, other.strides))
            if run is not None:
                return run(other)
        return operations.matmul(self, other)

    def _multiply(
        self, on_left: bool, dense: Any, out: Any, options: Options, factors: list[complex]
    ) -> Any:
        """The parts add into a fresh array of the type that sums are kept in, then it is scaled."""
        library = library_of(dense)
        dense = library.native(dense)
        array = library.array(dense)
        given = None
        if out is not None:  # with beta, a wider one widens the sums too
            owner = library_of(out)
            owner.writable(out)
            given = owner.array(owner.native(out)).dtype
        dtype, compute = products.result_types(library, self.dtype, array.dtype, options, given)
        with library.working():
            summable = readable(array.astype(compute, copy=False))
            operand = dense if summable is array else library.adopt(summable)
        plain = out is None and not factors and dtype == compute and operand is dense
        mode = options.backend, gpu_products.is_deterministic()
        key: Any = on_left, library, library.layout(operand), mode
        if (run := self._programs().get(key)) is None:
            run = self._bind(on_left, operand, library, options.backend, compute)
            binding.remember(self._view, key, run)
        if not plain:
            total, types = library.array(run(operand)), (self.dtype, array.dtype)
            return dense_products.finish(library, total, types, out, options, factors)
        if on_left and type(dense) is np.ndarray and options == products.PLAIN:
            self._view.programs[dense.dtype, dense.shape, dense.strides] = run
        return run(dense)

    def _bind(
        self, on_left: bool, dense: Any, library: Library, backend: str | None, compute: DType
    ) -> Callable[[Any], Any]:
        watches = self._has_hidden_fill() and compute.kind in "fc"
        views = [part._current() for part in self._parts]
        memory, one = library.memory, np.ones((), compute)
        options = [Options(beta=bool if n else None, backend=backend) for n in range(len(views))]
        options[-1] = options[-1]._replace(watch=watches)
        first = binding.bind(views[0], on_left, dense, None, options[0])
        rest = [
            binding.bind(view, on_left, dense, first.allocate(), each)
            for view, each in zip(views[1:], options[1:])
        ]
        *early, last = [(first.run, ()), *((bound.run, (one,)) for bound in rest)]
        exact = self._exact_product(on_left) if watches else None

        def run(dense: Any) -> Any:
            out = first.allocate()
            addresses = memory(dense), memory(out)
            for program, factors in early:
                program(*addresses, *factors)
            if exact is None:
                last[0](*addresses, *last[1])
                return out
            alarm = np.zeros(1, np.uint8)
            last[0](*addresses, *last[1], alarm)
            return exact(dense) if alarm.item() else out

        return run

    def _has_hidden_fill(self) -> bool:
        """Whether some slots hold zeros that the user does not know of."""
        return False

    def _exact_product(self, on_left: bool) -> Callable[[Any], Any]:
        """Such a zero times infinity is NaN, so a result that is not finite is computed again."""
        own = weakref.proxy(self)  # a view keeps its programs, and must not keep this tensor
        return lambda dense: own._whole() @ dense if on_left else dense @ own._whole()


def split(tensor: Tensor, format: TensorFormat, dtype: Any) -> Sum:
    listed = tensor.convert("coo", dtype)
    view = listed._current()
    with view.library.working():
        pieces = [
            copied(listed, listed.dtype, partial(Tensor, View.of(each, view.library)))
            for each in splitting.split(view.storage, format)
        ]
    return Sum([piece.convert(part) for piece, part in zip(pieces, format.parts)])
