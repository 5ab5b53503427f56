"""A fusion as one stage on a CPU, with the packing and the staging that its assignments need."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ust.codegen.expression import Access, Assignment
from ust.codegen.lowering.fusing import (
    FIRST_TILE,
    LAST_TILE,
    Part,
    Tiled,
    apart_name,
    lower_tiled,
    size_name,
)
from ust.codegen.lowering.reduction import ALARM
from ust.codegen.schedule import Schedule, ScheduleError
from ust.codegen.stages import PerTask, Place, Stage
from ust.codegen.target import Cpu
from ust.formats.axes import Dimension
from ust.formats.dtypes import Array, DType
from ust.formats.storage import Storage

from .. import balance, memory, staging
from ..problem import Problem
from ..program import Program, Step
from ..strategy import Pack, Strategy, choose
from ..threads import threads_for

Tiles = Mapping[Dimension, int]
_TASKS_PER_THREAD = 16


def tile_layout(
    shape: Sequence[int], sizes: Sequence[int], dtype: DType, order: Sequence[int], lanes: int
) -> tuple[Array, int]:
    """A tensor's shape with the strides of one tile; and that tile's bytes."""
    tile = memory.padded_layout(sizes, dtype, order, lanes)
    return memory.without_data(shape, dtype, tile.strides), memory.span(tile)


def most_slots(pattern: Storage, size: int) -> int:
    """In the last sparse level, under a tile of the root's coordinates."""
    rows = pattern.bounds[0][1]
    edges = np.minimum(np.arange(0, rows + size, size), rows)
    return int(np.diff(pattern.descend(0, edges, pattern.format.tail)).max(initial=0))


class _Expansion(Program):
    """One assignment's nests. It only lists them, since they are lowered together."""

    def __init__(self, problem: Problem, strategy: Strategy, tiler: "Tiler") -> None:
        self.tiler = tiler
        super().__init__(problem, strategy, ())

    def _contract(self, assignment: Assignment) -> None:
        self.tiler.add(self._problem(assignment), self.strategy.schedule, self.strategy.reason)

    def _dense(self, assignment: Assignment, reason: str) -> None:
        problem = self._problem(assignment)
        self.tiler.add(problem, choose(problem, self.strategy.target).schedule, reason)

    def _problem(self, assignment: Assignment) -> Problem:
        return replace(self.problem, assignment=assignment, storages=self._storages)

    def _pack(self, access: Access, pack: Pack) -> Access:
        if self.tiler.tiles.keys() & set(access.indices):
            return super()._pack(access, pack)
        # It is the same for every tile, so it is made once beforehand.
        order = sorted(access.indices, key=lambda index: index == self.strategy.vector)
        packed, self._storages[packed.operand] = self.tiler.hoist(access, order)
        return packed

    def _temporary(self, role: str, like: Access, dtype: DType) -> Access:
        order = sorted(
            range(len(like.indices)), key=lambda d: like.indices[d] == self.strategy.vector
        )
        access = Access(f"{like.operand}_{role}{len(self.tiler.parts)}", like.indices)
        shape, tiles = self._storages[like.operand].shape, self.tiler.tiles
        sizes = [
            min(extent, tiles.get(index, extent)) for index, extent in zip(like.indices, shape)
        ]
        lanes = self.strategy.target.lanes(dtype)
        layout, nbytes = tile_layout(shape, sizes, dtype, order, lanes)
        self._storages[access.operand] = Storage.dense(layout)
        self.tiler.workspaces[access.operand] = nbytes
        return access


class Tiler:
    """`hoist` adds a copy in another order before the fusion. `workspaces` has each one's bytes."""

    def __init__(
        self,
        tiles: Tiles,
        cpu: Cpu,
        hoist: Callable[[Access, Sequence[Dimension]], tuple[Access, Storage]],
    ) -> None:
        self.tiles, self.cpu, self.hoist = tiles, cpu, hoist
        self.workspaces: dict[str, int] = {}
        self.parts: list[tuple[Problem, Schedule, str]] = []

    def expand(self, problem: Problem, strategy: Strategy | None = None) -> None:
        if missing := self.tiles.keys() - set(problem.assignment.output.indices):
            raise ScheduleError(
                f"{problem.assignment.output} lacks the tiled index {min(missing, key=str)}"
            )
        if problem.driver and problem.sparse.format.levels and problem.interleaving:
            raise ScheduleError("a level that walks its parents together cannot be tiled")
        problem = replace(problem, tiles=self.tiles)
        _Expansion(problem, strategy or choose(problem, self.cpu), self)

    def add(self, problem: Problem, schedule: Schedule, reason: str) -> None:
        windows = frozenset(self.tiles.keys() & set(problem.extents))
        self.parts.append((problem, replace(schedule, windows=windows), reason))

    @property
    def count(self) -> int:
        """Of tiles."""
        problem = self.parts[-1][0]
        return math.prod(-(-problem.length(index) // size) for index, size in self.tiles.items())

    @property
    def threads(self) -> int:
        work = sum(problem.work for problem, _, _ in self.parts) * self.count
        return max(1, min(threads_for(work), self.count))

    def steps(self, places: Mapping[str, Place]) -> list[Step]:
        """One for each nest, all with the same stage."""
        buffers: dict[str, PerTask[Place]] = {ALARM.name: Place(ALARM.name)}
        scalars: dict[str, PerTask[int]] = {size_name(d): size for d, size in self.tiles.items()}
        for problem, schedule, _ in self.parts:
            storages = {name: problem.storages[name] for name in problem.types}
            own_buffers, own_scalars = staging.arguments(storages, problem.bounds(schedule), [])
            buffers |= own_buffers | {f"{name}_val": places[name] for name in storages}
            scalars |= own_scalars
            for name in storages.keys() & self.workspaces.keys():
                scalars[apart_name(name)] = self.workspaces[name] // storages[name].val.itemsize
        pieces = self.threads * (_TASKS_PER_THREAD if self.threads > 1 else 1)
        spans = list(pairwise(balance.even_cuts(0, self.count, pieces)))
        scalars[FIRST_TILE], scalars[LAST_TILE] = (list(ends) for ends in zip(*spans))
        parts = tuple(Part(p.assignment, p.typing, schedule) for p, schedule, _ in self.parts)
        kernel = lower_tiled(Tiled(parts, tuple(self.tiles), frozenset(self.workspaces)))
        stage = Stage(kernel, buffers, scalars, len(spans), self.threads)
        return [Step(p.assignment, schedule, reason, stage) for p, schedule, reason in self.parts]
