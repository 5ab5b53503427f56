"""Schedules for a CPU, from the capabilities of levels and a few averages.

Sizes are read only in classes, so that many shapes share a few kernels.
"""

from dataclasses import replace
from math import inf

import numpy as np

from ust.codegen.schedule import Loop, Schedule, Step
from ust.codegen.target import Cpu
from ust.formats.axes import Dimension, Remainder
from ust.formats.inverse import closure

from . import dense_schedules
from .problem import Problem
from .splits import Split

_UNROLLED_BLOCK = 8  # the longest side of a block that is unrolled whole
_STREAMED_BYTES = 2**26  # of values, beyond which they come from memory rather than from a cache
_PREFETCH = 1024  # positions
_UNCACHED = 2**24  # bytes of dense operands, beyond which their rows come from memory
_LONG_ROW = 1024  # bytes, beyond which a processor fetches the rest of a row by itself
_NEAR = 2**16  # bytes, well beyond which a dense operand does not stay in L1
_WORTH_A_VISIT = 6  # entries, for a tile of sums to be loaded and stored again
_JAM = 4  # rows of a larger block that are summed at once
_GATHER_LANES = 4  # wider ones spend more on joining the loads than they save
_WORTH_WIDE_GATHERS = 8  # operations for each entry
_PREDICTABLE = 20_000  # how many changes of loop length a branch predictor can learn by heart


def schedule(problem: Problem, vector: Dimension | None, split: Split, cpu: Cpu) -> Schedule:
    """`vector` is the index, if any, that the driver lacks and lanes run along."""
    if problem.driver is None:
        fused = cpu.fma and bool(problem.assignment.reductions)
        return Schedule(tuple(dense_schedules.loops(problem, vector, cpu)), split.windows, fused)
    tiler = _LevelTiler(problem, cpu, split)
    rest = [index for index in problem.free if index != vector]
    outer = [Loop(index) for index in rest if index not in problem.summed]
    summed = [Loop(index) for index in rest if index in problem.summed]
    if problem.sought or (summed and vector is None):  # a search takes one coordinate at a time
        inner = [*tiler.loops, *summed]
    elif vector is None:
        inner = tiler.with_inner_vectors()
    elif vector in problem.summed:
        inner = tiler.with_dot_products(summed, vector)
    else:
        inner = tiler.with_outer_vectors(vector)
    inner[-1] = tiler.prefetching(inner[-1])
    if vector is not None and not problem.sought:
        inner = [tiler.anticipating(loop, vector) for loop in inner]
    return Schedule((*outer, *inner), split.windows, fused=cpu.fma)


