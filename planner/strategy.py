"""The decisions behind a product. They hold for any operands of the same formats and types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ust.codegen.expression import Access, accesses
from ust.codegen.lowering.reduction import writes_once
from ust.codegen.schedule import Schedule
from ust.codegen.target import Cpu, Target
from ust.formats.axes import Dimension

from . import cpu_schedules, dense_schedules, gpu_schedules
from .problem import Problem
from .splits import Split, choose_split
from .threads import is_brief, threads_for

# How many times each element of a dense array must be used for a copy of it to pay.
_WORTH_TRANSPOSING = 0.5
_WORTH_A_PRIVATE_COPY = 10  # by each thread
_WORTH_PADDING = 12
_PRIVATE_BYTES = 2**21  # a larger copy would not stay in a core's own cache


class Pack(NamedTuple):
    """A copy of a dense operand in a better layout, made first."""

    reason: str
    private: bool  # one for each thread
    optional: bool = False  # skipped in calls whose operand starts on a vector's boundary


@dataclass(frozen=True, eq=False)
class Strategy:
    target: Target
    indices: tuple[Access | None, Access]  # of the driver and the output
    vector: Dimension | None  # the dense index that lanes run along
    schedule: Schedule
    reason: str
    split: Split = field(default_factory=Split)
    packed: Mapping[Access, Pack] = field(default_factory=dict)
    staged: str | None = None  # why the sum is formed apart from the output, if it is


def vector_index(
    output: Sequence[Dimension], extents: Mapping[Dimension, int], sparse: Sequence[Dimension]
) -> Dimension | None:
    """The last output index that the sparse operand lacks, unless it is too short to fill lanes."""
    candidates = [index for index in output if index not in sparse and extents[index] > 1]
    return max(reversed(candidates), key=lambda index: min(extents[index], 4), default=None)


def choose(
    problem: Problem, target: Target, earlier: Strategy | None = None, deterministic: bool = False
) -> Strategy:
    """The loops of an `earlier` strategy are kept if they run over the same indices."""
    strategy = earlier
    if strategy is None or strategy.indices != (problem.driver, problem.assignment.output):
        strategy = _loops(problem, target, deterministic)
    if not problem.assignment.reductions:
        return strategy
    terms = (each for sum in problem.assignment.reductions for each in accesses(sum))
    packs = {
        each: _pack(problem, each, strategy) for each in terms if each in problem.dense_accesses
    }
    packed = {access: pack for access, pack in packs.items() if pack}
    return replace(strategy, packed=packed, staged=_why_stage(problem, strategy))


def _loops(problem: Problem, target: Target, deterministic: bool) -> Strategy:
    output = problem.assignment.output
    if problem.driver is None:
        vector = dense_schedules.vector_for(problem)
    elif problem.sought:
        vector = None
    elif dotted := [index for index in problem.summed if index in problem.free]:
        vector = max(reversed(dotted), key=lambda index: min(problem.extents[index], 16))
    else:
        followers = [e for e in problem.accesses[:-1] if e.operand in dict(problem.followers)]
        apart = [
            d
            for e in followers
            for d in problem.free
            if d in e.indices and problem.stride(e, d) != 1
        ]
        vector = vector_index(output.indices, problem.extents, [*problem.driver.indices, *apart])
    decided = target, (problem.driver, output), vector
    if not isinstance(target, Cpu):
        return Strategy(*decided, *gpu_schedules.schedule(problem, vector, deterministic))
    split = choose_split(problem, vector)
    return Strategy(
        *decided, cpu_schedules.schedule(problem, vector, split, target), split.reason, split
    )


def _pack(problem: Problem, access: Access, strategy: Strategy) -> Pack | None:
    vector, target, array = strategy.vector, strategy.target, problem.storages[access.operand].val
    if vector is None or vector not in access.indices:
        return None
    reuse = problem.reuse(access)
    # Writing what another core has read is slow, so threads copy for themselves if they can.
    affordable = reuse >= _WORTH_A_PRIVATE_COPY * threads_for(problem.work)
    small = array.nbytes <= _PRIVATE_BYTES and not problem.tiles
    private = isinstance(target, Cpu) and affordable and small
    if problem.stride(access, vector) != 1:
        pays = reuse >= (_WORTH_TRANSPOSING if problem.driver else _WORTH_A_PRIVATE_COPY)
        return Pack(f"to make `{vector}` contiguous", private) if pays else None
    if not (private and problem.driver) or not _fills_a_vector(problem, strategy):
        return None
    rows = (
        stride
        for stride, size in zip(array.strides, array.shape)
        if size > 1 and stride != array.itemsize
    )
    optional = not any(stride % target.vector_bytes for stride in rows)
    return Pack("to align its rows" + ", unless they are aligned" * optional, private, optional)


def _fills_a_vector(problem: Problem, strategy: Strategy) -> bool:
    """Whether dense rows are long enough, and the job large enough, for alignment to matter."""
    if strategy.vector is None or not isinstance(strategy.target, Cpu) or is_brief(problem.work):
        return False
    return problem.extents[strategy.vector] > strategy.target.lanes(problem.assignment.dtype) // 2


def _why_stage(problem: Problem, strategy: Strategy) -> str | None:
    assignment, output, vector = problem.assignment, problem.assignment.output, strategy.vector
    schedule, split = strategy.schedule, strategy.split
    vector = vector if vector in output.indices else None
    if assignment.pattern:
        return None
    if problem.driver and vector is not None and problem.stride(output, vector) != 1:
        return f"the output is not contiguous along `{vector}`"
    alone = not (split.private or split.long_rows is not None or schedule.atomic)
    if alone and writes_once(assignment, problem.types, schedule):
        return None
    lanes = strategy.target.lanes(assignment.dtype)
    ragged = vector is not None and problem.extents[vector] % lanes
    if ragged and _fills_a_vector(problem, strategy) and problem.reuse(output) > _WORTH_PADDING:
        return "rows that are added to again and again should not share a vector"
    if assignment.value not in assignment.reductions:
        return "it is scaled only once it is complete"
    if problem.storages[output.operand].val.dtype != assignment.dtype:
        return f"it is kept in {assignment.dtype} until it is complete"
    return None
