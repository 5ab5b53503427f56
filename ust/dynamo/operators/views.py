"""Operators that only rearrange."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...interop.torch_dense import as_numpy
from ..recorder import Recorder
from ..values import Value
from .rules import VIEWS, cast, rule


class Pieces(NamedTuple):
    """A concatenation, which is written wherever its result is wanted."""

    values: list[Value]
    axis: int


@rule("view.default _unsafe_view squeeze unsqueeze alias detach", VIEWS)
def _reshape(record: Recorder, like: Any, x: Value, *_: Any) -> Value:
    return x if x.shape == like.shape else record.reshaped(x, like.shape)


@rule("expand", VIEWS)
def _expand(record: Recorder, like: Any, x: Value, *_: Any, implicit: bool = False) -> Value:
    return x.expanded(like.shape)


@rule("permute", VIEWS)
def _permute(record: Recorder, like: Any, x: Value, order: Sequence[int]) -> Value:
    return x.grouped([x.axes[axis] for axis in order])


@rule("t transpose.int", VIEWS)
def transpose(record: Recorder, like: Any, x: Value, first: int = 0, second: int = -1) -> Value:
    if axes := list(x.axes):
        axes[first], axes[second] = axes[second], axes[first]
    return x.grouped(axes)


@rule("slice.Tensor", VIEWS)
def _slice(
    record: Recorder, like: Any, x: Value, axis: int = 0, start: Any = 0, _: Any = 0, step: int = 1
) -> Value:
    first = slice(start, None).indices(x.shape[axis])[0]
    return record.sliced(x, axis, first, like.shape[axis], step)


@rule("select.int", VIEWS)
def _select(record: Recorder, like: Any, x: Value, axis: int, index: int) -> Value:
    return record.reshaped(record.sliced(x, axis, index % x.shape[axis], 1), like.shape)


@rule("split.Tensor split_with_sizes", VIEWS)
def _split(record: Recorder, like: Any, x: Value, _: Any, axis: int = 0) -> list[Value]:
    counts, x = [each.shape[axis] for each in like], record.shared(x)
    return [record.sliced(x, axis, sum(counts[:n]), count) for n, count in enumerate(counts)]


@rule("getitem")
def _item(record: Recorder, like: Any, results: Sequence[Value | None], n: int) -> Value | None:
    return results[n]


@rule("cat")
def _cat(record: Recorder, like: Any, parts: Sequence[Value | None], axis: int = 0) -> Any:
    """An empty tensor comes as None."""
    values = [cast(each, as_numpy(like.dtype)) for each in parts if each]
    return Pieces(values, axis) if values[1:] else values[0]
