"""What the tuner saw, tried and chose."""

from dataclasses import asdict, dataclass
from typing import Any

from ..trials import standings


@dataclass
class Trial:
    format: str
    hints: str
    estimate: float | None = None  # of the time, as a multiple of the input's
    nbytes: int | None = None
    seconds: float | None = None
    note: str = ""  # why it was not timed

    def __str__(self) -> str:
        estimate = "-" if self.estimate is None else f"{self.estimate:.2f}"
        nbytes = "-" if self.nbytes is None else f"{self.nbytes:,}"
        return f"{estimate:>9} {nbytes:>12}  {self.format}{self.hints}"


@dataclass(repr=False)
class Report:
    pattern: str
    trials: list[Trial]  # the input's own format comes first
    chosen: int
    seconds: float  # that tuning took, compiles apart
    remembered: bool = False
    transposed: "Report | None" = None

    @property
    def speedup(self) -> float:
        """Over the input as it was."""
        before, after = self.trials[0].seconds, self.trials[self.chosen].seconds
        return before / after if before and after else 1.0

    def __repr__(self) -> str:
        origin = f"tuned in {self.seconds:.2f} s"
        if self.remembered:
            origin = "remembered from an earlier run"
        rows = [
            (trial.seconds, str(trial), trial.note if n else "the input")
            for n, trial in enumerate(self.trials)
        ]
        lines = [self.pattern, f"{self.speedup:.2f}x the input; {origin}"]
        lines += standings(rows, self.chosen, f"{'estimate':>9} {'bytes':>12}")
        if self.transposed is not None:
            lines += ["", f"Transposed: {self.transposed!r}"]
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Report":
        trials, mirror = [Trial(**trial) for trial in fields["trials"]], fields.get("transposed")
        nested: dict[str, Any] = {"trials": trials, "transposed": mirror and cls.from_json(mirror)}
        return cls(**fields | nested)
