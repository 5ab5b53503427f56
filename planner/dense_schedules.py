"""Schedules for a CPU over dense operands alone: maps, reductions and products."""

import math
from dataclasses import replace

from ust.codegen.expression import Access, accesses
from ust.codegen.schedule import Loop, Step
from ust.codegen.target import Cpu
from ust.formats.axes import Dimension

from .problem import Problem

_NEAR, _FAR = 2**15, 2**19  # bytes that stay in L1, and in L2
_PAGE, _STREAMS = 4096, 16
_CHEAP = 4  # operations, beyond which unrolling a map gains little and compiles slowly
_LONG_CHAIN = 64  # operations
_SHORT_ROW = 128
_STREAMED, _AHEAD = 2**23, 512  # bytes that come from memory, and how far ahead they are fetched
_TALLEST = 8  # rows of a tile, each of which takes a register for its address
_WORTH_TRANSPOSING = 48  # uses of each element
_LEAST_SIDE = 8  # of a transposition, for squares to pay
_CHAINS = 8  # independent sums that it takes to keep the arithmetic units busy


class Tiler:
    """Steps that suit a processor's vectors and masks."""

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        self.problem, self.cpu = problem, cpu
        self.lanes = cpu.lanes(problem.widest_type)
        varying = (each for each in problem.accesses if each.indices)
        self.masks = all(cpu.masks(problem.types[each.operand].val.dtype) for each in varying)

    def tiles(self, counts: list[int], lanes: int) -> tuple[Step, ...]:
        """Steps of each of these numbers of vectors, largest first, that leave nothing over."""
        if lanes > 1 and self.masks:
            masked = [Step(count, lanes, masked=True) for count in counts]
            if len(counts) > 1 and not self.cpu.mask_registers:
                masked[0] = Step(counts[0], lanes)  # a mask would take one of the tile's registers
            return tuple(masked)
        return tuple(dict.fromkeys([Step(counts[0], lanes), Step(1, lanes), Step()]))

    def stream(self, lanes: int, copies: int = 1) -> tuple[Step, ...]:
        """Steps for a long loop, with no mask until its end."""
        return tuple(dict.fromkeys([Step(copies, lanes), Step(1, lanes), *self.tiles([1], lanes)]))


def vector_for(problem: Problem) -> Dimension | None:
    """The index that lanes run along: one of the output's, unless the terms lie along another."""
    output = problem.assignment.output
    strides = {index: abs(problem.stride(output, index)) for index in output.indices}
    fastest = min(strides, key=lambda d: (problem.extents[d] < 2, strides[d]), default=None)
    if not problem.assignment.reductions:
        return fastest

    def merit(index: Dimension) -> tuple[bool, ...]:
        having = [each for each in _terms(problem) if index in each.indices]
        contiguous = all(problem.stride(each, index) == 1 for each in having)
        # A product that uses each element many times can afford to transpose it first.
        packable = index == fastest and all(
            problem.reuse(each) >= _WORTH_TRANSPOSING for each in having
        )
        return problem.extents[index] >= 4, contiguous or packable, index == fastest

    return max(problem.extents, key=merit, default=None)


def _terms(problem: Problem) -> list[Access]:
    return [each for reduction in problem.assignment.reductions for each in accesses(reduction)]


def loops(problem: Problem, vector: Dimension | None, cpu: Cpu) -> list[Loop]:
    tiler, output = Tiler(problem, cpu), problem.assignment.output
    slowest_first = sorted(output.indices, key=lambda d: -abs(problem.stride(output, d)))
    outer = [index for index in slowest_first if index != vector]
    summed = [Loop(index) for index in problem.summed if index != vector]
    if vector is None:
        return [*map(Loop, outer), *summed]
    if not problem.assignment.reductions:
        return _map(tiler, outer, vector)
    if vector in output.indices:
        return _broadcasting(tiler, outer, vector, summed)
    return _dotting(tiler, outer, vector, summed)


def _map(tiler: Tiler, outer: list[Dimension], vector: Dimension) -> list[Loop]:
    problem, found = tiler.problem, list(map(Loop, outer))
    having = (each for each in problem.accesses if vector in each.indices)
    strided = [each for each in having if problem.stride(each, vector) != 1]
    along = Loop(vector, tiler.stream(tiler.lanes))
    if problem.operations >= _LONG_CHAIN and tiler.cpu.mask_registers and not strided:
        # One vector's arithmetic waits on itself, and the processor cannot see past it to the next.
        along = Loop(vector, (Step(1, 4 * tiler.lanes), *tiler.tiles([1], tiler.lanes)))
    rows = (d for e in strided for d in outer if d in e.indices and problem.stride(e, d) == 1)
    row = next((index for index in rows if problem.extents[index] >= _LEAST_SIDE), None)
    if row is not None and tiler.lanes > 2 and problem.operations <= _CHEAP:
        # The printer loads a square of neighbouring elements by rows, and transposes it.
        counts = (count for count in (tiler.lanes, 4, 1) if count <= tiler.lanes)
        square = [along, Loop(row, tuple(map(Step, dict.fromkeys(counts))))]
        found.remove(Loop(row))
        # Short rows of the output are written from end to end, and so are long ones of the input.
        return [*found, *(square if problem.extents[vector] <= _SHORT_ROW else square[::-1])]
    # A transposition reads a few rows side by side, using each line while it is near.
    found.insert(max(len(found) - bool(strided), 0), along)
    return found


