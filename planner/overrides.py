"""The one place where decisions from outside replace the planner's own."""

from collections.abc import Mapping

from ust.formats.axes import Dimension

from .pipelines.fusion import Fusion
from .problem import Problem
from .strategy import Strategy


class Given(Strategy):
    """A strategy that was spelled out, which nothing replaces."""


class Adviser:
    """Sees every decision that is about to be bound. This one changes none."""

    def strategy(self, problem: Problem, planned: Strategy) -> Strategy:
        return planned

    def tiles(self, fusion: Fusion, extents: Mapping[Dimension, int]) -> dict[Dimension, int]:
        return dict(fusion.tiles)

    def mention(self, step: object) -> None:
        """Of a formula. Some steps have no schedule to replace."""


adviser = Adviser()
