"""The stages of a deep program, each with a plan of its own, as one callable."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from ust.superopt.search import Settings

from .. import gradients
from .optimized import Optimized, optimize
from .problems import kind_of
from .report import Report
from .stages import Stage, result_name


class Chain:
    """Called as an `Optimized` is. Stages that the budget does not reach are the planner's."""

    runs_unfused = False

    def __init__(
        self, stages: Sequence[Stage], examples: Mapping[str, Any], settings: Settings
    ) -> None:
        self._stages, self._plans = stages, list[Optimized]()
        last = {name: stage for stage in stages for _, name in stage.reads}
        self._spent = [[name for name in last if last[name] is stage] for stage in stages]
        self._count = sum(name not in last for stage in stages for name in stage.makes)

        deadline = perf_counter() + 3 * settings.seconds
        share = settings._replace(seconds=settings.seconds / len({x.formulas for x in stages}))
        known, plans = dict(examples), dict[Hashable, Optimized]()
        for n, stage in enumerate(stages):
            operands = stage.operands(known)
            key = stage.formulas, *map(kind_of, operands.values())
            if key not in plans and perf_counter() < deadline:
                plans[key] = optimize(stage.formulas, operands, share)
            self._plans.append(plans.get(key) or _planned(stage))
            with gradients.paused():
                self._advance(n, known)

    def __call__(self, operands: Mapping[str, Any]) -> list[Any]:
        known = dict(operands)
        for n in range(len(self._stages)):
            self._advance(n, known)
        return [known[result_name(n)] for n in range(self._count)]

    @property
    def is_settled(self) -> bool:
        return all(plan.is_settled for plan in self._plans)

    @property
    def report(self) -> Report:
        *earlier, last = map(_report, self._stages, self._plans)
        return replace(last, earlier=earlier)

    def _advance(self, n: int, known: dict[str, Any]) -> None:
        stage = self._stages[n]
        known.update(zip(stage.makes, self._plans[n](stage.operands(known))))
        for name in self._spent[n]:
            del known[name]


def _planned(stage: Stage) -> Optimized:
    return Optimized(stage.formulas, None, Report.of_planner(stage.formulas))


def _report(stage: Stage, plan: Optimized) -> Report:
    """With the trace's names."""
    results = {result_name(n): name for n, name in enumerate(stage.makes)}
    return plan.report.with_names(dict(stage.reads) | results)
