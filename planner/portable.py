"""Programs that serve every pattern of about one size, since planning outweighs a small product.

They are planned on a stand-in with evenly spread entries, so they depend on no pattern that came
before. A tensor that is used again gets balanced tasks for the same loops, and so the same bits.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ust.codegen.expression import Extent, nodes
from ust.codegen.lowering.operands import window_names
from ust.codegen.schedule import Schedule
from ust.codegen.stages import Late, Place, Stage
from ust.codegen.target import host
from ust.formats.axes import Dimension
from ust.formats.dtypes import Array
from ust.formats.storage import Storage

from . import memory
from .cpu_program import CpuProgram
from .problem import Problem
from .splits import Task
from .strategy import Strategy, choose

_MOST_POSITIONS = 2**19
_MOST_WORK = 250_000  # nanoseconds, about what it takes to plan for the pattern itself
_PASSING = 16  # times as much of both, for a tensor that every call would have to plan for
_FEW_ROWS = 2**14  # with more, the best loop over a row depends on how their lengths vary
_SIZE_BITS = 4  # of a number of entries, that tell its class
_LENGTH = "length"
_log = logging.getLogger("ust")


class Portable(NamedTuple):
    run: Callable[..., None]  # of the sparse operand's index arrays, and then of the inputs
    strategy: Strategy


def kind_of(storage: Storage, passing: bool) -> Hashable | None:
    """Equal for tensors that can share a program. None if the format or the size rules that out."""
    format, val = storage.format, storage.val
    if not (format.is_flat and len(val)) or storage.device is not None:
        return None
    if max(map(len, arrays := storage.arrays)) > _MOST_POSITIONS * (_PASSING if passing else 1):
        return None
    layouts = [(array.dtype, array.strides) for array in arrays]
    return format, storage.shape, rounded_up(len(val)), *layouts


def rounded_up(count: int) -> int:
    shift = max(count.bit_length() - _SIZE_BITS, 0)
    return -(-count >> shift) << shift


def stand_in(storage: Storage) -> Storage | None:
    """A tensor of the same kind, with at least as many entries and no values."""
    format, count = storage.format, rounded_up(len(storage.val))
    is_plain = all(isinstance(axis, Dimension) for axis in format.axes) and not format.head
    packed = all(array.strides == (array.itemsize,) for array in storage.arrays)
    if not (is_plain and packed):
        return None
    indices: list[dict[str, Array]] = []
    for level, (_, size) in zip(storage.indices, storage.bounds):
        if not set(level) <= {"pos", "crd"} or any(each.itemsize < 4 for each in level.values()):
            return None
        spread = {
            "pos": np.linspace(0, count, len(level.get("pos", ()))),
            "crd": np.linspace(0, size, count * ("crd" in level), endpoint=False),
        }
        indices.append({name: spread[name].astype(array.dtype) for name, array in level.items()})
    val = memory.layout([count], storage.val.dtype, [0])
    return replace(storage, indices=tuple(indices), val=val)


def planned(problem: Problem, inputs: Sequence[str], passing: bool) -> Portable | None:
    """`problem` is about a stand-in. A `passing` tensor will not be used again."""
    if problem.work > _MOST_WORK * (_PASSING if passing else 1):
        return None
    strategy = choose(problem, host())
    program = _Program(problem, strategy, inputs)
    if program.strategy is not strategy:  # one from outside, which is bound to each pattern
        return None
    split, format = strategy.split, problem.sparse.format
    if program.is_divided and split.sliced_levels and not (split.private or split.slots):
        return None  # where the tasks start was read from the pattern
    rows = problem.sparse.positions(format.run(format.tail - 1).start - 1)
    # Neither of these could be put right later without changing the bits.
    unbalanced = program.is_divided and split.private
    if not passing and (unbalanced or (rows > _FEW_ROWS and strategy.vector is None)):
        return None
    for step in program.steps:
        _log.debug("planned %s", step)
    return Portable(program.compile(), strategy)


def shortened(program: CpuProgram) -> Callable[..., None]:
    """A program over vectors of one length, for shorter ones. Its first input is their length."""
    (index,) = program.problem.extents
    for n, step in enumerate(program.steps):
        scalars = dict(step.stage.scalars)
        for name in scalars.keys() & window_names(index):
            ends = (
                scalars[name]
                if isinstance(scalars[name], list)
                else [scalars[name]] * step.stage.tasks
            )
            scalars[name] = [Late(_LENGTH, end) for end in ends]
        program.steps[n] = step._replace(stage=step.stage._replace(scalars=scalars))
    program.inputs = [_LENGTH, *program.inputs]
    return program.compile()


def can_shorten(program: CpuProgram) -> bool:
    """Whether only windows tell its kernels how long the vectors are."""
    loops = [loop for step in program.steps for loop in step.schedule.loops]
    windowed = all(isinstance(loop.axis, Dimension) and not loop.extent for loop in loops)
    extents = any(isinstance(node, Extent) for node in nodes(program.problem.assignment.value))
    return windowed and not extents and len(program.problem.extents) == 1


class _Program(CpuProgram):
    """Kernels clip a task's slice of positions to those that there are."""

    def __init__(self, problem: Problem, strategy: Strategy, inputs: Sequence[str]) -> None:
        arrays = problem.sparse.arrays[:-1]
        self._indices = {id(array): Place(f"indices{n}") for n, array in enumerate(arrays)}
        self.is_divided = False
        names = [str(place.memory) for place in self._indices.values()]
        super().__init__(problem, strategy, [*names, *inputs])

    def _stage(self, problem: Problem, schedule: Schedule, tasks: Sequence[Task]) -> Stage:
        self.is_divided |= problem.driver is not None and len(tasks) > 1
        stage = super()._stage(problem, schedule, tasks)
        buffers = {
            name: self._indices.get(id(place.memory), place) if isinstance(place, Place) else place
            for name, place in stage.buffers.items()
        }
        return stage._replace(buffers=buffers)
