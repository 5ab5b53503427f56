"""A product on a GPU: generated kernels or a library's, on the dense operand's current stream."""

import logging
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from ust.codegen.cuda.launch import cupy, gpu
from ust.codegen.cuda.lifetimes import Lease
from ust.formats.format import build
from ust.formats.levels import Compressed, Dense
from ust.planner import memory
from ust.planner.conversions.conversion import convert
from ust.planner.gpu_program import GpuProgram
from ust.planner.gpu_schedules import is_repeatable
from ust.planner.nvidia import cusparse, cusparselt
from ust.planner.problem import Problem
from ust.planner.strategy import Strategy, choose

from .interop import Library, View
from .products import Product

T = TypeVar("T")
# Of a stream, the addresses of the dense operand and the output, and the factors.
Run = Callable[..., None]

# Below this many entries, a product takes less time than cuSPARSE's calls do on the host.
_WORTH_CUSPARSE = 100_000
_log = logging.getLogger("ust")
_deterministic = False


def set_deterministic(deterministic: bool = True) -> None:
    """Rule out sums whose order varies from run to run on a GPU, as torch's own switch does."""
    global _deterministic
    _deterministic = bool(deterministic)


def is_deterministic() -> bool:
    torch = sys.modules.get("torch")
    return _deterministic or (torch is not None and torch.are_deterministic_algorithms_enabled())


def on_device(device: int, function: Callable[..., T]) -> Callable[..., T]:
    """`function`, called with `device` current."""
    cuda = cupy().cuda
    current = cuda.runtime.getDevice

    def call(*arguments: Any) -> T:
        if current() == device:
            return function(*arguments)
        with cuda.Device(device):
            return function(*arguments)

    return call


def routine_for(problem: Problem, forced: str | None, preferred: str | None) -> cusparse.Match:
    """The cuSPARSE or cuSPARSELt routine to call, or why generated kernels run instead."""
    if (forced or preferred) == "generated":
        return "they were asked for" if forced else "they were timed as faster"
    if not (forced or preferred):
        if problem.sparse.val.size < _WORTH_CUSPARSE:
            return "the product is too small to pay for cuSPARSE's calls"
        if cusparselt.is_for(problem) and not cusparselt.pays(problem):
            return "the product is too small to pay for cuSPARSELt's compression"
    routine = cusparse.match(problem, is_deterministic())
    if isinstance(routine, str) and forced:
        raise ValueError(f'backend="cusparse" cannot serve this product: {routine}')
    return routine


def bind(
    view: View,
    product: Product,
    library: Library,
    strategy: Strategy | None,
    forced: str | None,
    preferred: str | None,
) -> Callable[..., None]:
    """A function of two addresses and the factors, each a NumPy array without dimensions."""
    device, routine = library.device or 0, routine_for(product.problem, forced, preferred)
    held: list[object] = [view.storage]
    current_stream = library.stream
    lease = Lease(held, device, current_stream)
    generated = cache(lambda: _generated(product, library, strategy, held))
    with library.working():
        called: Run | None = None
        if isinstance(routine, cusparselt.Routine):
            called = _with_scratch(*routine.bind(product.inputs), library, held)
        elif isinstance(routine, cusparse.Routine):
            called = _by_pointer(routine.bind(preprocess=view.owned))
        held += [called, None if called else generated()]
    _log.debug("planned %s", f"generated kernels: {routine}" if called is None else routine)

    def run(x: int, out: int, *factors: Any) -> None:
        stream = current_stream()
        lease.streams[stream.ptr] = stream
        scalars = [factor[()] for factor in factors] if factors else ()
        if called and (forced or not (x | out) % cusparse.ALIGNMENT):
            called(stream, x, out, *scalars)
        else:
            generated()(stream, x, out, *scalars)

    return on_device(device, run)


def _by_pointer(call: Callable[..., None]) -> Run:
    return lambda stream, *inputs: call(stream.ptr, *inputs)


def _generated(
    product: Product, library: Library, earlier: Strategy | None, held: list[object]
) -> Run:
    problem, device, deterministic = product.problem, library.device or 0, is_deterministic()
    if earlier and deterministic and not is_repeatable(problem, earlier.schedule):
        earlier = None
    strategy = choose(problem, gpu(device), earlier, deterministic)
    if deterministic and not is_repeatable(problem, strategy.schedule):
        return _by_conversion(product, library)
    program = GpuProgram(problem, strategy, product.inputs)
    for step in program.steps:
        _log.debug("planned %s", step)
    return _with_scratch(program.compile(device), program.scratch_bytes, library, held)


def _with_scratch(launch: Run, nbytes: int, library: Library, held: list[object]) -> Run:
    if not nbytes:
        return launch
    allocate = library.allocator(memory.layout([nbytes], np.dtype(np.uint8), [0]))

    def run(stream: Any, *inputs: Any) -> None:
        scratch = allocate()  # its pool reuses it on this stream only, and so after these kernels
        launch(stream, *inputs, library.memory(scratch))
        if stream.is_capturing():
            held.append(scratch)

    return run


def _by_conversion(product: Product, library: Library) -> Run:
    """Each call sorts the entries by output row, since the values are live, and so it waits."""
    problem, sparse = product.problem, product.problem.sparse
    assert problem.driver is not None
    dimensions, indices = sparse.format.dimensions, problem.driver.indices
    outputs = [d for d, index in zip(dimensions, indices) if problem.is_output(index)]
    summed = [(d, Compressed()) for d in dimensions if d not in outputs]
    format = build(dimensions, (*((d, Dense()) for d in outputs), *summed))

    def run(stream: Any, *inputs: Any) -> None:
        with library.working():
            rows = convert(sparse, format, problem.assignment.dtype)
            ordered = Problem(problem.assignment, {**problem.storages, "A": rows})
            _generated(Product(ordered, product.inputs), library, None, [])(stream, *inputs)

    return run
