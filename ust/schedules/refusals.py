"""Why a schedule is not accepted."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from ust.codegen.schedule import ScheduleError

Kind: TypeAlias = Literal[
    "syntax", "limit", "legality", "arithmetic", "bounds", "race", "barrier", "equivalence"
]


@dataclass(frozen=True)
class Refusal:
    line: int  # from 1
    kind: Kind
    reason: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.kind}: {self.reason}"


@dataclass(frozen=True)
class Verdict:
    """True if the schedule is accepted."""

    refusals: tuple[Refusal, ...] = ()

    def __bool__(self) -> bool:
        return not self.refusals

    def __str__(self) -> str:
        return "\n".join(map(str, self.refusals)) or "accepted"

    def to_json(self) -> str:
        return json.dumps({"accepted": bool(self), "refusals": list(map(asdict, self.refusals))})


class Refused(ScheduleError):
    """From a call that needs an accepted schedule."""

    def __init__(self, *refusals: Refusal) -> None:
        super().__init__(*refusals)
        self.verdict = Verdict(refusals)

    def __str__(self) -> str:
        return str(self.verdict)


class Fault(Exception):
    """A refusal before its line is known. `about` is a loop's depth, or a line's first word."""

    def __init__(self, kind: Kind, reason: str, about: int | str = "nest") -> None:
        super().__init__(reason)
        self.kind, self.reason, self.about = kind, reason, about
