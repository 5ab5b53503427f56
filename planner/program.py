"""A strategy, bound to the sizes and the pattern of actual operands: what every target shares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ust.codegen.expression import Access, Assignment, Expression, substitute
from ust.codegen.lowering.reduction import ALARM, lower_dense
from ust.codegen.schedule import Schedule
from ust.codegen.stages import Place, Stage
from ust.formats.dtypes import Array, DType
from ust.formats.storage import Storage

from . import memory, overrides, staging
from .problem import Problem
from .splits import Task
from .strategy import Pack, Strategy

SCRATCH = "scratch"  # the input that holds a call's temporaries


class Step(NamedTuple):
    assignment: Assignment
    schedule: Schedule
    reason: str
    stage: Stage

    def __str__(self) -> str:
        threads = min(self.stage.threads, self.stage.tasks)
        shared = f"; {self.stage.tasks} tasks on {threads} threads"
        if threads == 1:
            shared = (
                f"; a grid of {self.stage.grid}" if self.stage.grid else "; on the calling thread"
            )
        return (
            f"{self.assignment}, in {self.assignment.dtype}\n{self.reason}{shared}\n{self.schedule}"
        )


class Program(ABC):
    """The steps of a problem. The operands named in `inputs` are given anew in each call."""

    def __init__(self, problem: Problem, strategy: Strategy, inputs: Sequence[str]) -> None:
        if not isinstance(strategy, overrides.Given):
            strategy = overrides.adviser.strategy(problem, strategy)
        self.problem, self.strategy, self.inputs = problem, strategy, inputs
        self.steps: list[Step] = []
        self.scratch_bytes = 0
        self._storages = dict(problem.storages)
        self._places = {name: Place(name) for name in inputs}
        assignment = problem.assignment
        for access, pack in strategy.packed.items():
            value = substitute(assignment.value, {access: self._pack(access, pack)})
            assignment = replace(assignment, value=value)
        if strategy.staged:
            totals: dict[Expression, Expression] = {}
            for reduction, dtype in assignment.reductions.items():
                role = f"summed{len(totals) or ''}"
                total = totals[reduction] = self._temporary(role, assignment.output, dtype)
                self._contract(Assignment(total, reduction, dtype))
            finish = replace(assignment, value=substitute(assignment.value, totals))
            self._dense(finish, f"the sum is formed apart, since {strategy.staged}")
        else:
            self._contract(assignment)

    @abstractmethod
    def _contract(self, assignment: Assignment) -> None:
        """Add the steps of the strategy's own schedule."""

    @abstractmethod
    def _dense(self, assignment: Assignment, reason: str) -> None:
        """Add a step over dense operands."""

    def _problem(self, assignment: Assignment) -> Problem:
        return Problem(assignment, self._storages, followers=self.problem.followers)

    def _pack(self, access: Access, pack: Pack) -> Access:
        dtype = self._packed_type(access, pack)
        packed = self._temporary("packed", access, dtype)
        self._dense(
            Assignment(packed, access, dtype), f"a copy of `{access.operand}` {pack.reason}"
        )
        return packed

    def _packed_type(self, access: Access, pack: Pack) -> DType:
        return self._storages[access.operand].val.dtype

    def _stage(self, problem: Problem, schedule: Schedule, tasks: Sequence[Task]) -> Stage:
        storages = {name: problem.storages[name] for name in problem.types}
        buffers, scalars = staging.arguments(storages, problem.bounds(schedule), tasks)
        buffers |= {f"{name}_val": self._places[name] for name in storages if name in self._places}
        buffers[ALARM.name] = Place(ALARM.name)
        kernel = lower_dense(problem.assignment, problem.typing, schedule)
        return Stage(kernel, buffers, scalars, len(tasks))

    def _temporary(self, role: str, like: Access, dtype: DType) -> Access:
        """Scratch memory with the indices of `like`, contiguous along the vector index."""
        order = sorted(
            range(len(like.indices)), key=lambda d: like.indices[d] == self.strategy.vector
        )
        name = self._name(role, like)
        self._reserve(name, self._storages[like.operand].shape, dtype, order)
        return Access(name, like.indices)

    def _name(self, role: str, like: Access) -> str:
        """An operand may be read with several subscripts."""
        twins = [each for each in self.problem.accesses if each.operand == like.operand]
        return f"{like.operand}_{role}{twins.index(like) or ''}"

    def _reserve(
        self, name: str, shape: Sequence[int], dtype: DType, order: Sequence[int]
    ) -> Array:
        layout = memory.padded_layout(shape, dtype, order, self.strategy.target.lanes(dtype))
        self._storages[name] = Storage.dense(layout)
        self._places[name] = Place(SCRATCH, self.scratch_bytes // dtype.itemsize)
        self.scratch_bytes += memory.span(layout)
        return layout
