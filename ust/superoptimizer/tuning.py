"""Choosing among the search's plans: rank them at the real sizes, check them, and time the best."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ust.codegen import cache
from ust.codegen.cuda.launch import gpu
from ust.codegen.schedule import ScheduleError
from ust.codegen.target import host
from ust.planner import memory
from ust.planner.threads import get_num_threads
from ust.superopt import search, verification
from ust.superopt.costs import Sizes
from ust.superopt.pruning import LIMITS
from ust.superopt.search import Frontier, Progress, Settings
from ust.superopt.symbols import Symbols
from ust.superopt.tiles import Tiling, tiling

from .. import tracing
from ..interop.threads import follow_torch
from ..timing import take_turn
from .checks import HardInputs, objection
from .execution import Executable, results_of
from .problems import Problem
from .progress import progress_bar
from .report import PLANNED, UNFUSED, Report, Trial

_CAPACITIES = 2**20, 2**18, 2**16  # bytes of workspace for a tile: the usual, and others to try
_MOST_TIMED, _FEWEST_TIMED = 14, 2
_WORTH_A_TRIAL = 20e-6  # seconds of a call, for each plan that is timed
_PLAUSIBLE = 4.0  # times the best estimate, within which a plan is timed
_HOPELESS = 0.1  # seconds of a call, beyond which a far slower contender is left out
_TURN = {"warm_up": 0.003, "timed": 0.004}
_MARGIN = 1.02  # by which a plan must beat the unfused function
_log = logging.getLogger("ust")


class _Choice(NamedTuple):
    layout: int  # which of the problems
    plan: int  # in its frontier
    capacity: int


@dataclass(eq=False)
class _Entrant:
    trial: Trial
    call: Callable[[], Any]
    choice: _Choice | None = None
    executable: Executable | None = None

    @property
    def estimate(self) -> float:
        return self.trial.estimate or math.inf

    @property
    def seconds(self) -> float:
        return (self.trial.seconds or math.inf) * (_MARGIN if self.choice else 1)


class _UnsettledError(Exception):
    """A NaN in the operands has kept plans out of the race, so its outcome is not to be kept."""


class Tuner:
    def __init__(
        self, problem: Problem, settings: Settings, unfused: Callable[[], Sequence[Any]] | None
    ) -> None:
        self.problem, self.settings, self.unfused = problem, settings, unfused
        self.problems = [problem, *problem.alternatives()]
        self.frontiers: list[Frontier] = []
        self.trials: list[Trial] = []
        self.is_settled = True
        self._verdicts: dict[tuple[int, int], bool] = {}
        self._executables: dict[_Choice, Executable] = {}
        self._alarming: set[frozenset[str]] = set()  # the rewrites of plans that raised one
        self._too_large = 0

    def run(self) -> tuple[Executable | None, Report]:
        if not self.problem.searched:
            return None, Report("\n".join(map(str, self.problem.formulas)))
        follow_torch()
        fresh: list[dict[str, Any]] = []

        def tune() -> bytes:
            fresh.append(self._tune(progress))
            if not self.is_settled:
                raise _UnsettledError
            return json.dumps(fresh[0]).encode()

        with progress_bar() as progress:
            try:
                self.frontiers = [
                    search.remembered(each.program, each.example, self.settings, progress)
                    for each in self.problems
                ]
            except NotImplementedError as error:
                return None, Report(str(self.problem.program), stopped=str(error))
            try:
                outcome = json.loads(cache.fetch("a plan", self._key(), tune, compiles=False))
            except _UnsettledError:
                outcome = fresh[0]
            # Another function with the same formulas may have won, where this one cannot run.
            if not fresh and (kinds := outcome.get("unfused")) and kinds != self._unfused_kinds():
                fresh.append(outcome := self._tune(progress))
        choice = outcome["choice"] and _Choice(*outcome["choice"])
        executable = self._executable(choice) if choice else None
        report = self._report(outcome, executable)
        report.tuned_before, report.settled = not fresh, self.is_settled
        return executable, report

    def _key(self) -> str:
        """Sizes count in classes, so that shapes of about one size share a choice."""
        problem, device = self.problem, self.problem.library.device
        machine = (host(), get_num_threads()) if device is None else gpu(device)
        extents = {domain: (extent - 1).bit_length() for domain, extent in problem.extents.items()}
        sparse = {
            k: (str(v.format), v.nse.bit_length(), k in problem.formats)
            for k, v in problem.tensors.items()
        }
        dense = {k: (v.dtype, problem.layout(k)) for k, v in problem.described.items()}
        # A search that was made anew may list other plans under the same numbers.
        searches = [
            search.key(problem.program, self.settings),
            *(x.seconds for x in self.frontiers),
        ]
        library, rivals = type(problem.library).__name__, (self.settings.native, bool(self.unfused))
        return repr((searches, machine, library, extents, sparse, dense, rivals))

    def _tune(self, progress: Progress) -> dict[str, Any]:
        self._started = perf_counter()
        ranked, entrants = self._ranked(), list[_Entrant]()
        least = ranked[0][0] if ranked else 0
        most = min(max(int(least / _WORTH_A_TRIAL), _FEWEST_TIMED), _MOST_TIMED)
        for estimate, choice in ranked:
            if self._executable(choice).plan.rewrites in self._alarming:
                continue
            if entrants and (len(entrants) >= most or estimate > _PLAUSIBLE * entrants[0].estimate):
                break
            if self._spent() > (0.5 if entrants else 0.8) and self.trials:
                break
            progress("timing", len(entrants) / (most + 4))
            entrants += self._entered(choice, estimate)
        self.is_settled = not (self._alarming and self.problem.has_nan())
        for entrant in _fastest(entrants)[: 2 * (most > _FEWEST_TIMED)]:
            entrants += self._retiled(entrant)
        entrants += list(self._baselines(entrants))
        progress("checking", 0.9)
        winner = self._winner(entrants)
        return {
            "choice": winner and winner.choice,
            "chosen": winner and next(n for n, x in enumerate(self.trials) if x is winner.trial),
            "unfused": winner and winner.trial.name == UNFUSED and self._unfused_kinds(),
            "trials": list(map(asdict, self.trials)),
            "proved": bool(winner and winner.executable and _is_proved(winner.executable)),
            "verified": sum(self._verdicts.values()),
            "too_large": self._too_large,
            "seconds": perf_counter() - self._started,
        }

    def _unfused_kinds(self) -> str | None:
        with suppress(Exception), np.errstate(all="ignore"):
            return self.unfused and repr(_kinds(self.unfused()))
        return None

    def _spent(self) -> float:
        return (perf_counter() - self._started) / (2 * self.settings.seconds)

    def _ranked(self) -> list[tuple[float, _Choice]]:
        ranked = []
        for layout, (problem, frontier) in enumerate(zip(self.problems, self.frontiers)):
            sizes = Sizes.of(*problem.example)
            for n, plan in enumerate(frontier.plans):
                # On a GPU, every step is stored.
                if plan.memory(sizes, tiled=problem.library.device is None) > memory.PHYSICAL / 4:
                    self._too_large += 1
                    continue
                if self.settings.native and plan.calls_library:
                    continue
                choice = _Choice(layout, n, _CAPACITIES[0])
                kernels = sum(each.nanoseconds for each in self._tilings(choice))
                ranked.append((1e-9 * (kernels + problem.conversion_nanoseconds), choice))
        return sorted(ranked)

    def _tilings(self, choice: _Choice) -> list[Tiling]:
        example, threads = self.problems[choice.layout].example, get_num_threads()
        kernels = self.frontiers[choice.layout].plans[choice.plan].kernels
        return [tiling(kernel, example, threads, choice.capacity) for kernel in kernels]

    def _executable(self, choice: _Choice) -> Executable:
        if choice not in self._executables:
            plan = self.frontiers[choice.layout].plans[choice.plan]
            tiles = [each.sides for each in self._tilings(choice)]
            self._executables[choice] = Executable(self.problems[choice.layout], plan, tiles)
        return self._executables[choice]

    def _entered(self, choice: _Choice, estimate: float | None) -> Iterator[_Entrant]:
        """A plan with its first time, unless something is wrong with it."""
        problem, executable = self.problems[choice.layout], self._executable(choice)
        self.trials.append(trial := Trial(executable.summary, estimate))
        if choice[:2] not in self._verdicts:
            random = np.random.default_rng()
            self._verdicts[choice[:2]] = verification.agrees(
                problem.program, executable.plan, random
            )
        if not self._verdicts[choice[:2]]:
            trial.note = "differs in finite fields"
            return
        try:
            if executable(problem.given) is None:
                trial.note = "raised an alarm"
                self._alarming.add(executable.plan.rewrites)
                return
        except (ScheduleError, MemoryError) as error:
            trial.note = f"cannot be scheduled: {error}"
            return
        call = partial(results_of, problem.formulas, executable, problem.given)
        yield self._timed(_Entrant(trial, call, choice, executable))

    def _retiled(self, entrant: _Entrant) -> Iterator[_Entrant]:
        assert entrant.choice and entrant.executable
        tried = [entrant.executable.tiles]
        for choice in (entrant.choice._replace(capacity=each) for each in _CAPACITIES[1:]):
            if (tiles := self._executable(choice).tiles) not in tried and self._spent() < 0.7:
                tried.append(tiles)
                yield from self._entered(choice, entrant.trial.estimate)

    def _baselines(self, entrants: list[_Entrant]) -> Iterator[_Entrant]:
        problem, best = self.problem, min((each.seconds for each in entrants), default=math.inf)
        planned = partial(results_of, problem.formulas, None, problem.given)
        nbytes, seconds = problem.as_written()
        kinds = _kinds(entrants[0].call()) if entrants else None
        for name, call in ((PLANNED, planned), (UNFUSED, self.unfused)):
            if call is None or (name == PLANNED and self.settings.native):
                continue
            self.trials.append(trial := Trial(name))
            if name == UNFUSED and nbytes > memory.PHYSICAL / 8:
                trial.note = "would not fit in memory"
            elif seconds > max(_HOPELESS, 20 * best) or (
                name == PLANNED and best < math.inf and self._spent() > 1
            ):
                trial.note = "estimated too slow"
            else:
                try:
                    with np.errstate(all="ignore"):
                        found = _kinds(call())
                except MemoryError:
                    trial.note = "would not fit in memory"
                    continue
                except Exception as error:
                    if name == PLANNED:
                        raise
                    # The operands' own libraries may not mix as they do in a trace.
                    trial.note = f"raised {type(error).__name__}"
                    continue
                entrant = self._timed(_Entrant(trial, call))
                if found == (kinds := kinds or (found if name == PLANNED else None)):
                    yield entrant
                else:
                    trial.note = "gives results of other types"

    def _timed(self, entrant: _Entrant) -> _Entrant:
        """Other work on the machine only ever adds time, so each keeps its least."""
        library = self.problem.library

        def waited() -> None:
            entrant.call()
            library.stream().synchronize()

        with np.errstate(all="ignore"):
            seconds = take_turn(entrant.call if library.device is None else waited, **_TURN)
        entrant.trial.seconds = min(seconds, entrant.trial.seconds or math.inf)
        return entrant

    def _winner(self, entrants: list[_Entrant]) -> _Entrant | None:
        """By successive halving. The fastest that passes the checks of compiled code wins."""
        field = _fastest(entrants)
        while len(field) > 1 and self._spent() < 1:
            field = [each for each in field if each.seconds < 3 * field[0].seconds]
            for entrant in field * (1 if len(field) > 4 else 3 if len(field) > 1 else 0):
                self._timed(entrant)
            field = _fastest(field)[: len(field) // 2]
        hard = [HardInputs(each) for each in self.problems]
        for entrant in _fastest(entrants):
            if entrant.choice is None or entrant.executable is None:
                return entrant
            entrant.trial.note = objection(entrant.executable, hard[entrant.choice.layout])
            if not entrant.trial.note:
                return entrant
            _log.debug("rejected a plan (%s):\n%s", entrant.trial.note, entrant.executable.plan)
        return None

    def _report(self, outcome: dict[str, Any], executable: Executable | None) -> Report:
        frontier, trials = self.frontiers[0], [Trial(**each) for each in outcome["trials"]]
        report = Report(
            str(self.problem.program),
            PLANNED if outcome["chosen"] is None else trials[outcome["chosen"]].name,
            extents=self.problem.extents,
            generated=dict(frontier.generated),
            pruned={**frontier.pruned, LIMITS: frontier.pruned[LIMITS] + outcome["too_large"]},
            kept=sum(len(each.plans) for each in self.frontiers),
            verified=outcome["verified"],
            proved=outcome["proved"],
            trials=trials,
            chosen=outcome["chosen"],
            stopped=frontier.stopped,
            search_seconds=sum(each.seconds for each in self.frontiers),
            tuning_seconds=outcome["seconds"],
            searched_before=all(each.remembered for each in self.frontiers),
        )
        if executable is not None:
            problem, plan = executable.problem, executable.plan
            report.after, report.rewrites = str(executable), sorted(plan.rewrites)
            symbols = Symbols(problem.program)
            report.cost = {k: str(v) for k, v in symbols.readable(plan.cost(symbols.sizes)).items()}
        return report


def _fastest(entrants: list[_Entrant]) -> list[_Entrant]:
    return sorted(entrants, key=lambda each: each.seconds)


def _kinds(results: Sequence[Any]) -> list[Any]:
    return [(type(x), tracing.describe(x), getattr(x, "format", None)) for x in results]


def _is_proved(executable: Executable) -> bool:
    return verification.prove(executable.problem.program, executable.plan)
