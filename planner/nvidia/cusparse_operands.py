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
    products = (Apply("mul", (sparse, x)), Apply("mul", (x, sparse))) if sparse and x else ()
    if not (sparse and x and total.value in products):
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
    down = strides.pop(row)
    # An axis too short to step along can have any stride.
    across = strides.popitem()[1] if columns > 1 else rows * size
    if rows == 1 or down == size:
        if across >= rows * size and not across % size:
            return Dense(rows, columns, across // size, False, array.dtype)
    elif columns > 1 and across == size and down >= columns * size and not down % size:
        return Dense(rows, columns, down // size, True, array.dtype)
    raise Refusal(f"cuSPARSE cannot follow the strides {array.strides} of {access.operand}")
