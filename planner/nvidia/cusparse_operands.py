"""A product in the terms that cuSPARSE and cuSPARSELt share, or why it has none."""

from ust.codegen.expression import Access, Apply
from ust.formats.axes import Dimension

from ..problem import Problem
from .cusparse_calls import Dense

Version = tuple[int, ...]


class Refusal(Exception):
    """Why a library cannot serve a problem."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def require_version(version: Version, least: Version, what: str, name: str = "cuSPARSE") -> None:
    wanted, found = (".".join(map(str, each)) for each in (least, version))
    require(version >= least, f"{what} needs {name} {wanted} or newer, not {found}")


def roles(problem: Problem, accesses: dict[str, Access]) -> tuple[Dimension, Dimension]:
    """The index of A that the output keeps, and the one that is summed over."""
    (total,), sparse, x = problem.assignment.reductions, accesses.get("A"), accesses.get("x")
    if not (sparse and x) or total.value not in (
        Apply("mul", (sparse, x)),
        Apply("mul", (x, sparse)),
    ):
        raise Refusal("it is not a product of a sparse and a dense operand")
    output = problem.assignment.output.indices
    require(
        len(sparse.indices) == 2 and len(output) <= 2,
        "only a single sparse matrix goes to cuSPARSE, with no batches",
    )
    row, inner = sorted(sparse.indices, key=x.indices.__contains__)
    require(set(x.indices) ^ set(output) == {row, inner}, "it is not a matrix product")
    return row, inner


def dense(problem: Problem, access: Access, row: Dimension) -> Dense:
    """An operand as the matrix whose rows follow `row`. On the left, that is its transpose."""
    array = problem.storages[access.operand].strided
    strides = dict(zip(access.indices, array.strides))
    size, rows, columns = array.itemsize, problem.extents[row], problem.width
    row_stride = strides.pop(row)
    # An axis too short to step along can have any stride.
    if rows == 1 or row_stride == size:
        stride = strides.popitem()[1] if columns > 1 else rows * size
        if stride >= rows * size and not stride % size:
            return Dense(rows, columns, stride // size, False, array.dtype)
    elif (
        columns > 1
        and strides.popitem()[1] == size
        and row_stride >= columns * size
        and not row_stride % size
    ):
        return Dense(rows, columns, row_stride // size, True, array.dtype)
    raise Refusal(f"cuSPARSE cannot follow the strides {array.strides} of {access.operand}")
