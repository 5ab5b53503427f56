"""Operations on tensors, and on other libraries' arrays as they are."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ust.codegen.tracing import contractions, elementwise
from ust.codegen.tracing.contractions import Semiring, as_semiring
from ust.codegen.tracing.functions import mapped
from ust.codegen.tracing.steps import recalled
from ust.codegen.tracing.subscripts import from_sublists, parse
from ust.codegen.tracing.symbols import Symbol
from ust.formats.dtypes import DType
from ust.formats.format import as_format

from . import binding, calls, dense_products, gradients, products, tensor, tracing
from .interop import View, is_plain_array, is_sparse, view_of
from .interop.numpy_arrays import NUMPY
from .interop.passing import passing_view
from .interop.transfers import common_device
from .products import ONE, ZERO


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    format: Any = None,
    semiring: Any = None,
    prolog: Mapping[str, Callable[[Any], Any]] | None = None,
    epilog: Callable[[Any], Any] | None = None,
    *,
    compute_dtype: Any = None,
    backend: str | None = None,
) -> Any:
    """`epilog(alpha * (a @ b) + beta * out)`, with NumPy's rules for vectors and batches.

    The result is a tensor if both factors are sparse, and else an array of the dense one's library.
    With `beta` 0, `out` is not read. `prolog` maps "a" or "b" to a function of its stored values.
    `semiring` is a name such as "min_plus", or `(add, multiply, identity)`. On a GPU, `backend`
    forces "generated" kernels or "cusparse".
    """
    unadorned = format is None and semiring is None and prolog is None and epilog is None
    if unadorned and out is None and compute_dtype is None and backend is None:
        if alpha is ONE and beta is ZERO and (result := quick_product(a, b)) is not None:
            return result
    if unadorned and is_plain(a, b, alpha):
        options = products.options(out, alpha, beta, compute_dtype, backend)
        return planned_matmul(None, a, b, out, *options)
    extras = format, semiring, prolog, epilog, compute_dtype, backend
    return calls.run(_matmul_call(a, b, out, alpha, beta, *extras))


def quick_product(a: Any, b: Any, plan: binding.Planned | None = None) -> Any:
    """None unless one is an array on the host, and the other has a program for it at hand."""
    on_left = is_plain_array(b)
    sparse, dense = (a, b) if on_left else (b, a)
    if not (on_left or is_plain_array(a)):
        return None
    if type(sparse) is not tensor.Tensor:
        return None if plan else binding.multiply_passing(sparse, on_left, dense)
    is_numpy = type(dense) is np.ndarray
    return binding.repeated(sparse._view, on_left, dense, plan) if is_numpy else None


def is_plain(a: Any, b: Any, alpha: Any) -> bool:
    """Whether a product is one that views keep programs for, or one for BLAS."""
    if isinstance(a, Symbol) or isinstance(b, Symbol) or isinstance(alpha, Symbol):
        return False
    return not (_is_sparse(b) and _is_sparse(a)) and not gradients.wanted(a, b, alpha)


def _is_sparse(operand: Any) -> bool:
    if isinstance(operand, tensor.Tensor):
        return not operand._view.storage.format.is_strided
    return is_sparse(operand) and tracing.describe(operand).sparse


def _matmul_call(
    a: Any,
    b: Any,
    out: Any,
    alpha: Any,
    beta: Any,
    format: Any,
    semiring: Any,
    prolog: Mapping[str, Callable[[Any], Any]] | None,
    epilog: Callable[[Any], Any] | None,
    compute_dtype: Any,
    backend: str | None,
) -> calls.Call:
    if prolog is not None and not (isinstance(prolog, Mapping) and set(prolog) <= {"a", "b"}):
        raise TypeError(f'prolog maps "a" or "b" to a function, as in {{"a": abs}}; not {prolog!r}')
    is_live = isinstance(alpha, Symbol) or gradients.wanted(alpha)
    options, factors = products.options(out, 1 if is_live else alpha, beta, compute_dtype, backend)
    if backend == "cusparse":
        raise ValueError('backend="cusparse" serves only a plain product of sparse and dense')
    alpha = alpha if is_live else factors[0] if options.alpha else None
    addend = (factors[-1], out) if options.beta else (None, None)
    hooks = (prolog or {}).get("a"), (prolog or {}).get("b"), epilog
    settings = as_semiring(semiring), *hooks, options.compute_dtype, out is not None, format
    retraces = any(hooks) or not isinstance(semiring, str | None)
    return calls.Call(_matmul, (a, b, alpha, *addend), settings, out, format, retraces, optional=3)


def _matmul(
    a: Symbol,
    b: Symbol,
    alpha: Symbol | None,
    beta: Symbol | None,
    previous: Symbol | None,
    semiring: Semiring | None,
    prolog_a: Callable[[Any], Any] | None,
    prolog_b: Callable[[Any], Any] | None,
    epilog: Callable[[Any], Any] | None,
    compute_dtype: DType | None,
    has_out: bool,
    format: Any,
) -> Symbol:
    a, b = (x if f is None else mapped(x, f) for f, x in ((prolog_a, a), (prolog_b, b)))
    if compute_dtype is not None:
        dtype = a.trace.types.common([x for x in (a, b, alpha, beta) if x is not None])
        options = products.Options(compute_dtype=compute_dtype)
        dtype, compute = products.result_types(NUMPY, dtype, dtype, options, None)
        a, b = elementwise.astype(a, compute), elementwise.astype(b, compute)
    ndim = max(a.ndim, b.ndim, 2) - (a.ndim < 2) - (b.ndim < 2)
    arguments = a, b, semiring, has_out or _is_dense(format, ndim)
    result = (
        recalled(contractions.matmul, *arguments)
        if semiring is None
        else contractions.matmul(*arguments)
    )
    if alpha is not None:
        result = elementwise.multiply(alpha, result)
    if beta is not None and previous is not None:
        products.check_shape(previous.shape, result.shape)
        result = elementwise.add(result, elementwise.multiply(beta, previous))
    if epilog is not None:
        result = mapped(result, epilog)
    is_rounded = compute_dtype is not None and result.dtype == compute
    return elementwise.astype(result, dtype) if is_rounded else result


def _is_dense(format: Any, ndim: int) -> bool:
    return format is not None and as_format(format, ndim).is_strided


def einsum(
    *arguments: Any, out: Any = None, format: Any = None, semiring: Any = None, optimize: Any = True
) -> Any:
    """NumPy's `einsum`, for any mix of sparse and dense operands, and over any semiring.

    The planner always orders the contractions, whatever `optimize` says.
    """
    if arguments and isinstance(arguments[0], str):
        text, operands = arguments[0], arguments[1:]
    else:
        output = arguments[-1] if len(arguments) % 2 else None
        text, operands = from_sublists(arguments[1::2], output), arguments[:-1:2]
    if not operands:
        raise TypeError('einsum takes subscripts and operands, as in einsum("ij,j->i", A, x)')
    settings = text, as_semiring(semiring), out is not None, format
    retraces = not isinstance(semiring, str | None)
    return calls.run(calls.Call(_einsum, operands, (settings,), out, format, retraces))


def _einsum(*arguments: Any) -> Symbol:
    *operands, (text, semiring, has_out, format) = arguments
    ndim = len(parse(text, tuple(each.shape for each in operands)).output)
    return contractions.einsum(operands, text, semiring, has_out or _is_dense(format, ndim))


def planned_matmul(
    plan: binding.Planned | None,
    a: Any,
    b: Any,
    out: Any,
    options: products.Options,
    factors: list[complex],
) -> Any:
    for on_left, own, other in ((True, a, b), (False, b, a)):
        if isinstance(own, tensor.Tensor) and hasattr(own, "_multiply"):  # a sum, or a tuned tensor
            return own._multiply(
                on_left, sparse_factor(own.parts[0], other)[2], out, options, factors
            )
    view, on_left, dense = sparse_factor(a, b)
    if view is not None:
        return binding.multiply(view, on_left, dense, out, options, factors, plan)
    left, right = current_view(a), current_view(b)
    common_device(a=left.storage.device, b=right.storage.device)
    library = tracing.library_for([a, b])
    return dense_products.multiply(
        library, left.storage.strided, right.storage.strided, out, options, factors
    )


def sparse_factor(a: Any, b: Any) -> tuple[View | None, bool, Any]:
    """The sparse operand (at most one), whether it is on the left, and the other as an array."""
    left, right = _sparse_view(a), _sparse_view(b)
    view, dense = (left, b) if left else (right, a)
    if view and (isinstance(dense, tensor.Tensor) or is_sparse(dense)):
        other = current_view(dense)
        with other.library.working():
            dense = other.library.adopt(other.storage.strided)
    return view, left is not None, dense


def _sparse_view(operand: Any) -> View | None:
    if isinstance(operand, tensor.Tensor):
        view = operand._current()
    elif is_sparse(operand):
        view = passing_view(operand)
    else:
        return None
    return None if view.storage.format.is_strided else view


def current_view(operand: Any) -> View:
    return operand._current() if isinstance(operand, tensor.Tensor) else view_of(operand)
