"""Running a product: each view keeps the programs that have been bound to its pattern."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from ust.codegen.target import host
from ust.formats.dtypes import Array, DType
from ust.formats.storage import Storage
from ust.formats.validation import readable
from ust.planner import kept, memory, portable
from ust.planner.cpu_program import CpuProgram
from ust.planner.problem import NO_HINTS
from ust.planner.strategy import Strategy, choose

from . import gpu_products, products
from .gradients import wanted
from .interop import Library, View, library_of
from .interop.numpy_arrays import NUMPY
from .interop.passing import Passing, inspected, passing_view
from .interop.transfers import common_device
from .products import Options, Product

T = TypeVar("T")
_Call = tuple[bool, Any, Any, Options]  # on_left, the dense operand, and out

_MOST_PROGRAMS = 64  # for one view on the host
_portables: kept.Kept[Any] = kept.Kept()
_log = logging.getLogger("ust")
_views: WeakSet[View] = WeakSet()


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


def repeated(view: View, on_left: bool, dense: Array, plan: Planned | None = None) -> Array | None:
    """A plain product that has been bound. The whole cost of a small one is here."""
    bound = view.programs.get((dense.dtype, dense.shape, dense.strides, on_left, plan))
    if bound is None or not view.unchanged() or (view.origin and wanted(view.origin.tensor)):
        return None
    bound.run(dense, out := bound.allocate())
    return out


def multiply_passing(matrix: Any, on_left: bool, dense: Any) -> Any:
    """A plain product with another library's sparse array. None if its layout is not common."""
    if (found := inspected(matrix)) is None:
        return None
    library, (verdict, memories) = library_of(dense), found
    dense = library.native(dense)
    if (bound := verdict.programs.get((on_left, library.layout(dense)))) is None or (
        type(dense) is np.ndarray and not dense.flags.aligned
    ):
        return multiply(passing_view(matrix, found), on_left, dense, None, products.PLAIN, [])
    out = bound.allocate()
    bound.run(*memories, library.memory(dense), library.memory(out))
    return out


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
        bound, is_final = _bound_for(view, key, (on_left, dense, out, options), plan)
        if is_final:
            remember(view, key, bound)
            if library is NUMPY and out is None and options == products.PLAIN:
                view.programs[dense.dtype, dense.shape, dense.strides, on_left, plan] = bound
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


def _forget() -> None:
    """Drop the programs on the host. A captured graph may depend on those of a GPU."""
    for view in list(_views):
        if view.storage.device is None:
            view.programs.clear()


def retire() -> None:
    """Have every GPU's programs bound anew. The old ones live on, for graphs that captured them."""
    for view in list(_views):
        if view.storage.device is not None and (old := dict(view.programs)):
            view.programs.clear()
            view.programs["retired"] = old


kept.on_forget.append(_forget)


def _overlaps(bound: Bound, source: Any, out: Any) -> bool:
    (read, written), start = bound.reaches, memory.address(out)
    low, high, other = start + written.start, start + written.stop, memory.address(source)
    if read and written and low < other + read.stop and other + read.start < high:
        return True
    return bool(written) and any(low < each.stop and each.start < high for each in bound.stored)


def _bound_for(view: View, key: Hashable, call: _Call, plan: Planned | None) -> tuple[Bound, bool]:
    """The program that is quickest to get, and whether it is the one to keep."""
    if plan is not None or view.storage.device is not None or call[-1].backend == "cusparse":
        return bind(view, *call, plan), True
    storage, strategy = view.storage, None
    if found := portable_for(view, key, partial(_portable, view, *call)):
        program, strategy = found
        on_left, dense, out, options = call
        if isinstance(view, Passing) and view.verdict and out is None and options == products.PLAIN:
            if len(programs := view.verdict.programs) >= _MOST_PROGRAMS:
                programs.clear()
            programs[on_left, library_of(dense).layout(dense)] = program
        if is_first_use(view, key):
            return _holding(program, storage.arrays, storage, call), False
    if not view.sealed:
        return _bind(view, storage, *call, None, strategy), True
    # Tensors with other values come and go, and their pattern stays.
    pattern, val = view.pattern, storage.val
    key = key, val.dtype, val.strides, view.hints
    if (bound := pattern.programs.get(key)) is None:
        bare = memory.without_values(pattern.holding(val))
        bound = remember(pattern, key, _bind(view, bare, *call, None, strategy, ["A"]))
    return _holding(bound, [val], storage, call), True


