"""From formulas and example operands to a callable."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ust.planner.formulas.formula import Formula
from ust.superopt.search import Settings

from .. import gradients
from .execution import Executable, results_of
from .problems import Problem
from .race import Results
from .report import UNFUSED, Report
from .tuning import tune


class Optimized:
    """Takes operands of the examples' shapes, types and formats, and gives a result a formula."""

    def __init__(
        self, formulas: Sequence[Formula], executable: Executable | None, report: Report
    ) -> None:
        self.formulas, self.executable, self.report = formulas, executable, report
        # Whether the caller's own `unfused` won, and should be called instead.
        self.runs_unfused = report.after == UNFUSED
        self.is_settled = report.settled

    def __call__(self, operands: Mapping[str, Any]) -> list[Any]:
        if not gradients.wanted(*operands.values()):
            return self._results(operands)
        with gradients.paused():
            results = self._results(operands)
        return [
            gradients.evaluate(formula, operands, partial(results.__getitem__, n))
            for n, formula in enumerate(self.formulas)
        ]

    def _results(self, operands: Mapping[str, Any]) -> list[Any]:
        return results_of(self.formulas, self.executable, operands)


def optimize(
    formulas: Sequence[Formula],
    operands: Mapping[str, Any],
    settings: Settings = Settings(),  # noqa: B008 (it is immutable)
    unfused: Results | None = None,
) -> Optimized:
    """The fastest way that is found to evaluate the formulas, which share their operands' names.

    `unfused` gives the results for these operands one operation at a time, and joins the race.
    """
    with gradients.paused():
        executable, report = tune(Problem(formulas, operands), settings, unfused)
    if executable is not None:
        executable.problem.release()
    return Optimized(formulas, executable, report)
