"""Running a product: each view keeps the programs that have been bound to its pattern."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from ust.codegen.target import host
from ust.formats.dtypes import DType
from ust.formats.validation import readable
from ust.planner import memory, threads
from ust.planner.cpu_program import CpuProgram
from ust.planner.strategy import Strategy, choose

from . import gpu_products, products
from .interop import View, library_of
from .interop.numpy_arrays import NUMPY
from .interop.threads import follow_torch
from .interop.transfers import common_device
from .products import Options, Product

T = TypeVar("T")

_MOST_PROGRAMS = 64  # for one view on the host
_log = logging.getLogger("ust")
_views: WeakSet[View] = WeakSet()
on_forget: list[Callable[[], None]] = []  # for others who keep programs


class Planned(Protocol):
    def decisions(self, product: Product, on_left: bool) -> tuple[Strategy | None, str | None]:
        """The strategy and the preferred backend. Raises if the product is of another kind."""


class Bound(NamedTuple):
    run: Callable[..., None]
    allocate: Callable[[], Any]
    compute: DType
    # The bytes that the dense operand and the output cover, from their addresses; and the view's.
    reaches: tuple[range, range]
    stored: list[range]


def multiply(
    view: View,
    on_left: bool,
    dense: Any,
    out: Any,
    options: Options,
    factors: list[complex],
    plan: Planned | None = None,
) -> Any:
    """`view` is on the left or the right of `dense`."""
    library = owner = library_of(dense)
    dense = library.native(dense)
    direct = out is None or (owner := library_of(out)).writable(out)
    deterministic = library.device is not None and gpu_products.is_deterministic()
    layouts = library.layout(dense), None if out is None else owner.layout(out)
    key: Any = (on_left, library, owner, layouts, options, plan, deterministic)
    bound: Bound | None = view.programs.get(key)
    if bound is None and direct:
        with library.working():
            if (plain := readable(array := library.array(dense))) is not array:
                return multiply(view, on_left, library.adopt(plain), out, options, factors, plan)
        bound = remember(view, key, bind(view, on_left, dense, out, options, plan))
        if library is NUMPY and out is None and plan is None and options == products.PLAIN:
            view.programs[dense.dtype, dense.shape, dense.strides, on_left] = bound
    source = library.memory(dense)
    if out is not None and (
        bound is None or not direct or _overlaps(bound, source, owner.memory(out))
    ):
        with owner.working():
            out[...] = multiply(view, on_left, dense, owner.copy(out), options, factors, plan)
        return out
    assert bound is not None
    if out is None:
        out = bound.allocate()
    else:
        owner.written(out)
    bound.run(source, owner.memory(out), *[np.array(factor, bound.compute) for factor in factors])
    return out


def forget() -> None:
    """Drop the programs on the host. A captured graph may depend on those of a GPU."""
    for view in list(_views):
        if view.storage.device is None:
            view.programs.clear()
    for callback in on_forget:
        callback()


threads.on_change.append(forget)


def _overlaps(bound: Bound, source: Any, out: Any) -> bool:
    (read, written), start = bound.reaches, memory.address(out)
    low, high, other = start + written.start, start + written.stop, memory.address(source)
    if read and written and low < other + read.stop and other + read.start < high:
        return True
    return bool(written) and any(low < each.stop and each.start < high for each in bound.stored)


def bind(
    view: View, on_left: bool, dense: Any, out: Any, options: Options, plan: Planned | None = None
) -> Bound:
    """A program for dense arrays that are laid out as these are."""
    library, owner = library_of(dense), library_of(dense if out is None else out)
    devices = {"the sparse operand": view.storage.device, "the dense one": library.device}
    common_device(**devices, out=owner.device)
    given = None if out is None else owner.array(out)
    product = products.product(
        view.storage, on_left, library, library.array(dense), given, options, view.hints
    )
    problem, forced = product.problem, options.backend
    strategy, preferred = plan.decisions(product, on_left) if plan else (None, None)
    allocate = library.allocator(problem.storages["out"].val)
    if library.device is not None:
        run = gpu_products.bind(view, product, library, strategy, forced, preferred)
        allocate = gpu_products.on_device(library.device, allocate)
    elif forced == "cusparse":
        raise ValueError('backend="cusparse" needs operands on a GPU')
    else:
        follow_torch()
        program = CpuProgram(problem, choose(problem, host(), strategy), product.inputs)
        for step in program.steps:
            _log.debug("planned %s", step)
        run = program.compile()
    read, written = (memory.reach(problem.storages[name].val) for name in ("x", "out"))
    stored = [memory.reach(array, memory.address(array)) for array in view.storage.arrays]
    return Bound(run, allocate, problem.assignment.dtype, (read, written), stored)


def remember(view: View, key: Hashable, bound: T) -> T:
    if len(view.programs) >= _MOST_PROGRAMS and view.storage.device is None:
        view.programs.clear()
    _views.add(view)
    view.programs[key] = bound
    return bound
