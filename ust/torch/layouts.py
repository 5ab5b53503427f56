"""Where a weight's entries lie. Its values are one flat torch tensor, which lives elsewhere."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from ust.formats.dtypes import Array, DType, narrowest_index_type
from ust.formats.format import TensorFormat
from ust.formats.storage import Storage
from ust.planner import kept, memory
from ust.planner.candidates import Candidate
from ust.planner.pipelines.layers import OverTokens
from ust.planner.pipelines.regularity import by_length
from ust.planner.problem import NO_HINTS, Hints

from .. import state
from ..creation import asarray
from ..sums import Sum
from ..tensor import Tensor
from .repetition import Repeat, never

_living: WeakValueDictionary[int, Layout] = WeakValueDictionary()
_keys = itertools.count()


class Layout:
    """The slots of a weight, seen as a matrix with a row for each output. It never changes.

    That matrix is the weight with its trailing axes merged, or its transpose if `flipped`. Where a
    format has slots that hold no entry, `real` marks the others.
    """

    def __init__(
        self,
        slots: Tensor,
        shape: tuple[int, ...],
        flipped: bool,
        hints: Hints,
        real: torch.Tensor | None,
    ) -> None:
        self.slots = slots.with_values(_nothing(slots.nse))
        self.shape, self.flipped, self.hints, self.real = shape, flipped, hints, real
        self.rows, self.columns, self.count = *slots.shape, slots.nse
        self.entry_count = self.count if real is None else int(real.sum())
        self.key = next(_keys)  # what stands for it in a graph
        self.programs: dict[Hashable, Any] = {}  # by the shapes and types of a call
        self.planned: dict[Hashable, OverTokens] = {}  # by its types
        self.repeat: Repeat = never
        self._copies: dict[torch.device, Tensor] = {}
        self._last: tuple[Hashable, Tensor] | None = None
        _living[self.key] = self

    @classmethod
    def of(cls, kept: torch.Tensor, candidate: Candidate, flipped: bool = False) -> Layout:
        """With an entry wherever `kept` is true. Raises ValueError if the format cannot hold it."""
        matrix = (kept.T if flipped else kept.flatten(1)).contiguous().cpu().numpy()
        slots = asarray(matrix, candidate.format, copy=True)
        if len(slots.parts) == 1:
            slots = Tensor(slots._current().derive(lambda each: by_length(each, candidate.format)))
        with torch.inference_mode(False):
            real = torch.from_numpy(np.concatenate([part.val.ravel() for part in slots.parts]))
        fill = None if real.all() else real
        return cls(slots, tuple(kept.shape), flipped, candidate.hints, fill)

    @property
    def format(self) -> TensorFormat:
        return self.slots.format

    @property
    def index_bytes(self) -> int:
        return self.slots.nbytes - (self.count if self.real is None else 0)

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = self.slots.to(device)
        return self._copies[device]

    def matrix(self, values: torch.Tensor) -> Tensor:
        """The matrix over the memory of `values`, without its gradient."""
        identity = values.data_ptr(), values.dtype, values.device, values.shape, values.stride()
        last = self._last
        if last is None or last[0] != identity:
            last = self._last = identity, self.on(values.device).with_values(values.detach())
        return last[1]

    def described(self, dtype: DType, transposed: bool) -> tuple[Storage, Hints]:
        """For the planner: a matrix of one part with values of this type, and hints for it."""
        slots = self.slots._current().storage
        storage = replace(slots, val=memory.layout(slots.val.shape, dtype, range(slots.val.ndim)))
        return (storage.transposed((1, 0)), NO_HINTS) if transposed else (storage, self.hints)

    def release(self) -> None:
        """Let go of the values last seen, and of the index arrays on other devices."""
        self._last, self._copies = None, {}

    def entries(self) -> torch.Tensor:
        """Two rows: the slot of each entry, and its place in the flattened weight."""
        numbers = np.arange(1, self.count + 1, dtype=narrowest_index_type(0, self.count + 1, 32))
        listed = self.slots.with_values(numbers).convert("coo")
        slots, rows, columns = listed.val - 1, listed.crd(0), listed.crd(1)
        major, minor, stride = (
            (columns, rows, self.rows) if self.flipped else (rows, columns, self.columns)
        )
        found = np.stack([slots, major.astype(np.int64) * stride + minor])
        return torch.from_numpy(found if self.real is None else found[:, self.real.numpy()[slots]])

    def kept(self) -> torch.Tensor:
        """Whether each element of the weight is an entry, on the host."""
        kept = torch.zeros(math.prod(self.shape), dtype=torch.bool, device="cpu")
        return kept.index_fill_(0, self.entries()[1], True).view(self.shape)

    def gather(self, weight: torch.Tensor) -> torch.Tensor:
        """The values of a dense weight."""
        slots, places = self.entries().to(weight.device)
        return weight.new_zeros(self.count).index_copy_(0, slots, weight.reshape(-1)[places])

    def scatter(self, values: torch.Tensor, entries: torch.Tensor | None = None) -> torch.Tensor:
        """The dense weight, differentiably."""
        slots, places = (self.entries() if entries is None else entries).to(values.device)
        flat = values.new_zeros(math.prod(self.shape))
        return flat.index_copy(0, places, values[slots]).view(self.shape)

    def flatten(self) -> state.State:
        """A header that JSON can hold, and arrays. Every later release must read them."""
        parts, arrays = [], {} if self.real is None else {"real": self.real.numpy()}
        for n, part in enumerate(self.slots.parts):
            header, own = state.flatten(part)
            parts.append(header | {"slots": list(own.pop("val").shape)})
            arrays |= {f"{n}.{name}": array for name, array in own.items()}
        described = {"shape": list(self.shape), "flipped": self.flipped, "tile": self.hints.tile}
        return described | {"parts": parts}, arrays

    def matches(self, other: Layout) -> bool:
        (header, ours), (other_header, theirs) = self.flatten(), other.flatten()
        if header != other_header or ours.keys() != theirs.keys():
            return False
        return all(np.array_equal(ours[name], theirs[name]) for name in ours)

    def __reduce__(self) -> tuple[Any, ...]:
        return unflatten, self.flatten()

    def __deepcopy__(self, memo: object) -> Layout:
        return Layout(self.slots, self.shape, self.flipped, self.hints, self.real)


def unflatten(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Layout:
    """It may come from a file, so everything is checked."""
    parts = []
    for n, part in enumerate(header["parts"]):
        own = {name.partition(".")[2]: arrays[name] for name in arrays if name.startswith(f"{n}.")}
        parts.append(state.unflatten(part, own | {"val": _nothing(*part["slots"])}))
    slots = parts[0] if len(parts) == 1 else Sum(parts)
    shape, flipped, tile = tuple(header["shape"]), bool(header["flipped"]), header["tile"]
    if slots.shape != (shape[::-1] if flipped else (shape[0], math.prod(shape[1:]))):
        raise ValueError(f"a matrix of shape {slots.shape} is no weight of shape {shape}")
    if not all(part.format.is_unique and part.format.is_sparse for part in parts):
        raise ValueError(f"a weight needs a sparse format without duplicates, not {slots.format}")
    if tile is not None and (type(tile) is not int or tile < 1):
        raise ValueError(f"a tile is a number of vectors, not {tile!r}")
    if (marks := arrays.get("real")) is not None and marks.shape != (slots.nse,):
        raise ValueError(f"{slots.nse:,} slots need as many marks, not {marks.size:,}")
    with torch.inference_mode(False):
        real = None if marks is None else torch.from_numpy(marks != 0)
    return Layout(slots, shape, flipped, Hints(tile=tile), real)


def by_key(key: int) -> Layout:
    if (layout := _living.get(key)) is None:
        raise RuntimeError(
            "the graph reads a sparse weight that no longer exists; trace the model again"
        )
    return layout


def _nothing(*shape: int) -> Array:
    return np.broadcast_to(np.False_, shape)


def _forget_programs() -> None:
    for layout in list(_living.values()):
        layout.programs.clear()
        layout.planned.clear()
        layout.repeat = never


kept.on_forget.append(_forget_programs)
