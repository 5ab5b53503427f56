"""A product as a problem for the planner: its indices, types and layouts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.expression import Access, Apply, Assignment, Expression, Reduce
from ust.codegen.lowering.reduction import ALARM
from ust.formats.dtypes import FLOAT16, Array, DType, accumulator_type, is_bfloat16, value_type
from ust.formats.storage import Storage
from ust.planner import memory
from ust.planner.problem import NO_HINTS, Hints, Problem
from ust.planner.strategy import vector_index

from .interop import Library, library_of
from .interop.numpy_arrays import NUMPY
from .interop.transfers import common_device
from .notation import matmul_indices

BACKENDS = (None, "generated", "cusparse")


class Options(NamedTuple):
    """What a program depends on besides its operands. Of alpha and beta, only their kinds."""

    alpha: type | None = None
    beta: type | None = None
    compute_dtype: DType | None = None
    backend: str | None = None
    watch: bool = False  # a last input is set if some result is not finite


PLAIN = Options()


def options(
    out: Any, alpha: Any, beta: Any, compute_dtype: Any, backend: Any
) -> tuple[Options, list[complex]]:
    """The options, and the values of those factors that have an effect."""
    if alpha is ONE and beta is ZERO and compute_dtype is None and backend is None:
        return PLAIN, []
    alpha, beta = _number("alpha", alpha), _number("beta", beta)
    if beta and out is None:
        raise ValueError("beta scales `out`, so it needs one")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    dtype = None if compute_dtype is None else as_dtype(compute_dtype)
    kinds = Options(
        type(alpha) if alpha != 1 else None, type(beta) if beta else None, dtype, backend
    )
    return kinds, [factor for factor, kind in zip((alpha, beta), kinds) if kind]


ONE, ZERO = 1, 0  # the defaults, which are recognised by identity since a factor may be an array


def _number(name: str, value: Any) -> complex:
    if getattr(value, "ndim", None) == 0:
        value = library_of(value).native(value).item()
    if not isinstance(value, int | float | complex):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return value


def as_dtype(dtype: Any) -> DType:
    """From NumPy's spellings, or a torch dtype."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    return value_type(dtype)


def result_types(
    library: Library, left: DType, right: DType, options: Options, out: DType | None
) -> tuple[DType, DType]:
    """The type of the result, and the type that it is computed in."""
    result = library.promote(value_type(left), value_type(right))
    for kind in filter(None, (options.alpha, options.beta)):
        result = library.promote(result, kind(1))
    compute = accumulator_type(result)
    if options.compute_dtype is not None:
        if not np.can_cast(result, options.compute_dtype):
            raise TypeError(
                f"compute_dtype {options.compute_dtype} cannot hold values of type {result}"
            )
        # A wider float is rounded back. An integer that needed more room would not fit back.
        compute = accumulator_type(options.compute_dtype)
        if not accumulator_type(result).kind == compute.kind in "fc":
            result = options.compute_dtype
    if out is None:
        return result, compute
    out = value_type(out)
    source, destination = (FLOAT16 if is_bfloat16(dtype) else dtype for dtype in (result, out))
    if not np.can_cast(source, destination, "same_kind"):
        raise TypeError(f"out has type {out}, which cannot hold a result of type {result}")
    return out, NUMPY.promote(compute, accumulator_type(out)) if options.beta else compute


def check_shape(out: tuple[int, ...], result: tuple[int, ...]) -> None:
    if out != result:
        raise ValueError(f"out has shape {out}, but the result has shape {result}")


def check_output(out: Array, shape: tuple[int, ...]) -> None:
    check_shape(out.shape, shape)
    reach = 0
    for stride, size in sorted(zip(map(abs, out.strides), out.shape)):
        if stride <= reach and size > 1 and out.size:
            raise ValueError("out may overlap itself, as a broadcast array does; pass a copy")
        reach += stride * (size - 1)


def output_array(out: Any, shape: tuple[int, ...], library: Library) -> Array:
    """The memory of a user's `out`, if it can take a result of this shape from this library."""
    owner = library_of(out)
    common_device(operands=library.device, out=owner.device)
    owner.writable(out)
    check_output(array := owner.array(owner.native(out)), shape)
    return array


@dataclass(frozen=True)
class Product:
    """One product, less the memory of its dense arrays and the values of its factors."""

    problem: Problem
    inputs: tuple[str, ...]  # the dense operand, the output, and the factors


def product(
    sparse: Storage,
    on_left: bool,
    library: Library,
    dense: Array,
    out: Array | None,
    options: Options,
    hints: Hints = NO_HINTS,
) -> Product:
    shapes = (sparse.shape, dense.shape)
    left, right, output, shape = matmul_indices(*(shapes if on_left else shapes[::-1]))
    ours, theirs = (left, right) if on_left else (right, left)
    # A dense axis that is broadcast needs no loop.
    kept = tuple(index for index in theirs if index in ours or index in output)
    given = None if out is None else out.dtype
    dtype, compute = result_types(library, sparse.val.dtype, dense.dtype, options, given)
    dense = memory.layout_of(dense)[tuple(slice(None) if index in kept else 0 for index in theirs)]
    if out is None:
        vector = None if library.row_major else vector_index(output, dict(zip(output, shape)), ours)
        if library.device is None:  # a GPU's allocator refuses by itself
            memory.check_dense(shape, dtype)
        order = sorted(range(len(shape)), key=lambda d: output[d] == vector)
        out = memory.layout(shape, dtype, order)
    check_output(out, shape)
    operands, result = (Access("A", ours), Access("x", kept)), Access("out", output)
    term = Apply("mul", operands if on_left else operands[::-1])
    value: Expression = Reduce(term, tuple(index for index in term.free if index not in output))
    if options.alpha:
        value = Apply("mul", (Access("alpha", immediate=True), value))
    if options.beta:
        value = Apply("add", (value, Apply("mul", (Access("beta", immediate=True), result))))
    layouts = {"x": dense, "out": memory.layout_of(out)}
    layouts |= {name: np.empty((), compute) for name in ("alpha", "beta") if getattr(options, name)}
    storages = {"A": sparse} | {name: Storage.dense(layout) for name, layout in layouts.items()}
    problem = Problem(Assignment(result, value, compute, options.watch), storages, hints)
    return Product(problem, (*layouts, *[ALARM.name] * options.watch))
