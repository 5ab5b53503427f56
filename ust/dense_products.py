"""Two dense arrays are the business of BLAS, or of cuBLAS."""

from typing import Any

import numpy as np

from ust.formats.dtypes import Array, DType

from .interop import Library, library_of
from .notation import matmul_indices
from .products import Options, output_array, result_types


def multiply(
    library: Library, a: Array, b: Array, out: Any, options: Options, factors: list[complex]
) -> Any:
    """`a` and `b` are NumPy or CuPy arrays. The result is `library`'s."""
    if options.backend is not None:
        raise ValueError(f"backend={options.backend!r} needs a sparse operand")
    matmul_indices(a.shape, b.shape)
    _, compute = result_types(library, a.dtype, b.dtype, options, None)
    with library.working():
        product = (a.astype(compute, copy=False) @ b.astype(compute, copy=False))[...]
    return finish(library, product, (a.dtype, b.dtype), out, options, factors)


def finish(
    library: Library,
    product: Array,
    types: tuple[DType, DType],
    out: Any,
    options: Options,
    factors: list[complex],
) -> Any:
    """Scale a fresh product of operands of these types, and round it into its place."""
    previous = None if out is None else output_array(out, product.shape, library)
    dtype, compute = result_types(
        library, *types, options, None if previous is None else previous.dtype
    )
    with library.working(), np.errstate(all="ignore"):  # as silent as a kernel
        result = product.astype(compute, copy=False)
        if options.alpha:
            result *= np.array(factors[0], compute)[()]
        if options.beta and previous is not None:
            result += previous.astype(compute) * np.array(factors[-1], compute)[()]
        result = result.astype(dtype, copy=False)
        if out is None:
            return library.adopt(result)
        out[...] = library_of(out).adopt(result)
    return out
