"""Nests by themselves as stages, made by the planner's own programs from a schedule's choices."""

from collections.abc import Mapping, Sequence
from contextvars import copy_context
from typing import NamedTuple

from ust.codegen.expression import Access, Assignment
from ust.codegen.lowering.reduction import ALARM
from ust.codegen.stages import Place, Stage
from ust.codegen.target import Cpu
from ust.formats.axes import Dimension
from ust.formats.storage import Storage
from ust.planner import memory, threads
from ust.planner.cpu_program import CpuProgram
from ust.planner.gpu_program import GpuProgram
from ust.planner.overrides import Given
from ust.planner.pipelines.tiling import Tiler, tile_layout
from ust.planner.problem import Problem
from ust.planner.program import SCRATCH
from ust.planner.strategy import choose

from .nests import Entry, typed


class Staged(NamedTuple):
    """A buffer is an index array, an operand by its name, the alarm, or one of `temporaries`."""

    stages: list[Stage]
    temporaries: dict[str, int]  # their bytes
    workspaces: frozenset[str] = frozenset()  # those of which each thread has a part


class _CpuProgram(CpuProgram):
    """Only the nest is divided as if it were large, and not the planner's passes around it."""

    def _dense(self, assignment: Assignment, reason: str) -> None:
        context = copy_context()
        context.run(threads.pretended.set, 0)
        context.run(super()._dense, assignment, reason)


def staged(
    entries: Sequence[Entry], storages: Mapping[str, Storage], tiles: Mapping[Dimension, int]
) -> Staged:
    """One nest, or those of a fusion. Their names are from the fixed alphabet."""
    if isinstance(target := entries[0].nest.target, Cpu) and tiles:
        return _tiled(entries, dict(storages), tiles, target)
    (entry,) = entries
    problem, kind = entry.nest.over(storages), _CpuProgram if entry.nest.on_cpu else GpuProgram
    program = kind(problem, entry.choices.strategy(problem, target), list(problem.types))
    return Staged([step.stage for step in program.steps], {SCRATCH: program.scratch_bytes})


def _tiled(
    entries: Sequence[Entry], storages: dict[str, Storage], tiles: Mapping[Dimension, int], cpu: Cpu
) -> Staged:
    stages, temporaries = list[Stage](), dict[str, int]()

    def hoist(access: Access, order: Sequence[Dimension]) -> tuple[Access, Storage]:
        packed = Access(f"{access.operand}_packed{len(stages)}", access.indices)
        source, axes = storages[access.operand].val, list(map(access.indices.index, order))
        layout = memory.padded_layout(source.shape, source.dtype, axes, cpu.lanes(source.dtype))
        storages[packed.operand] = Storage.dense(layout)
        copy = Problem(Assignment(packed, access, layout.dtype), storages)
        program = CpuProgram(copy, Given(**vars(choose(copy, cpu))), list(copy.types))
        stages.extend(step.stage for step in program.steps)
        temporaries[packed.operand] = memory.span(layout)
        return packed, storages[packed.operand]

    tiler, reads = Tiler(tiles, cpu, hoist), set[Access]()
    for entry in reversed(entries):  # what a later nest reads takes only a tile's room
        output, old = entry.nest.assignment.output, storages[entry.nest.assignment.output.operand]
        readings = {each for each in reads if each.operand == output.operand}
        if readings == {output} and old.format.is_strided and sum(old.type.val.contiguous) == 1:
            sizes = [min(n, tiles.get(index, n)) for index, n in zip(output.indices, old.shape)]
            order = sorted(range(len(sizes)), key=old.type.val.contiguous.__getitem__)
            dtype = old.val.dtype
            layout, nbytes = tile_layout(old.shape, sizes, dtype, order, cpu.lanes(dtype))
            storages[output.operand] = typed(Storage.dense(layout), old.type)
            tiler.workspaces[output.operand] = nbytes
        reads.update(entry.nest.assignment.accesses)
    for entry in entries:
        problem = entry.nest.over(storages)
        tiler.expand(problem, entry.choices.strategy(problem, cpu))
    temporaries |= {name: nbytes * tiler.threads for name, nbytes in tiler.workspaces.items()}
    places = {name: Place(name) for name in (*storages, *temporaries, ALARM.name)}
    return Staged([*stages, tiler.steps(places)[0].stage], temporaries, frozenset(tiler.workspaces))
