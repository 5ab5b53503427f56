"""Building any format from entries that arrive in its order.

The same kernel is generated twice. Without its stores, it counts the positions that each task will
add to each level; with them, each task starts from the sum of the counts before its own.
"""

from dataclasses import replace
from functools import lru_cache

from ust.formats.dtypes import INT64
from ust.formats.inverse import closure
from ust.formats.storage import StorageType

from ..kernel.algebra import cast, load
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import ONE, TRUE, ZERO, Buffer, Expr, Kernel
from .entries import Stream
from .operands import Coordinates, Operand
from .workspace import NOWHERE, Workspace

# A row for each task: a count for each level up to the last sparse one, then how many did not fit.
COUNTS = Buffer("counts", INT64, writable=True)
_ROW = parameter("task") * parameter("counts_stride")


@lru_cache(maxsize=1024)
def lower_assembly(stream: Stream, type: StorageType, workspace_depth: int, fills: bool) -> Kernel:
    """With a workspace, the entries need not be in order along the last sparse level."""
    builder = KernelBuilder()
    output = Operand(builder, stream.assignment.output, type, writable=True)
    alone = not stream.repeats and closure(output.axes[: output.format.tail]) >= set(output.indices)
    appender = _Appender(output, fills, distinct=alone or workspace_depth > 0)
    if workspace_depth:
        workspace = Workspace(output, workspace_depth, appender.place, fills, stream.repeats)
        for entry in stream.entries(builder):
            workspace.add(entry)
        workspace.flush()
    else:
        # Only an entry that always takes a position of its own can be dropped without a branch.
        masks = alone and output.format.is_flat
        for coordinates, value, kept in stream.entries(builder):
            with builder.when(TRUE if masks else kept):
                kept = kept if masks else TRUE
                position = appender.place(coordinates, kept)
                if fills:
                    index = builder.let("slot", output.value_index(position, coordinates))
                    total = load(output.val, index) + value if stream.repeats else value
                    builder.store(output.val, index, total, kept)
    appender.report()
    return builder.finish("assemble" if fills else "count")


@lru_cache(maxsize=1024)
def lower_finish(stream: Stream, type: StorageType, step: int = 1) -> Kernel:
    """What is left once every task has filled its part: the root's end, and childless parents.

    Each task takes a `chunk` of every `step`th parent. Chunks, then their ends, and then chunks
    again give the same as one pass over all.
    """
    builder = KernelBuilder()
    output = Operand(builder, stream.assignment.output, type, writable=True)
    chunk = parameter("chunk")
    for k, level in enumerate(output.format.levels):
        view, first = output.view(k, {}), parameter("task") * chunk
        if k == 0:
            level.close(view, ZERO, parameter("parents1"))
        if "pos" in level.arrays:
            view.pos = replace(view.pos, offset=first * step, stride=ONE * step)
        parents = (parameter(f"parents{k}") // step - first).min(chunk)
        with builder.when(parents > 0):  # a short level has run out before the last chunks
            level.finish(builder, view, parents)
    return builder.finish("finish")


class _Appender:
    """Gives an entry its position, moving on in each level whose coordinates have changed.

    Recording a position twice does no harm, so there is no branch.
    """

    def __init__(self, output: Operand, fills: bool, distinct: bool) -> None:
        self.output, self.fills, self.distinct = output, fills, distinct
        self.builder = builder = output.builder
        levels = range(output.format.tail)
        self.previous = [builder.variable("previous", NOWHERE) for _ in levels]
        self.counts = [builder.variable("count", load(COUNTS, _ROW + k)) for k in levels]
        self.misfits = builder.variable("misfits", 0)

    def place(self, coordinates: Coordinates, kept: Expr = TRUE) -> Expr:
        builder, format = self.builder, self.output.format
        here = [builder.let("at", axis.at(coordinates)) for axis in self.output.axes[: format.tail]]
        changed = self._changes(here, kept)
        position: Expr = ZERO
        for k, coordinate in enumerate(here):
            level, view, run = format.levels[k], self.output.view(k, {}), format.run(k)
            if level.full:
                position = level.locate(view, position, coordinate)
                continue
            if k == run.start:
                # How many levels decide whether the entry gets a position of its own in this run.
                deciding = k if not level.branches else k + 1 if level.unique else run.stop
                if deciding < run.stop:
                    misfit = changed[run.stop] ^ changed[deciding]
                    builder.assign(self.misfits, self.misfits + cast(misfit, INT64))
                if level.branches:
                    builder.assign(self.counts[k], self.counts[k] + cast(changed[deciding], INT64))
                    if self.fills and k:  # tasks share the root, so `finish` closes it
                        level.close(view, position, self.counts[k])
                    position = builder.let("position", self.counts[k] - 1)
            if self.fills:
                level.append(self.output.view(k, {}, kept), position, coordinate)
        return position

    def _changes(self, here: list[Expr], kept: Expr) -> list[Expr]:
        """For each number of leading levels, whether the entry is the first with their values."""
        builder = self.builder
        changed = [builder.let("first", previous.equals(NOWHERE)) for previous in self.previous[:1]]
        for k, (coordinate, previous) in enumerate(zip(here, self.previous)):
            differs = coordinate.differs(previous)
            changed.append(builder.let("changed", changed[-1] | differs if k else differs))
            builder.assign(previous, coordinate)
        return [*changed[:-1], kept] if self.distinct else changed

    def report(self) -> None:
        if not self.fills:
            for k, count in enumerate([*self.counts, self.misfits]):
                self.builder.store(COUNTS, _ROW + k, count)
