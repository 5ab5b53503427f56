"""Which products cuSPARSE can serve, and with what algorithm.

Whatever its manual or release notes leave in doubt is refused: generated kernels serve every case.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ust.formats.dtypes import DType, accumulator_type, is_half
from ust.formats.format import as_format
from ust.formats.storage import Storage

from ..problem import Problem
from . import cusparse_calls, cusparselt
from .cusparse_calls import ALIGNMENT, INDEX_TYPES, VALUE_TYPES, Binding, Call, Sparse
from .cusparse_operands import Refusal, Version, dense, require, require_version, roles

__all__ = ["ALIGNMENT", "Match", "Routine", "match"]

# These are cuSPARSE's own version numbers, which are not CUDA's.
_OLDEST = (12, 5, 1)
_HAS_BLOCKS = (12, 6, 3)  # CUDA 13.0 update 1
_REPEATABLE_SPMM = (12, 7, 2)  # CUDA 13.1: before it CSR_ALG3 varied, despite the manual
_ACCURATE_HALVES = (12, 7, 3)  # CUDA 13.1 update 1
# Some versions silently overflow their grid beyond this.
_MOST_COLUMNS = 65535 * 16
# Some versions overflow a little before 32-bit indices do.
_MOST_ELEMENTS = 2**31 - 2**20

# For each routine and format: the manual's advice for row-major operands, its advice for
# column-major ones, and the algorithm that gives the same bits in each run.
_ALGORITHMS = {
    ("SpMV", "csr"): ("CSR_ALG1", "CSR_ALG1", "CSR_ALG2"),
    ("SpMV", "coo"): ("COO_ALG1", "COO_ALG1", "COO_ALG2"),
    ("SpMV", "bsr"): ("BSR_ALG1",) * 3,
    ("SpMM", "csr"): ("CSR_ALG2", "CSR_ALG1", "CSR_ALG3"),
    ("SpMM", "coo"): ("COO_ALG4", "COO_ALG1", "COO_ALG2"),
    ("SpMM", "bsr"): ("BSR_ALG1",) * 3,
}


@dataclass(frozen=True, eq=False)
class Routine:
    call: Call

    def __str__(self) -> str:
        call = self.call
        operand = call.sparse.format.upper() + ", transposed" * call.transposed
        return f"cuSPARSE {call.routine} ({operand}) with {call.algorithm}"

    def bind(self, preprocess: bool) -> Callable[..., None]:
        """`run(stream, x, out, *factors)`, for addresses that are multiples of `ALIGNMENT`.

        With `preprocess`, the index arrays must never change.
        """
        return Binding(self.call, preprocess).run


Match = Routine | cusparselt.Routine | str


def match(problem: Problem, deterministic: bool) -> Match:
    """The routine for a problem, or why there is none. No array's contents are read."""
    try:
        if cusparselt.is_for(problem):
            return cusparselt.routine(problem, deterministic)
        return Routine(_call(problem, deterministic, _version()))
    except Refusal as refusal:
        return str(refusal)


def _version() -> Version:
    try:
        library = cusparse_calls.library()
        version = tuple(library.get_property(part) for part in range(3))
    except ImportError:
        raise Refusal("cuSPARSE needs nvmath-python: pip install nvmath-python") from None
    except Exception as error:  # nvmath's and its loader's errors share no narrower base
        raise Refusal(f"cuSPARSE could not be loaded: {error}") from None
    require_version(version, _OLDEST, "ust")
    return version


