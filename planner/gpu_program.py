"""A product as launches on a GPU."""

from collections.abc import Callable

from ust.codegen.cuda import launch
from ust.codegen.expression import Assignment, Literal
from ust.codegen.lowering.shares import ITEMS, PARENTS
from ust.codegen.schedule import Schedule

from . import gpu_schedules
from .problem import Problem
from .program import SCRATCH, Program, Step
from .splits import Task
from .strategy import choose


class GpuProgram(Program):
    def compile(self, device: int) -> Callable[..., None]:
        """A function of a stream, the inputs, and the address of `scratch_bytes`, if any."""
        return launch.prepare([step.stage for step in self.steps], [*self.inputs, SCRATCH], device)

    def _dense(self, assignment: Assignment, reason: str) -> None:
        problem = Problem(assignment, self._storages)
        self._add(problem, choose(problem, self.strategy.target).schedule, reason)

    def _contract(self, assignment: Assignment) -> None:
        if self.strategy.schedule.atomic:
            clear = Assignment(assignment.output, Literal(0), assignment.dtype)
            self._dense(clear, "atomic sums start from zero")
        self._add(self._problem(assignment), self.strategy.schedule, self.strategy.reason)

    def _add(self, problem: Problem, schedule: Schedule, reason: str) -> None:
        stage = self._stage(problem, schedule, [Task({}, {})])
        scalars = dict(stage.scalars)
        if schedule.share:
            scalars[ITEMS] = gpu_schedules.shared_positions(problem, schedule)
            scalars[PARENTS] = problem.sparse.positions(0)
        stage = stage._replace(scalars=scalars, grid=gpu_schedules.grid(problem, schedule))
        self.steps.append(Step(problem.assignment, schedule, reason, stage))