class _LevelTiler(dense_schedules.Tiler):
    def __init__(self, problem: Problem, cpu: Cpu, split: Split) -> None:
        super().__init__(problem, cpu)
        self.windows = split.windows.union(problem.tiles)
        self.format, self.last = problem.sparse.format, len(problem.axes) - 1
        # Finding where a run ends pays once runs are a few entries long.
        worthwhile = 4 if problem.width > 1 else 16
        self.runs = {k for k in range(self.last) if problem.run_length(k) >= worthwhile}
        lookahead = cpu.vector_bytes // 4 if cpu.masked_bytes else 1
        self.loops = [
            Loop(axis, lookahead=lookahead * (k in self.runs), sliced=k in split.sliced_levels)
            for k, axis in enumerate(problem.axes)
        ]
        # A block's rows move up to their block row, and share one walk along it.
        if (rows := problem.block_rows) is not None and not problem.sought:
            del self.loops[problem.axes.index(rows)]
            count = rows.divisor if rows.divisor <= _UNROLLED_BLOCK else _JAM
            above = problem.axes.index(rows.whole // rows.divisor)
            self.loops.insert(above + 1, Loop(rows, self.tiles([count], 1)))

    def with_outer_vectors(self, vector: Dimension) -> list[Loop]:
        """Each stored value is broadcast against a tile of a dense row, summed in registers."""
        extent, lanes = self.problem.extents[vector], self.lanes
        if (rows := self._diagonal_rows()) is not None:
            # A row of the output stays in registers while it meets each diagonal.
            self.loops[-2:] = Loop(rows), self.loops[-2]
        jammed = max(loop.steps[0].copies for loop in self.loops)
        if extent <= lanes:
            lanes, most = (lanes // 2 if extent <= lanes // 2 else lanes), 1
        else:
            wanted = next((count for count in (4, 8) if extent <= count * lanes), 16)
            # Without masks a step has no tail, and LLVM loads a whole tile before it multiplies.
            registers = self.cpu.registers // 2 if self.masks else self.cpu.registers * 3 // 8
            registers //= max(len(self.problem.assignment.reductions), 1)
            most = max(1, min(wanted, self.problem.hints.tile or wanted, registers // jammed))
        counts = [count for count in range(most, 0, -1) if count <= 4 or count in (6, 8, 12, most)]
        if self._gains_by_panels(most * lanes):
            self.loops[:2] = self.loops[1::-1]
        *loops, last = self.loops
        if last.steps == (Step(),):
            last = self._unrolled(last, accumulators=most * jammed)
        steps = self.tiles(counts, lanes)
        if self.problem.tiles.get(vector) == most * lanes:  # nearly every tile is whole
            steps = tuple(dict.fromkeys([Step(most, lanes), *steps]))
        return [Loop(vector, steps), *loops, last]

    def _gains_by_panels(self, tile: int) -> bool:
        """Whether rows that are cut into panels should be walked one panel at a time.

        The panel's part of the dense operand then stays in L1, but each sum is stored many times.
        """
        problem, levels = self.problem, self.format.levels
        if len(levels) != 3 or not (levels[0].full and levels[1].full) or levels[2].full:
            return False
        rows, panels, columns = problem.axes
        if not (isinstance(rows, Dimension) and isinstance(columns, Remainder)):
            return False
        is_product = problem.is_output(rows) and panels == columns.whole // columns.divisor
        nbytes = problem.length(columns.whole) * tile * problem.assignment.dtype.itemsize
        return (
            is_product
            and not (problem.is_output(panels) or problem.assignment.pattern or self.format.head)
            and nbytes > _NEAR
            and problem.segment_length(2) >= _WORTH_A_VISIT
        )

    def with_dot_products(self, summed: list[Loop], vector: Dimension) -> list[Loop]:
        """Neighbouring entries share one walk along their dense rows, and the rows they share."""
        *loops, last = self.loops
        level, sums = self.format.levels[-1], len(self.problem.assignment.reductions)
        alone = all(loop.steps == (Step(),) for loop in self.loops) and sums <= 2
        unclipped = not self.problem.sparse.type.overhanging and self.windows.isdisjoint(
            {last.axis, *last.axis.dimensions}
        )
        if alone and unclipped and level.branches and not level.coded:
            length = self.problem.segment_length(self.last)
            is_long = length >= 24 and sums == 1 and self.cpu.registers > 16
            counts = (8, 4, 1) if is_long else (4, 1)
            last = replace(last, steps=tuple(map(Step, counts)), jams=not level.full)
        extent = self.problem.extents[vector]
        lanes = self.lanes // 2 if extent <= self.lanes // 2 else self.lanes
        if extent.bit_count() == 1 and lanes <= extent <= 8 * lanes:  # few such sizes occur
            along = Loop(
                vector, (Step(extent // lanes, lanes), Step(1, lanes, masked=True)), extent=extent
            )
        else:
            copies = next(count for count in (4, 2, 1) if extent >= count * lanes or count == 1)
            along = Loop(
                vector, tuple(dict.fromkeys([Step(copies, lanes), *self.tiles([1], lanes)]))
            )
        return [*loops, last, *summed, along]

    def _diagonal_rows(self) -> Dimension | None:
        problem, diagonal = self.problem, self.problem.diagonal
        if diagonal is None or diagonal != problem.axes[-2] or problem.is_output(diagonal):
            return None
        return next((index for index in diagonal.dimensions if problem.is_output(index)), None)

    def _unrolled(self, loop: Loop, accumulators: int) -> Loop:
        k = self.problem.axes.index(loop.axis)
        full = self.format.levels[k].full
        if full and isinstance(loop.axis, Remainder) and loop.axis.divisor * accumulators <= 32:
            return replace(loop, steps=self.tiles([loop.axis.divisor], 1))
        # Unrolling adds a branch, which costs little if the rows are in order of length.
        regular = k and not self.format.levels[k - 1].ordered and self.format.levels[k].branches
        if self._terms(k) < {1: 2, 4: 8 if regular else 24}.get(accumulators, inf):
            return loop
        # Four entries at a time: their values take one load, and their sums do not wait in line.
        turns = 4 if accumulators == 1 else 2
        preloads = k == self.last and not (full or self.format.is_coded)
        return replace(loop, steps=self.tiles([4], 1), partial_sums=turns, preloads=preloads)

    def with_inner_vectors(self) -> list[Loop]:
        """With no dense index to run along, lanes take neighbouring stored values."""
        level = self.format.levels[-1]
        if self.problem.interleaving:
            height, _ = self.problem.interleaving
            steps = Step(1, height), Step(1, height, masked=True)
            return [replace(self.loops[0], steps=steps, interleaved=True), self.loops[1]]
        across = self._dense_steps if level.full or level.consecutive else self._gathering_steps
        return [across(loop) if loop.axis == self.problem.axes[-1] else loop for loop in self.loops]

    def _dense_steps(self, loop: Loop) -> Loop:
        lanes = self.lanes
        if isinstance(loop.axis, Remainder):
            size = loop.axis.divisor
            lanes = min(lanes, 1 << (size - 1).bit_length())
            if size < 3 or (size < lanes and not self.masks):
                return replace(loop, steps=self.tiles([size], 1))
        if self._terms(self.last) and self.format.levels[-1].consecutive and lanes > 1:
            return replace(loop, steps=(Step(4, lanes), *self.stream(lanes)), partial_sums=4)
        return replace(loop, steps=self.stream(lanes))

    def _gathering_steps(self, loop: Loop) -> Loop:
        terms, lanes = self._terms(self.last), min(_GATHER_LANES, self.lanes)
        if self._suits_whole_vectors(terms):
            return replace(loop, steps=self.stream(self.lanes))
        if not terms or lanes == 1:
            return loop
        # A masked tail does needless work, but takes the same branches for most lengths.
        tail = Step(1, lanes, masked=True) if self.cpu.gathers and self._is_ragged() else Step()
        if terms >= 32:
            return replace(loop, steps=(Step(2, lanes), Step(1, lanes), tail), partial_sums=2)
        return replace(loop, steps=(Step(1, lanes), tail))

    def _suits_whole_vectors(self, terms: float) -> bool:
        """Whether arithmetic outweighs gathering, and no two lanes could store to one place."""
        problem, level = self.problem, self.format.levels[-1]
        own_slots = problem.assignment.pattern and problem.is_output(problem.axes[-1])
        if not (terms or (own_slots and level.branches)) or level.coded or not self.masks:
            return False
        along = problem.axes[-1].dimensions
        gathered = (each for each in problem.dense_accesses if along.intersection(each.indices))
        return problem.operations >= _WORTH_WIDE_GATHERS or not any(gathered)

    def prefetching(self, loop: Loop) -> Loop:
        """A processor's own prefetcher loses streams that short loops keep interrupting."""
        if loop.axis != self.problem.axes[-1] or loop.steps[0].size == 1 or self.format.is_coded:
            return loop
        streamed = self.problem.hints.streamed or self.problem.sparse.val.nbytes >= _STREAMED_BYTES
        return replace(loop, prefetch=_PREFETCH * (streamed and not self.format.levels[-1].full))

    def anticipating(self, loop: Loop, vector: Dimension) -> Loop:
        """Short dense rows that come from memory are asked for well before they are needed."""
        problem, itemsize = self.problem, self.problem.widest_type.itemsize
        read = [each for each in problem.dense_accesses if each != problem.assignment.output]
        rows = [each for each in read if {loop.axis, vector} <= set(each.indices)]
        total, own = (sum(map(problem.size, each)) * itemsize for each in (read, rows))
        row = problem.extents[vector] * itemsize
        if loop.axis not in problem.axes or self.format.is_coded or not 0 < row <= _LONG_ROW:
            return loop
        is_last = loop.axis == problem.axes[-1]
        if total < _UNCACHED or own < _UNCACHED / 4 or not (is_last or vector in problem.summed):
            return loop
        distance = 64 if row <= _LONG_ROW // 4 else 16
        return replace(loop, anticipates=distance if is_last else distance // 4)

    def _terms(self, k: int) -> float:
        """How many terms a loop over level `k` adds to one sum, on average; else 0."""
        problem, level = self.problem, self.format.levels[k]
        outputs = problem.axes[k].dimensions & set(problem.assignment.output.indices)
        if not outputs <= closure(problem.axes[:k]):
            return 0
        if level.full or level.branches:
            return problem.segment_length(k)
        return problem.run_length(k - 1) if k - 1 in self.runs else 0

    def _is_ragged(self) -> bool:
        storage, k = self.problem.sparse, self.last
        if self.problem.hints.masked_tail is not None:
            return self.problem.hints.masked_tail
        if k - 1 in self.runs:
            return storage.positions(k) / self._terms(k) > 2 * _PREDICTABLE
        parents = storage.positions(k - 1)
        if parents < _PREDICTABLE:
            return False
        sampled = np.linspace(0, parents - 2, 256).astype(np.int64)
        first, second, third = (storage.descend(k - 1, sampled + n, k + 1) for n in range(3))
        changing = float(np.mean(third - second != second - first))
        return changing > 0.25 and changing * parents > _PREDICTABLE