def _call(problem: Problem, deterministic: bool, version: Version) -> Call:
    accesses = {access.operand: access for access in problem.accesses}
    row, inner = roles(problem, accesses)
    storage = problem.storages["A"]
    require(storage.val.size and all(problem.extents.values()), "an operand is empty")
    sparse, by_columns = _sparse(storage)
    call = Call(
        sparse,
        transposed=accesses["A"].indices[by_columns] != row,
        x=dense(problem, accesses["x"], inner),
        out=dense(problem, accesses["out"], row),
        compute=problem.assignment.dtype,
        factors=tuple(name for name in ("alpha", "beta") if name in accesses),
    )
    _check_types(call, version)
    _check_sizes(call)
    if sparse.format == "bsr":
        require_version(version, _HAS_BLOCKS, "BSR")
        require(not call.transposed, "cuSPARSE cannot multiply by the transpose of BSR")
    return call._replace(algorithm=_algorithm(call, deterministic, version))


def _sparse(storage: Storage) -> tuple[Sparse, bool]:
    """The arrays as a matrix stored by rows, and whether that is the tensor's transpose."""
    block = storage.val.shape[-1] if storage.val.ndim == 3 else 1
    names = {f"bsr({block}, {block})": "bsr"} if block > 1 else {"csr": "csr", "coo": "coo"}
    for by_columns, stored in enumerate((storage, storage.transposed((1, 0)))):
        for text, name in names.items():
            if stored.format.without_widths != as_format(text, 2):
                continue
            outer = stored.indices[0]["crd"] if name == "coo" else stored.indices[1]["pos"]
            sparse = Sparse(name, stored.shape, block, outer, stored.indices[1]["crd"], stored.val)
            _check_arrays(sparse)
            return sparse, bool(by_columns)
    raise Refusal(
        "cuSPARSE takes CSR, CSC, COO and BSR with square blocks, and cuSPARSELt structured(2, 4), "
        f"all sorted and without duplicates, not {storage.format}"
    )


def _check_arrays(sparse: Sparse) -> None:
    require(
        not any(extent % sparse.block for extent in sparse.shape),
        "cuSPARSE needs blocks that divide the shape",
    )
    require(
        sparse.outer.dtype == sparse.inner.dtype and sparse.inner.dtype.name in INDEX_TYPES,
        "cuSPARSE needs index arrays that are both int32 or both int64, "
        f"not {sparse.outer.dtype} and {sparse.inner.dtype}",
    )
    arrays = (sparse.outer, sparse.inner, sparse.values)
    require(
        all(array.flags.c_contiguous and not array.data.ptr % ALIGNMENT for array in arrays),
        f"cuSPARSE needs the sparse arrays contiguous and aligned to {ALIGNMENT} bytes",
    )


def _check_types(call: Call, version: Version) -> None:
    values: DType = call.sparse.values.dtype
    require(
        values.name in VALUE_TYPES
        and call.x.dtype == values
        and call.compute == accumulator_type(values)
        and call.out.dtype in (values, call.compute),
        f"cuSPARSE is not used for {values} times {call.x.dtype} into {call.out.dtype}, "
        f"computed in {call.compute}",
    )
    if is_half(values):
        require_version(version, _ACCURATE_HALVES, values.name)
        # The others add into the output as they go, which would round each partial sum.
        require(
            call.sparse.format == "csr" and not call.transposed,
            f"{values} goes to cuSPARSE only as CSR on the left or CSC on the right",
        )


def _check_sizes(call: Call) -> None:
    require(call.x.columns <= _MOST_COLUMNS, f"cuSPARSE takes up to {_MOST_COLUMNS:,} columns")
    largest = max(call.sparse.values.size, call.x.span, call.out.span)
    require(
        call.sparse.inner.itemsize == 8 or largest <= _MOST_ELEMENTS,
        "an operand is too large for cuSPARSE with 32-bit indices",
    )


def _algorithm(call: Call, deterministic: bool, version: Version) -> str:
    row_major, column_major, repeatable = _ALGORITHMS[call.routine, call.sparse.format]
    if not deterministic:
        return row_major if call.x.row_major else column_major
    require(not call.transposed, "cuSPARSE has no deterministic algorithm for a transpose")
    if repeatable == "CSR_ALG3":
        require_version(version, _REPEATABLE_SPMM, "deterministic CSR SpMM")
    return repeatable