def _holding(program: Bound, arrays: Sequence[Array], storage: Storage, call: _Call) -> Bound:
    stored = [] if call[2] is None else _reaches(storage)
    return Bound(partial(program.run, *arrays), *program[1:4], stored)


def _reaches(storage: Storage) -> list[range]:
    return [memory.reach(array, memory.address(array)) for array in storage.arrays]


def portable_for(view: View, key: Hashable, make: Callable[[Storage, bool], T]) -> T | None:
    """What `make` gives for a stand-in, which is kept for all tensors of this one's kind."""
    passing = isinstance(view, Passing)
    verdict = getattr(view, "verdict", None)
    kind = verdict.kind if verdict else portable.kind_of(view.storage, passing)
    if view.hints != NO_HINTS or kind is None:
        return None
    if (key := (kind, key, passing)) not in _portables:
        stand_in = portable.stand_in(view.storage)
        return _portables.add(key, None if stand_in is None else make(stand_in, passing))
    return _portables.get(key)


def is_first_use(view: View, key: Hashable) -> bool:
    """Balancing tasks for a pattern pays only if it is used again."""
    if isinstance(view, Passing):
        return True
    programs = view.pattern.programs if view.sealed else view.programs
    if ("used", key) in programs:
        return False
    remember(view.pattern if view.sealed else view, ("used", key), True)
    return True


def _portable(
    view: View,
    on_left: bool,
    dense: Any,
    out: Any,
    options: Options,
    stand_in: Storage,
    passing: bool,
) -> tuple[Bound, Strategy] | None:
    product, library = _product(view, stand_in, on_left, dense, out, options)
    with library.working():
        found = portable.planned(product.problem, ["A", *product.inputs], passing)
    return found and (_finished(found.run, product, library, []), found.strategy)


def bind(
    view: View, on_left: bool, dense: Any, out: Any, options: Options, plan: Planned | None = None
) -> Bound:
    """A program for dense arrays that are laid out as these are."""
    return _bind(view, view.storage, on_left, dense, out, options, plan, None)


def _bind(
    view: View,
    storage: Storage,
    on_left: bool,
    dense: Any,
    out: Any,
    options: Options,
    plan: Planned | None,
    settled: Strategy | None,
    first_inputs: Sequence[str] = (),
) -> Bound:
    product, library = _product(view, storage, on_left, dense, out, options)
    problem, forced = product.problem, options.backend
    strategy, preferred = plan.decisions(product, on_left) if plan else (None, None)
    if library.device is not None:
        run = gpu_products.bind(view, product, library, strategy, forced, preferred)
    elif forced == "cusparse":
        raise ValueError('backend="cusparse" needs operands on a GPU')
    else:
        strategy = settled or choose(problem, host(), strategy)
        program = CpuProgram(problem, strategy, [*first_inputs, *product.inputs])
        for step in program.steps:
            _log.debug("planned %s", step)
        with library.working():
            run = program.compile()
    return _finished(run, product, library, [] if first_inputs else _reaches(storage))


def _product(
    view: View, storage: Storage, on_left: bool, dense: Any, out: Any, options: Options
) -> tuple[Product, Library]:
    library, owner = library_of(dense), library_of(dense if out is None else out)
    devices = {"the sparse operand": view.storage.device, "the dense one": library.device}
    common_device(**devices, out=owner.device)
    array, given = library.array(dense), None if out is None else owner.array(out)
    return products.product(storage, on_left, library, array, given, options, view.hints), library


def _finished(
    run: Callable[..., None], product: Product, library: Library, stored: list[range]
) -> Bound:
    storages = product.problem.storages
    allocate = library.allocator(storages["out"].val)
    if library.device is not None:
        allocate = gpu_products.on_device(library.device, allocate)
    read, written = (memory.reach(storages[name].val) for name in ("x", "out"))
    return Bound(run, allocate, product.problem.assignment.dtype, (read, written), stored)


def remember(view: Any, key: Hashable, bound: T) -> T:
    if len(view.programs) >= _MOST_PROGRAMS and view.storage.device is None:
        view.programs.clear()
    _views.add(view)
    view.programs[key] = bound
    return bound
