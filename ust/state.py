"""A tensor as plain data and back: what a pickle and a saved file hold.

Whatever a release has written here, every later one must read.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ust.formats.dtypes import Array
from ust.formats.format import MAX_PARTS
from ust.planner.problem import Hints

from .creation import from_levels
from .sums import Sum
from .tensor import Tensor
from .tuning import Report, Tuned

State: TypeAlias = tuple[dict[str, Any], dict[str, Array]]


def flatten(tensor: Tensor) -> State:
    """A header that JSON can hold, and named arrays on the host."""
    tensor = tensor.to("cpu")
    if isinstance(tensor, Tuned):
        header, arrays = _nested(
            parts=tensor.parts,
            selections=tensor._selections,
            mirrors=tensor._mirrors,
        )
        return header | {"hints": tensor.hints._asdict(), "report": tensor.report.to_json()}, arrays
    if isinstance(tensor, Sum):
        return _nested(parts=tensor.parts)
    storage = tensor._current().storage
    arrays = {
        f"{name}.{k}": each
        for k, level in enumerate(storage.indices)
        for name, each in level.items()
    }
    return {"format": str(storage.format), "shape": list(storage.shape)}, arrays | {
        "val": storage.val
    }


def unflatten(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Tensor:
    try:
        return _unflatten(header, arrays)
    except (KeyError, IndexError, AttributeError, TypeError) as error:
        raise ValueError(f"the description of the tensor is incomplete: {error!r}") from None


def _unflatten(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Tensor:
    if "parts" not in header:
        levels: dict[str, dict[int, Array]] = {}
        for key in arrays.keys() - {"val"}:
            name, _, k = key.partition(".")
            levels.setdefault(name, {})[int(k)] = arrays[key]
        return from_levels(header["format"], header["shape"], val=arrays["val"], **levels)
    parts = _members("parts", header, arrays)
    if "report" not in header:
        return Sum(parts)
    mirrors = [each for each in _members("mirrors", header, arrays) if isinstance(each, Tuned)]
    selections, report = _members("selections", header, arrays), Report.from_json(header["report"])
    hints = Hints(**header["hints"])
    if not isinstance(hints.masked_tail, bool | None) or not (
        hints.tile is None or (type(hints.tile) is int and hints.tile > 0)
    ):
        raise ValueError(f"the hints {header['hints']} describe no schedule")
    if len(mirrors) != len(header["mirrors"]) or len(mirrors) > 1:
        raise ValueError("a tuned tensor has at most one transposed copy, which is tuned too")
    repr(report)  # so that a damaged one fails here, and not when it is shown
    return Tuned(parts, selections, hints, report, *mirrors)


def _nested(**groups: Sequence[Tensor]) -> State:
    header: dict[str, Any] = {group: [] for group in groups}
    arrays: dict[str, Array] = {}
    for group, tensors in groups.items():
        for n, (inner, own) in enumerate(map(flatten, tensors)):
            header[group].append(inner)
            arrays |= {f"{group}.{n}.{name}": array for name, array in own.items()}
    return header, arrays


def _members(group: str, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> list[Tensor]:
    if len(header[group]) > MAX_PARTS:
        raise ValueError(f"a tensor has at most {MAX_PARTS} {group}, not {len(header[group]):,}")
    members = []
    for n, inner in enumerate(header[group]):
        prefix = f"{group}.{n}."
        own = {
            name.removeprefix(prefix): each
            for name, each in arrays.items()
            if name.startswith(prefix)
        }
        members.append(_unflatten(inner, own))
    return members
