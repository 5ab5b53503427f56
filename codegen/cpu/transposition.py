"""Strided loads that lie side by side, which are cheaper as rows transposed in registers."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from ..kernel.nodes import ONE, Block, Const, Define, Expr, Load, Op, Ramp, is_stable
from .instructions import Instructions, Value

_LEAST_COLUMNS = 4


def neighbouring_loads(block: Block) -> dict[str, list[Define]]:
    """Runs of a block's loads, each one element after the last, by the name of their first."""
    groups: dict[Hashable, list[tuple[int, Define]]] = defaultdict(list)
    for statement in block:
        match statement:
            case Define(variable, Load(buffer, Ramp(base, stride), mask) as value) if (
                stride != ONE and not variable.mutable and buffer.dtype.kind not in "bc"
            ):
                if is_stable(value) and value.type.lanes.bit_count() == 1:
                    terms = list(_terms(base))
                    varying = tuple(each for each in terms if not isinstance(each, Const))
                    offset = sum(each.value for each in terms if isinstance(each, Const))
                    groups[buffer, varying, stride, mask, value.type].append((offset, statement))
    return {run[0].variable.name: run for group in groups.values() for run in _runs(group)}


def _terms(index: Expr) -> Iterator[Expr]:
    if isinstance(index, Op) and index.operator == "add":
        for operand in index.operands:
            yield from _terms(operand)
    else:
        yield index


def _runs(loads: list[tuple[int, Define]]) -> Iterator[list[Define]]:
    """Their lengths are powers of two, and at most the number of lanes."""
    while loads:
        first, lanes = loads[0][0], loads[0][1].value.type.lanes
        breaks = (n for n, (offset, _) in enumerate(loads) if offset != first + n)
        count = 1 << min(next(breaks, len(loads)), lanes).bit_length() - 1
        if count >= _LEAST_COLUMNS:
            yield [statement for _, statement in loads[:count]]
        loads = loads[count:]


def transposed(code: Instructions, rows: Sequence[Value]) -> list[Value]:
    """The columns of at least as many rows. Dealing elements out evenly sorts one bit at a time."""
    lanes, count = len(rows), rows[0].type.lanes
    share = lanes // count
    vectors = [code.joined(rows[n : n + share]) for n in range(0, lanes, share)]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2]))
        vectors = [code.pick(a, range(odd, 2 * lanes, 2), b) for odd in (0, 1) for a, b in pairs]
    return vectors