def _sharing(problem: Problem, outer: list[Dimension], vector: Dimension) -> list[Dimension]:
    """The output indices that some vector operand lacks, so that their copies share its loads."""
    having = [each for each in _terms(problem) if vector in each.indices]
    lacked = (d for d in outer if any(d not in each.indices for each in having))
    return [index for index in lacked if problem.extents[index] > 1]


def _jammed(index: Dimension, copies: int) -> Loop:
    counts = dict.fromkeys([copies, *(count for count in (4, 2, 1) if count < copies)])
    return Loop(index, tuple(map(Step, counts)))


def _broadcasting(
    tiler: Tiler, outer: list[Dimension], vector: Dimension, summed: list[Loop]
) -> list[Loop]:
    """A tile of the output stays in registers: a few rows of a few vectors, for each sum."""
    problem = tiler.problem
    along = sum(vector in each.free for each in problem.assignment.reductions)
    room = tiler.cpu.registers * 3 // 4 // max(along, 1)
    wanted = -(-problem.extents[vector] // tiler.lanes)
    if not (sharing := _sharing(problem, outer, vector)):
        widest = next(count for count in (1, 4, _CHAINS) if min(wanted, _CHAINS) <= count)
        counts = [count for count in (_CHAINS, 4, 3, 2, 1) if count <= max(min(widest, room), 1)]
        across, terms = Loop(vector, tiler.tiles(counts, tiler.lanes)), _terms(problem)
        nbytes = math.prod(problem.extents[d] for d in (vector, *problem.summed))
        nbytes *= problem.widest_type.itemsize
        if summed and nbytes > _FAR and wanted > counts[0]:
            return [*map(Loop, outer), *_blocked(problem, terms, [across], summed)]
        return [*map(Loop, outer), across, *summed]
    rows = sharing[-1]
    vectors = max(1, min(wanted, 4 if room >= 24 else 2, room // 2))
    height = min(room // vectors, _TALLEST)
    if problem.extents[rows] <= 2 * _TALLEST:  # so that few rows leave no thin tile over
        height = min(1 << (problem.extents[rows] - 1).bit_length(), _TALLEST, max(room // 2, 1))
        height = 1 << height.bit_length() - 1
        vectors = max(1, min(wanted, room // height, 4))
    across = Loop(vector, tiler.tiles(sorted({vectors, 1}, reverse=True), tiler.lanes))
    others, down = [Loop(index) for index in outer if index != rows], _jammed(rows, max(height, 1))
    shared = [
        each for each in _terms(problem) if vector in each.indices and rows not in each.indices
    ]
    nbytes = problem.widest_type.itemsize * sum(
        math.prod(problem.extents[d] for d in each.indices if d == vector or d in problem.summed)
        for each in shared
    )
    if nbytes <= _NEAR:  # every row of tiles finds it in cache, and the rows stream past once
        return [*others, down, across, *summed]
    if nbytes <= _FAR or not summed:
        return [*others, across, down, *summed]
    return [*others, *_blocked(problem, shared, [across, down], summed)]


def _blocked(
    problem: Problem, streamed: list[Access], tile: list[Loop], summed: list[Loop]
) -> list[Loop]:
    """A few rows of a large operand are read from end to end, so that prefetching follows."""
    *rest, last = summed
    assert isinstance(last.axis, Dimension)
    having = [each for each in streamed if last.axis in each.indices]
    apart = max((abs(problem.stride(each, last.axis)) for each in having), default=0)
    rows = _STREAMS if apart * problem.widest_type.itemsize >= _PAGE // 4 else 8 * _STREAMS
    if problem.extents[last.axis] <= 2 * rows:
        return [*tile, *summed]
    itemsize = problem.widest_type.itemsize
    if len(tile) > 1 and sum(map(problem.size, having)) * itemsize >= _STREAMED:
        # Otherwise memory would idle while the rows of a tile use what it has sent.
        tile = [replace(tile[0], prefetch=_AHEAD // itemsize), *tile[1:]]
    return [*rest, Loop(last.axis // rows), *tile, Loop(last.axis % rows)]


def _dotting(
    tiler: Tiler, outer: list[Dimension], vector: Dimension, summed: list[Loop]
) -> list[Loop]:
    """Lanes take terms of one sum, and several sums share what they load."""
    problem, count = tiler.problem, len(tiler.problem.assignment.reductions)
    sharing = _sharing(problem, outer, vector)[-2:]
    copies = 4 if count * 4 ** len(sharing) <= tiler.cpu.registers // 2 else 2
    found = [Loop(index) for index in outer if index not in sharing]
    found += (_jammed(index, copies) for index in reversed(sharing))
    turns = min(4, max(1, _CHAINS // (count * copies ** len(sharing))))
    turns = turns if problem.extents[vector] >= 8 * tiler.lanes else 1
    last = Loop(vector, tiler.stream(tiler.lanes, turns))
    return [*found, *summed, replace(last, partial_sums=turns)]
