"""What the superoptimizer was given, what it tried and what it chose."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from textwrap import indent

from ust.planner.formulas.formula import Formula

from ..timing import format_seconds
from ..trials import standings

UNFUSED, PLANNED = "unfused", "the planner alone"
# As a trace names operands and results, by themselves or after an underscore.
_NAME = re.compile(r"(?<![A-Za-z0-9])([A-Z]\d*|c\d+|out\d+)\b")


@dataclass(eq=False)
class Trial:
    name: str
    estimate: float | None = None  # seconds
    seconds: float | None = None
    note: str = ""  # why it was not timed, or not chosen

    def __str__(self) -> str:
        return f"{format_seconds(self.estimate) if self.estimate else '-':>9}  {self.name}"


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
    earlier: "list[Report]" = field(default_factory=list)  # of the other stages of a deep program

    @classmethod
    def of_planner(cls, formulas: Sequence[Formula]) -> "Report":
        """For formulas that were not searched."""
        return cls("\n".join(map(str, formulas)))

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
            return _NAME.sub(lambda found: names.get(found[0], found[0]), text)

        return replace(
            self,
            before=named(self.before),
            after=named(self.after),
            cost={part: named(polynomial) for part, polynomial in self.cost.items()},
            earlier=[each.with_names(names) for each in self.earlier],
        )

    def __repr__(self) -> str:
        if not self.earlier:
            return _joined(self._sections())
        stages = enumerate([*self.earlier, self], 1)
        return _joined({f"Stage {n}": _joined(each._sections()) for n, each in stages})

    def _sections(self) -> dict[str, str]:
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
            rows = [(each.seconds, str(each), each.note) for each in self.trials]
            sections[title] = "\n".join(standings(rows, self.chosen, f"{'estimate':>9}"))
        return sections


def _joined(sections: Mapping[str, str]) -> str:
    return "\n".join(f"{title}:\n{indent(text, '  ')}" for title, text in sections.items())


def _listed(values: Mapping[str, int], form: str) -> str:
    return ", ".join(form.format(*each) for each in values.items())


def _took(seconds: float, remembered: bool) -> str:
    return f"{seconds:.2f} s" + " in an earlier run" * remembered
