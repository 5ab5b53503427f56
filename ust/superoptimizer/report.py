"""What the superoptimizer was given, what it tried and what it chose."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from textwrap import indent

from ..timing import format_seconds

UNFUSED, PLANNED = "unfused", "the planner alone"


@dataclass
class Trial:
    name: str
    estimate: float | None = None  # seconds
    seconds: float | None = None
    note: str = ""  # why it was not timed, or not chosen


@dataclass(repr=False)
class Report:
    before: str
    after: str = PLANNED
    rewrites: list[str] = field(default_factory=list)
    cost: dict[str, str] = field(default_factory=dict)  # a polynomial for each part
    extents: dict[str, int] = field(default_factory=dict)
    generated: dict[str, int] = field(default_factory=dict)  # by kind of candidate
    pruned: dict[str, int] = field(default_factory=dict)  # by reason
    kept: int = 0  # sGraphs that the search ended with
    verified: int = 0  # of those, how many were tested in finite fields and passed
    proved: bool = False  # whether the winner's equivalence was proved as well as tested
    trials: list[Trial] = field(default_factory=list)
    chosen: int | None = None  # among the trials
    stopped: str = ""  # why the search ended
    search_seconds: float = 0.0
    tuning_seconds: float = 0.0
    searched_before: bool = False
    tuned_before: bool = False
    settled: bool = True  # false if a NaN in the operands kept some plans from being timed

    @property
    def is_fused(self) -> bool:
        """Whether the winner came of the search."""
        return self.after not in (UNFUSED, PLANNED)

    @property
    def timed(self) -> int:
        return sum(trial.seconds is not None for trial in self.trials)

    @property
    def speedup(self) -> float | None:
        """Over the function as it is written, if that was timed."""
        before = next((each.seconds for each in self.trials if each.name == UNFUSED), None)
        after = None if self.chosen is None else self.trials[self.chosen].seconds
        return before / after if before and after else None

    def with_names(self, names: Mapping[str, str]) -> "Report":
        """With the user's own names for the operands."""

        def named(text: str) -> str:
            return re.sub(
                r"(?<![A-Za-z0-9])([A-Z]\d*|c\d+)\b", lambda x: names.get(x[0], x[0]), text
            )

        cost = {part: named(polynomial) for part, polynomial in self.cost.items()}
        return replace(self, before=named(self.before), after=named(self.after), cost=cost)

    def __repr__(self) -> str:
        sections = {"Before": self.before, "After": self.after}
        if self.is_fused:
            sections["Rewrites"] = ", ".join(self.rewrites) or "none"
            sections[f"Cost, at {_listed(self.extents, '{0} = {1:,}')}"] = "\n".join(
                f"{part:10} {polynomial}" for part, polynomial in self.cost.items()
            )
            sections["Checks"] = (
                f"{'proved equal' if self.proved else 'not proved equal, only tested'}; agrees in "
                "finite fields; matches float64; as accurate as written on hard inputs"
            )
        if self.stopped:
            sections[f"Search, {_took(self.search_seconds, self.searched_before)}"] = (
                f"generated {_listed(self.generated, '{1:,} {0}')}\n"
                f"pruned {_listed(self.pruned, '{1:,} by {0}')}\n"
                f"kept {self.kept}, verified {self.verified}, timed {self.timed}\n"
                f"stopped since {self.stopped}"
            )
        if self.trials:
            gain = f", {self.speedup:.2f}x the unfused" if self.speedup else ""
            title = f"Tuning, {_took(self.tuning_seconds, self.tuned_before)}{gain}"
            sections[title] = "\n".join(["      time  estimate", *self._rows()])
        return "\n".join(f"{title}:\n{indent(text, '  ')}" for title, text in sections.items())

    def _rows(self) -> list[str]:
        rows = []
        for n, trial in sorted(enumerate(self.trials), key=lambda x: x[1].seconds or float("inf")):
            time, estimate = (
                format_seconds(x) if x else "-" for x in (trial.seconds, trial.estimate)
            )
            note = f"  [{trial.note}]" * bool(trial.note)
            rows.append(
                f"{'*' if n == self.chosen else ' '} {time:>8} {estimate:>9}  {trial.name}{note}"
            )
        return rows


def _listed(values: Mapping[str, int], form: str) -> str:
    return ", ".join(form.format(*each) for each in values.items())


def _took(seconds: float, remembered: bool) -> str:
    return f"{seconds:.2f} s" + " in an earlier run" * remembered
