"""What a schedule would cost on a CPU, counted from its loops with nothing generated.

The figures are cycles of a recent x86 core. They rank schedules of one nest, so ratios matter most.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ust.codegen.expression import Access, accesses
from ust.codegen.lowering.reduction import output_depth, writes_once
from ust.codegen.schedule import Loop, Step
from ust.codegen.target import Cpu
from ust.formats.axes import Dimension, Quotient, Remainder
from ust.formats.storage import val_shape
from ust.planner.threads import threads_for

from .nests import Entry, Nest, stored_level
from .ordering import over_terms

_CYCLE, _CALL = 0.23e-9, 1e-6  # seconds
_PORTS, _SCALAR_PORTS, _LATENCY = 2, 3, 4
_ITERATION, _LOOP, _RAGGED_LOOP = 0.5, 2, 10  # the last is mostly its mispredicted end
_SPREAD = 0.55, 0.85, 1.15, 1.45  # the lengths of stored segments, as shares of their mean
_COPIED = 1 / 12  # for each byte
_CACHES = ((2**15, 1 / 40), (2**20, 1 / 24), (2**25, 1 / 5))  # sizes, and a byte that misses each


class Work(NamedTuple):
    """The least that any schedule does."""

    flops: float  # as float32, so a double counts twice
    nbytes: float


def least_work(nest: Nest) -> Work:
    problem = nest.outline
    points = problem.width * (_slots(nest, problem.driver.operand) if problem.driver else 1)
    outputs = _slots(nest, nest.assignment.output.operand)
    sums = nest.assignment.reductions
    inside = sum(max(len(accesses(each)), 1) for each in sums) if sums else 0
    operations = points * inside if sums else outputs * problem.operations
    flops = operations * nest.assignment.dtype.itemsize
    return Work(flops / 4, sum(map(operand_bytes(nest).__getitem__, problem.types)))


def operand_bytes(nest: Nest) -> dict[str, float]:
    found = {}
    for name, type, _, positions in nest.operands:
        found[name] = _slots(nest, name) * float(type.val.dtype.itemsize)
        for count, arrays in zip(positions, type.indices):
            found[name] += count * arrays[-1].dtype.itemsize if arrays else 0
    return found


def _slots(nest: Nest, name: str) -> int:
    operands = {each.name: each for each in nest.operands}
    format, counts = operands[name].type.format, operands[operands[name].leader or name].positions
    count = counts[min(format.tail, len(counts)) - 1] if counts else 1
    return math.prod(val_shape(format, nest.shape(name, dict(nest.sizes)), count))


def estimate(entry: Entry, tiles: Mapping[Dimension, int]) -> float:
    """Seconds."""
    model, nest, choices = _Model(entry, tiles), entry.nest, entry.choices
    count = math.prod(-(-dict(nest.sizes)[index] // size) for index, size in tiles.items())
    cycles = count * max(model.cycles(), model.misses())
    threads = threads_for(cycles * _CYCLE * 1e9) if choices.split.axis or tiles else 1
    threads = min(threads, max(count, 1)) if tiles else threads
    nbytes = operand_bytes(nest)
    moved = sum(nbytes[x.operand] * (threads if pack.private else 1) for x, pack in choices.copies)
    passes = choices.staged + 2 * (threads - 1) * choices.split.private + (not model.once) / 2
    moved += passes * nbytes[nest.assignment.output.operand]
    return _CALL + (cycles + moved * _COPIED) * _CYCLE / threads


class _Model:
    def __init__(self, entry: Entry, tiles: Mapping[Dimension, int]) -> None:
        self.nest, self.choices, self.problem = entry.nest, entry.choices, entry.nest.outline
        self.schedule, self.assignment = entry.choices.schedule, entry.nest.assignment
        assert isinstance(entry.nest.target, Cpu)
        self.cpu, self.loops = entry.nest.target, self.schedule.loops
        self.sizes = {index: min(n, tiles.get(index, n)) for index, n in entry.nest.sizes}
        self.share = {index: self.sizes[index] / max(n, 1) for index, n in entry.nest.sizes}
        self.depth = output_depth(self.assignment, self.loops)
        self.once = writes_once(self.assignment, self.problem.types, self.schedule)
        self.terms = over_terms(self.problem, (loop.axis for loop in self.loops))
        self.lengths = list(map(self._length, self.loops))
        sums = (replace(self.assignment, value=each) for each in self.assignment.reductions)
        self.in_sums = sum(replace(self.problem, assignment=each).operations for each in sums)
        self.reads = [each for each in accesses(self.assignment.value) if each.indices]

    def _level(self, loop: Loop) -> int | None:
        return stored_level(self.problem, loop.axis)

    def _length(self, loop: Loop) -> float:
        if (k := self._level(loop)) is None:
            low, high = loop.axis.interval(self.sizes)
            return min(high - low, max(self.sizes[index] for index in loop.axis.dimensions))
        assert self.problem.driver is not None
        driver = self.problem.driver.operand
        counts = next(each.positions for each in self.nest.operands if each.name == driver)
        length = counts[k] / max(counts[k - 1] if k else 1, 1)
        runs = {each.axis: each for each in self.loops if each.lookahead}
        if loop.lookahead:
            return min(length, self.problem.length(loop.axis))
        if k and (above := runs.get(self.problem.axes[k - 1])):
            return counts[k] / max(self._length(above), 1)
        return length * math.prod(self.share[index] for index in loop.axis.dimensions)

    def _trips(self, depth: int) -> Iterator[tuple[Step, float]]:
        """How often each step runs."""
        loop, mean = self.loops[depth], self.lengths[depth]
        is_ragged = self._level(loop) is not None and loop.steps != (Step(),)
        lengths = [round(mean * scale) for scale in _SPREAD] if is_ragged else [mean]
        for step in loop.steps:
            least = 0 if step.repeats else step.size - (step.lanes if step.masked else 1)
            trips = [max((n - least) / step.size, 0) for n in lengths]
            trips = trips if step == Step() else list(map(math.ceil, trips))
            lengths = [n - count * step.size for n, count in zip(lengths, trips)]
            if any(trips):
                yield step, sum(trips) / len(trips)

    def cycles(self, around: tuple[Step, ...] = ()) -> float:
        """Of the loops inside some steps."""
        depth = len(around)
        own = self._finishing(around) if depth == self.depth and self.assignment.reductions else 0
        if depth == len(self.loops):
            return own + self._body(around)
        loop, level = self.loops[depth], self._level(self.loops[depth])
        if level is None:
            own += _LOOP * len(loop.steps)
        elif self.lengths[depth] != 1:
            own += _RAGGED_LOOP
        for step, trips in self._trips(depth):
            if level is None or loop.jams or depth + 1 == len(self.loops):
                own += trips * (_ITERATION + self.cycles((*around, step)))
            else:  # the copies follow one another
                own += trips * step.copies * self.cycles((*around, Step(1, step.lanes)))
        return own

    def _registers(self, steps: tuple[Step, ...]) -> float:
        """That one value takes."""
        lanes = max((step.lanes for step in steps), default=1)
        return max(1, lanes * self.problem.widest_type.itemsize / self.cpu.vector_bytes)

    def _moves(self, access: Access, steps: tuple[Step, ...]) -> float:
        """Loads or stores. Copies share an element, and scattered lanes take one each."""
        count, type = 1.0, self.problem.types[access.operand]
        for loop, step in zip(self.loops, steps):
            if loop.axis.dimensions.isdisjoint(access.indices) and not loop.interleaved:
                continue
            count *= 1 if loop.preloads and type.format.is_sparse else step.copies
            if step.lanes > 1:
                count *= self._registers(steps) if self._is_contiguous(access, loop) else step.lanes
        has_coordinates = type.format.is_sparse and not type.format.levels[-1].full
        return count * (2 if has_coordinates and access == self.problem.driver else 1)

    def _is_contiguous(self, access: Access, loop: Loop) -> bool:
        type, k = self.problem.types[access.operand], self._level(loop)
        if not type.format.is_strided:
            return True
        is_scattered = k is not None and not self.problem.sparse.format.levels[k].consecutive
        if loop.interleaved or is_scattered:
            return False
        is_output = access == self.assignment.output
        if access in dict(self.choices.copies) or (is_output and self.choices.staged):
            return self.choices.contiguous in loop.axis.dimensions
        units = zip(type.format.axes_over(access.indices), type.val.contiguous)
        along = any(unit and axis in loop.axis.dimensions for axis, unit in units)
        return along and not isinstance(loop.axis, Quotient)

    def _body(self, steps: tuple[Step, ...]) -> float:
        sums = len(self.assignment.reductions)
        copies = math.prod(step.copies for step in steps) * self._registers(steps)
        operations = max(self.in_sums + sums * (not self.schedule.fused), sums)
        operations = operations or max(self.problem.operations, 1)
        moves = sum(self._moves(each, steps) for each in self.reads)
        if not sums:
            moves += 2 * self._moves(self.assignment.output, steps)
        inner = math.prod(step.copies for step in steps[self.depth :])
        turns = self.loops[-1].partial_sums if self.loops else 1
        held = sums * copies / inner * min(turns, inner)
        moves += 3 * max(held + 3 - self.cpu.registers, 0)
        is_scalar = all(step.lanes == 1 for step in steps)
        waiting = _LATENCY * inner / min(turns, inner) * (self.depth < len(steps))
        ports = _SCALAR_PORTS if is_scalar else _PORTS
        return max(moves / ports, copies * operations / _PORTS, waiting)

    def _finishing(self, steps: tuple[Step, ...]) -> float:
        """Loading the sums or adding their lanes up, the rest of the expression, and storing."""
        moves = self._moves(self.assignment.output, steps) * (1 if self.once else 2)
        lanes = max((loop.steps[0].lanes for loop in self.loops[self.depth :]), default=1)
        copies = math.prod(step.copies for step in steps) * self._registers(steps)
        outside = self.problem.operations - self.in_sums
        return moves * lanes.bit_length() + copies * outside / _PORTS

    def misses(self) -> float:
        """Cycles spent on bytes that each cache cannot keep between their uses."""
        nbytes = operand_bytes(self.nest)
        total, cycles = sum(nbytes.values()), 0.0
        for access in (*self.reads, self.assignment.output):
            whole = nbytes[access.operand] * math.prod(self.share[d] for d in access.indices)
            for size, price in _CACHES:
                cycles += price * max(self._traffic(access, size), whole * (total > size))
        return cycles

    def _traffic(self, access: Access, room: int) -> float:
        """Each visit to the outermost loops that touch at most `room` bytes fetches them again."""
        visits = 1.0
        for depth in range(len(self.loops)):
            if (touched := self._footprint(access, depth)) <= room:
                return touched * visits * bool(depth)
            visits *= max(sum(trips for _, trips in self._trips(depth)), 1)
        return self._footprint(access, len(self.loops)) * visits

    def _footprint(self, access: Access, depth: int) -> float:
        """The bytes that the loops from a depth inwards touch."""
        type = self.problem.types[access.operand]
        spans, reach = dict.fromkeys(access.indices, 1.0), dict.fromkeys(access.indices, 1.0)
        repeats = 1.0  # of loops outside, which lead a stored level to other coordinates
        for n, (loop, length) in enumerate(zip(self.loops, self.lengths)):
            count = length if n >= depth else min(loop.steps[0].size, length)
            is_gathered = self._level(loop) is not None and type.format.is_strided
            for index in loop.axis.dimensions.intersection(access.indices):
                spans[index] *= count * (repeats if is_gathered else 1)
                block = loop.axis.divisor if isinstance(loop.axis, Remainder) else self.sizes[index]
                reach[index] *= block if n >= depth else count
            repeats *= count if loop.axis in self.problem.axes else 1
        elements = math.prod(min(spans[d], reach[d], self.sizes[d]) for d in access.indices)
        return elements * type.val.dtype.itemsize
