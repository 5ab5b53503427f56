"""Choosing a picture, and finding it a figure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from ..creation import asarray
from ..extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw(
    tensor: Any, kind: Literal["pattern", "storage"] = "pattern", ax: Axes | None = None
) -> Figure:
    """Draw where a tensor's entries lie, or how a small one is stored, level by level.

    The picture goes into `ax`, or else into a new pyplot figure. The figure is returned.
    """
    require("matplotlib")
    from .pattern import PatternPicture
    from .storage import StoragePicture

    kinds: dict[str, type[PatternPicture | StoragePicture]] = {
        "pattern": PatternPicture,
        "storage": StoragePicture,
    }
    if kind not in kinds:
        raise ValueError(f"kind must be {' or '.join(map(repr, kinds))}, not {kind!r}")
    # Before any figure is made, so that a refusal leaves no empty window behind.
    picture = kinds[kind](asarray(tensor))
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=picture.inches, layout="constrained")
    picture.paint(ax)
    return ax.figure.figure  # past a subfigure, if there is one
