"""Timing the best candidates against each other, the planner and the function as it is written."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias, TypedDict

import numpy as np

from ust.codegen.schedule import ScheduleError
from ust.planner import memory
from ust.superopt.search import Progress

from .. import tracing, trials
from .candidates import Candidates, Choice
from .execution import results_of
from .report import PLANNED, UNFUSED, Trial

Results: TypeAlias = Callable[[], Sequence[Any]]

_MOST_TIMED, _FEWEST_TIMED, _RETILED = 14, 2, 2
_WORTH_A_TRIAL = 20e-6  # seconds of a call, for each plan that is timed
_HOPELESS = 0.1  # seconds of a call, beyond which a far slower contender is left out
_TURN = {"warm_up": 0.003, "timed": 0.004}
_NO_ROOM = "would not fit in memory"
_log = logging.getLogger("ust")


class Outcome(TypedDict):
    """What is kept on disk."""

    trials: list[dict[str, Any]]
    chosen: int | None  # among the trials
    choice: Sequence[int] | None  # if that is a candidate
    unfused: str | None  # the kinds of its results, if that is the function as it is written
    proved: bool
    verified: int
    too_large: int
    seconds: float
    settled: bool  # false if a NaN in the operands has kept plans out of the race


@dataclass(eq=False)
class _Entrant:
    trial: Trial
    call: Results
    choice: Choice | None = None

    @property
    def seconds(self) -> float:
        return (self.trial.seconds or math.inf) * (trials.MARGIN if self.choice else 1)


class Race:
    def __init__(self, candidates: Candidates, unfused: Results | None, progress: Progress) -> None:
        self.candidates, self.unfused, self.progress = candidates, unfused, progress
        self.problem, self.settings = candidates.problem, candidates.settings
        self.trials: list[Trial] = []
        self._alarming: set[frozenset[str]] = set()  # the rewrites of plans that raised one
        self._started = perf_counter()

    def run(self) -> Outcome:
        entrants = self._plans()
        entrants += self._baselines(entrants)
        self.progress("checking", 0.9)
        self._time_finalists(entrants)
        winner = next(filter(self._passes, _fastest(entrants)), None)
        choice = winner.choice if winner else None
        return Outcome(
            trials=list(map(asdict, self.trials)),
            chosen=self.trials.index(winner.trial) if winner else None,
            choice=choice,
            unfused=kinds_of(winner.call) if winner and winner.call is self.unfused else None,
            proved=choice is not None and self.candidates.is_proved(choice),
            verified=self.candidates.verified,
            too_large=self.candidates.too_large,
            seconds=perf_counter() - self._started,
            settled=not (self._alarming and self.problem.has_nan()),
        )

    def _spent(self) -> float:
        """The share of the budget, which is twice the search's."""
        return (perf_counter() - self._started) / (2 * self.settings.seconds)

    def _plans(self) -> list[_Entrant]:
        """The longer a call takes, the more plans are worth a trial."""
        ranked, entrants = self.candidates.ranked(), list[_Entrant]()
        least, limit = ranked[0][0] if ranked else 0, math.inf
        most = min(max(int(least / _WORTH_A_TRIAL), _FEWEST_TIMED), _MOST_TIMED)
        for estimate, choice in ranked:
            if self.candidates.plan(choice).rewrites in self._alarming:
                continue
            is_late = self.trials and self._spent() > (0.5 if entrants else 0.8)
            if is_late or len(entrants) >= most or estimate > limit:
                break
            self.progress("timing", len(entrants) / (most + 4))
            if entrant := self._entered(choice, estimate):
                entrants.append(entrant)
                limit = min(limit, trials.PLAUSIBLE * estimate)
        if most > _FEWEST_TIMED:
            for entrant in _fastest(entrants)[:_RETILED]:
                entrants += self._retiled(entrant)
        return entrants

    def _entered(self, choice: Choice, estimate: float | None) -> _Entrant | None:
        """A plan with its first time, unless something is wrong with it."""
        executable, given = self.candidates.executable(choice), self.problem.given
        self.trials.append(trial := Trial(executable.summary, estimate))
        try:
            if not self.candidates.agrees(choice):
                trial.note = "differs in finite fields"
            elif executable(given) is None:
                trial.note = "raised an alarm"
                self._alarming.add(executable.plan.rewrites)
        except (ScheduleError, MemoryError) as error:
            trial.note = f"cannot be scheduled: {error}"
        call = partial(results_of, self.problem.formulas, executable, given)
        return None if trial.note else self._timed(_Entrant(trial, call, choice))

    def _retiled(self, entrant: _Entrant) -> Iterator[_Entrant]:
        assert entrant.choice
        for choice in self.candidates.retiled(entrant.choice):
            if self._spent() < 0.7 and (other := self._entered(choice, entrant.trial.estimate)):
                yield other

    def _baselines(self, plans: list[_Entrant]) -> list[_Entrant]:
        problem, best = self.problem, min((each.seconds for each in plans), default=math.inf)
        nbytes, seconds = problem.as_written()
        too_slow = "estimated too slow" if seconds > max(_HOPELESS, 20 * best) else ""
        found = []
        if not self.settings.native:
            note = too_slow or ("out of time" if plans and self._spent() > 1 else "")
            planned = partial(results_of, problem.formulas, None, problem.given)
            found += self._baseline(Trial(PLANNED, note=note), planned, MemoryError)
        if self.unfused:
            note, others = _NO_ROOM if nbytes > memory.PHYSICAL / 8 else too_slow, plans + found
            # The operands' own libraries may not mix as they do in a trace.
            for entrant in self._baseline(Trial(UNFUSED, note=note), self.unfused, Exception):
                if others and kinds_of(entrant.call) == kinds_of(others[0].call):
                    found.append(entrant)
                else:
                    entrant.trial.note = "gives results of other types"
        return found

    def _baseline(self, trial: Trial, call: Results, excused: type[Exception]) -> list[_Entrant]:
        """With its first time, unless its trial has a note or gets one."""
        self.trials.append(trial)
        if trial.note:
            return []
        try:
            with np.errstate(all="ignore"):
                call()
        except excused as error:
            is_memory = isinstance(error, MemoryError)
            trial.note = _NO_ROOM if is_memory else f"raised {type(error).__name__}"
            return []
        return [self._timed(_Entrant(trial, call))]

    def _timed(self, entrant: _Entrant) -> _Entrant:
        """Other work on the machine only ever adds time, so each keeps its least."""
        with np.errstate(all="ignore"):
            seconds = trials.turn(entrant.call, self.problem.library, **_TURN)
        entrant.trial.seconds = min(seconds, entrant.trial.seconds or math.inf)
        return entrant

    def _time_finalists(self, entrants: list[_Entrant]) -> None:
        """By successive halving."""
        field = _fastest(entrants)
        while self._spent() < 1:
            field = [each for each in field if each.seconds < 3 * field[0].seconds]
            if len(field) < 2:
                return
            for entrant in field * (1 if len(field) > 4 else 3):
                self._timed(entrant)
            field = _fastest(field)[: len(field) // 2]

    def _passes(self, entrant: _Entrant) -> bool:
        if entrant.choice and (note := self.candidates.objection(entrant.choice)):
            entrant.trial.note = note
            _log.debug("rejected a plan (%s):\n%s", note, self.candidates.plan(entrant.choice))
        return not entrant.trial.note


def kinds_of(call: Results) -> str:
    """All but the values of its results."""
    with np.errstate(all="ignore"):
        return repr([(type(x), tracing.describe(x), getattr(x, "format", None)) for x in call()])


def _fastest(entrants: list[_Entrant]) -> list[_Entrant]:
    return sorted(entrants, key=lambda each: each.seconds)
