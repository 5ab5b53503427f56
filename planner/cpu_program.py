"""A product as tasks for the threads of a CPU."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from ust.codegen.cpu import launch
from ust.codegen.expression import LEFT, RIGHT, Access, Assignment, Reduce, substitute
from ust.codegen.lowering.reduction import writes_once
from ust.codegen.schedule import Schedule
from ust.codegen.stages import Place, Stage
from ust.formats.axes import Dimension
from ust.formats.dtypes import FLOAT32, Array, DType, is_half
from ust.formats.storage import Storage

from . import memory, splits, staging
from .problem import Problem
from .program import SCRATCH, Program, Step
from .splits import Task
from .strategy import Pack, Strategy, choose
from .threads import is_brief, threads_for

_COPY = Dimension("copy")
_WORTH_WIDENING = 10


class CpuProgram(Program):
    def __init__(self, problem: Problem, strategy: Strategy, inputs: Sequence[str]) -> None:
        # Each thread's, of a packed operand.
        self._copies: dict[str, list[tuple[Place, Array]]] = {}
        super().__init__(problem, strategy, inputs)

    def compile(self) -> Callable[..., None]:
        """A function of the inputs, each an array or an address."""
        stages = [step.stage for step in self.steps]
        packing, direct, places = self._prepare(stages), dict(enumerate(stages)), []
        for n, (access, pack) in enumerate(self.strategy.packed.items()):
            name, packed = access.operand, self._name("packed", access)
            if pack.optional and self._storages[name].type == self._storages[packed].type:
                given = [(Place(name), self._storages[name].val)]
                direct = {
                    m: staging.redirected(each, packed, given * each.tasks)
                    for m, each in direct.items()
                    if m != n
                }
                places.append(self.inputs.index(name))
        if not places:
            return packing
        boundary = self.strategy.target.vector_bytes
        return _by_alignment(places, boundary, self._prepare(list(direct.values())), packing)

    def _prepare(self, stages: list[Stage]) -> Callable[..., None]:
        nbytes, brief = self.scratch_bytes, is_brief(self.problem.work)
        if not nbytes:
            return launch.prepare(stages, self.inputs, brief)
        if nbytes > memory.PHYSICAL:
            raise memory.refusal(
                nbytes, "the product's working memory", "multiply a part at a time"
            )
        native, scratch = launch.prepare(stages, [SCRATCH, *self.inputs], brief), memory.scratch
        return lambda *inputs: native(scratch(nbytes), *inputs)

    def _pack(self, access: Access, pack: Pack) -> Access:
        if not pack.private:
            return super()._pack(access, pack)
        dtype, threads = self._packed_type(access, pack), threads_for(self.problem.work)
        copies = []
        for _ in range(threads):
            packed = self._temporary("packed", access, dtype)
            copies.append((self._places[packed.operand], self._storages[packed.operand].val))
        self._copies[packed.operand] = copies
        problem = Problem(Assignment(packed, access, dtype), self._storages)
        reason = f"each thread copies `{access.operand}` {pack.reason}"
        schedule = choose(problem, self.strategy.target).schedule
        self._add(problem, schedule, reason, [Task({}, {})] * threads, threads)
        return packed

    def _packed_type(self, access: Access, pack: Pack) -> DType:
        """Halves that are used many times become float32 once."""
        dtype = super()._packed_type(access, pack)
        reused = self.problem.driver and self.problem.reuse(access) >= _WORTH_WIDENING
        return FLOAT32 if is_half(dtype) and reused and not pack.optional else dtype

    def _dense(self, assignment: Assignment, reason: str) -> None:
        problem = Problem(assignment, self._storages)
        strategy = choose(problem, self.strategy.target)
        self._add(problem, strategy.schedule, reason, *splits.tasks(problem, strategy.split, False))

    def _contract(self, assignment: Assignment) -> None:
        problem, schedule = self._problem(assignment), self.strategy.schedule
        revisits = not writes_once(assignment, problem.types, schedule)
        tasks, threads = splits.tasks(problem, self.strategy.split, revisits)
        self._add(problem, schedule, self.strategy.reason, tasks, threads)
        if any(task.private for task in tasks):
            self._sum_privately(problem, tasks)

    def _add(
        self, problem: Problem, schedule: Schedule, reason: str, tasks: list[Task], threads: int
    ) -> None:
        stage = self._stage(problem, schedule, tasks)._replace(threads=threads)
        for name in self._copies.keys() & problem.types.keys():
            # A thread starts on its own part of the tasks, so those read the copy that it made.
            copies = self._copies[name]
            owners = (((task + 1) * len(copies) - 1) // len(tasks) for task in range(len(tasks)))
            stage = staging.redirected(stage, name, [copies[owner] for owner in owners])
        self.steps.append(Step(problem.assignment, schedule, reason, stage))

    def _sum_privately(self, problem: Problem, tasks: list[Task]) -> None:
        """Point the last step's private tasks at copies of their windows, then add those up."""
        name, last = problem.assignment.output.operand, len(self.steps) - 1
        destinations: list[tuple[Place, Array]] = []
        for n, task in enumerate(tasks):
            if not task.private:
                destinations.append((self._places[name], self._storages[name].val))
                if count := len(list(takewhile(lambda later: later.private, tasks[n + 1 :]))):
                    destinations += self._add_copies(problem, task, count)
        step = self.steps[last]
        self.steps[last] = step._replace(stage=staging.redirected(step.stage, name, destinations))

    def _add_copies(self, problem: Problem, owner: Task, count: int) -> list[tuple[Place, Array]]:
        """Copies of a task's window, each placed as if it were the output, and a step to add."""
        output, dtype = problem.assignment.output, problem.assignment.dtype
        array = self._storages[output.operand].val
        box = [owner.windows.get(index, problem.intervals[index]) for index in output.indices]
        corner = [low for low, _ in box]
        window = array[..., *(slice(low, high) for low, high in box)]  # type: ignore[arg-type]
        # The kernel counts on the output's unit strides, so the copies must have them too.
        unit = problem.types[output.operand].val.contiguous
        order = sorted(range(array.ndim), key=lambda d: (unit[d], array.shape[d] > 1))
        copies = self._reserve(
            "copies", (count, *window.shape), dtype, [0, *(d + 1 for d in order)]
        )
        self._storages["window"] = Storage.dense(window)
        self._places["window"] = _shifted(self._places[output.operand], array, corner)
        reducer = next(iter(problem.assignment.reductions)).reducer
        total = Access("window", output.indices)
        parts = Reduce(Access("copies", (_COPY, *output.indices)), (_COPY,), reducer)
        value = substitute(reducer.combine, {LEFT: total, RIGHT: parts})
        self._dense(Assignment(total, value, dtype), "private sums are added in order")
        back = [-low for low in corner]
        return [
            (_shifted(self._places["copies"], copies, [n, *back]), copies[n, ...])
            for n in range(count)
        ]


def _shifted(place: Place, array: Array, subscripts: Sequence[int]) -> Place:
    distance = sum(subscript * stride for subscript, stride in zip(subscripts, array.strides))
    return Place(place.memory, place.offset + distance // array.itemsize)


def _by_alignment(
    places: list[int], boundary: int, aligned: Callable[..., None], otherwise: Callable[..., None]
) -> Callable[..., None]:
    """One of two programs, by where some of the inputs start."""

    def run(*inputs: Any) -> None:
        for n in places:
            if memory.address(inputs[n]) % boundary:
                return otherwise(*inputs)
        return aligned(*inputs)

    return run
