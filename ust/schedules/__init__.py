"""Schedules as text: export one, edit it, check it, measure it, and put it to use."""

from .checking import check
from .measuring import Candidate, Measurement, measure, rank
from .refusals import Refusal, Refused, Verdict
from .registry import export, reset, use, using
from .rooflines import Roofline, roofline
from .strictness import strict

__all__ = [
    "Candidate",
    "Measurement",
    "Refusal",
    "Refused",
    "Roofline",
    "Verdict",
    "check",
    "export",
    "measure",
    "rank",
    "reset",
    "roofline",
    "strict",
    "use",
    "using",
]
