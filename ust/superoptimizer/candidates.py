"""The search's plans at the real sizes: ranked, with their tiles bound, and checked."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ust.planner import memory
from ust.planner.threads import get_num_threads
from ust.superopt import search, verification
from ust.superopt.costs import Sizes
from ust.superopt.search import Progress, Settings
from ust.superopt.sgraph import SGraph
from ust.superopt.tiles import Tiling, tiling

from .checks import objection
from .execution import Executable
from .hard_inputs import HardInputs
from .problems import Problem

_CAPACITIES = 2**20, 2**18, 2**16  # bytes of workspace for a tile: the usual, and others to try


class Choice(NamedTuple):
    layout: int  # which of the problems
    plan: int  # in its frontier
    capacity: int


class Candidates:
    """For a problem, and for the same with its sparse operands in other layouts."""

    def __init__(self, problem: Problem, settings: Settings, progress: Progress) -> None:
        self.problem, self.settings = problem, settings
        self._problems = [problem, *problem.alternatives()]
        self.frontiers = [
            search.remembered(each.program, each.example, settings, progress)
            for each in self._problems
        ]
        self.too_large = 0
        self._verdicts: dict[SGraph, bool] = {}
        self._executables: dict[Choice, Executable] = {}
        self._hard: dict[int, HardInputs] = {}

    @property
    def verified(self) -> int:
        return sum(self._verdicts.values())

    def ranked(self) -> list[tuple[float, Choice]]:
        """With their estimated seconds."""
        ranked = []
        for layout, (problem, frontier) in enumerate(zip(self._problems, self.frontiers)):
            sizes, has_tiles = Sizes.of(*problem.example), problem.library.device is None
            for n, plan in enumerate(frontier.plans):
                if plan.memory(sizes, has_tiles) > memory.PHYSICAL / 4:
                    self.too_large += 1
                elif not (self.settings.native and plan.calls_library):
                    choice = Choice(layout, n, _CAPACITIES[0])
                    kernels = sum(each.nanoseconds for each in self._tilings(choice))
                    ranked.append((1e-9 * (kernels + problem.conversion_nanoseconds), choice))
        return sorted(ranked)

    def retiled(self, choice: Choice) -> Iterator[Choice]:
        """The same plan with other tiles."""
        seen = [self.executable(choice).tiles]
        for other in (choice._replace(capacity=each) for each in _CAPACITIES[1:]):
            if (tiles := self.executable(other).tiles) not in seen:
                seen.append(tiles)
                yield other

    def plan(self, choice: Choice) -> SGraph:
        return self.frontiers[choice.layout].plans[choice.plan]

    def executable(self, choice: Choice) -> Executable:
        if choice not in self._executables:
            problem, tiles = self._problems[choice.layout], [x.sides for x in self._tilings(choice)]
            self._executables[choice] = Executable(problem, self.plan(choice), tiles)
        return self._executables[choice]

    def agrees(self, choice: Choice) -> bool:
        """With the program, in finite fields."""
        program, plan = self._problems[choice.layout].program, self.plan(choice)
        if plan not in self._verdicts:
            self._verdicts[plan] = verification.agrees(program, plan, np.random.default_rng())
        return self._verdicts[plan]

    def is_proved(self, choice: Choice) -> bool:
        return verification.prove(self._problems[choice.layout].program, self.plan(choice))

    def objection(self, choice: Choice) -> str:
        """From the checks of compiled code, if they have one."""
        if choice.layout not in self._hard:
            self._hard[choice.layout] = HardInputs(self._problems[choice.layout])
        return objection(self.executable(choice), self._hard[choice.layout])

    def _tilings(self, choice: Choice) -> list[Tiling]:
        example, threads = self._problems[choice.layout].example, get_num_threads()
        return [tiling(x, example, threads, choice.capacity) for x in self.plan(choice).kernels]
