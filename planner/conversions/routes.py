"""The passes that take entries from their order to a format's. A route depends on no pattern."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ust.codegen.expression import Access, Assignment
from ust.codegen.lowering.entries import Stream
from ust.codegen.lowering.marks import WORD_BITS
from ust.codegen.schedule import Loop, Schedule, Step
from ust.formats.axes import Axis, Remainder, as_quotient, volume
from ust.formats.dtypes import narrowest_index_type
from ust.formats.format import TensorFormat, as_format, build
from ust.formats.levels import Compressed, Dense, Level, Singleton
from ust.formats.storage import Storage, StorageType

from .allocation import result_type
from .order import implies, sorting_keys, traversal
from .passes import RESULT, SOURCE, Pass

_DIGIT = 2**12  # an axis too long to have a bucket for each coordinate is sorted by such digits
_UNROLLED_BLOCK = 4


class _Request(NamedTuple):
    type: StorageType
    shape: tuple[int, ...]
    target: TensorFormat
    most_entries: int
    keeps_fill: bool = False


def route_for(
    source: Storage, target: TensorFormat, on_gpu: bool, keeps_fill: bool = False
) -> tuple[Pass, ...]:
    # Rounded up, so that tensors of about one size share a route.
    most_entries = (1 << source.val.size.bit_length()) - 1
    return _route(_Request(source.type, source.shape, target, most_entries, keeps_fill), on_gpu)


def listing(source: Storage) -> Pass:
    """A pass that writes a COO position for each of a tensor's slots, in their own order."""
    coo = as_format("coo", len(source.shape))
    router = _Router(_Request(source.type, source.shape, coo, source.val.size))
    return router.list_entries(router.result, 0)


@lru_cache(maxsize=1024)
def _route(request: _Request, on_gpu: bool) -> tuple[Pass, ...]:
    return tuple(_Router(request).for_gpu() if on_gpu else _Router(request).for_cpu())


class _Router:
    """`stream` and `order` describe the entries as the passes so far leave them."""

    def __init__(self, request: _Request) -> None:
        type, self.shape, self.target, self.most_entries, keeps_fill = request
        source, target, self.dtype = type.format, self.target, type.val.dtype
        self.extents = dict(zip(target.dimensions, self.shape))
        self.affordable = 4 * self.most_entries + _DIGIT  # buckets, or workspace slots
        arrays = [array for level in type.indices for array in level]
        bits = max([32, *(8 * array.dtype.itemsize for array in arrays)])
        self.result = result_type(target, self.shape, self.dtype, self.most_entries, bits)
        self.wanted = target.axes[: target.tail]
        loops, self.order = traversal(source, self.wanted)
        drops = not keeps_fill and source.has_fill and target.is_sparse
        self.stream = _stream(type, loops, drops)

    def for_cpu(self) -> Iterator[Pass]:
        target, keys, depth = self.target, sorting_keys(self.order, self.wanted), 0
        if keys and (key := self._direct_key(len(keys))):
            yield self._scatter(self.result, key)
            return
        if keys and volume(target.axes[target.tail - 1 :], self.extents) <= 2 * self.affordable:
            bits = volume(self.wanted[-1:], self.extents).bit_length()
            keys, depth = sorting_keys(self.order, self.wanted[:-1]), max(3, -(-bits // WORD_BITS))
        digits = [digit for axis in keys for digit in self._digits(axis)]
        for digit in reversed(digits):
            others = [axis for axis in (*digits, *target.axes[len(keys) :]) if axis != digit]
            listed = self._listing([digit], others) if others else self._listing([], [digit])
            yield self._scatter(listed, (digit,))
            self._continue_from(listed, [digit])
        yield self._assemble(depth)

    def for_gpu(self) -> Iterator[Pass]:
        """A thread cannot afford buckets or a workspace of its own, so one sort does for both."""
        # Threads can add duplicates into a dense target only if each has all of its own.
        scattered = self.stream.repeats and not self.order
        if keys := sorting_keys(self.order, self.wanted or self.target.axes[:scattered]):
            listed = self._listing([], self.target.axes)
            yield self.list_entries(listed._replace(format=listed.format.canonical), len(keys))
            self._continue_from(listed, keys)
        yield self._assemble(0)

    def list_entries(self, result: StorageType, then_sorts: int) -> Pass:
        grain = 1 if self.stream.type.format.divides else None
        stream = replace(self.stream, lists=True)
        return Pass(stream, result, self.extents, grain=grain, then_sorts=then_sorts)

    def _direct_key(self, needed: int) -> tuple[Axis, ...]:
        """The key, if any, of at least `needed` axes that scatters straight into the target."""
        target = self.target
        if not target.is_flat or self.stream.repeats:
            return ()
        key = target.axes[: max(target.run(target.tail - 1).start, 1)]
        affordable = target.levels[0].full or volume(key, self.extents) <= self.affordable
        return key if affordable and needed <= len(key) else ()

    def _scatter(self, result: StorageType, key: tuple[Axis, ...]) -> Pass:
        cursors = narrowest_index_type(0, self.most_entries + 1, 32)
        grain = 1 if self.stream.type.format.divides else None
        return Pass(self.stream, result, self.extents, grain=grain, key=key, cursor_type=cursors)

    def _assemble(self, depth: int) -> Pass:
        ordered, grain = bool(self.order), self._grain()
        return Pass(self.stream, self.result, self.extents, ordered, grain, workspace_depth=depth)

    def _listing(self, dense: Sequence[Axis], listed: Sequence[Axis]) -> StorageType:
        """A list of coordinates, in no known order, for each coordinate of the `dense` axes."""
        levels: list[Level] = [Compressed(unique=False, ordered=False)]
        levels += [Singleton(ordered=False)] * (len(listed) - 1)
        levels[-1] = replace(levels[-1], unique=not self.stream.repeats)
        chain = (*((axis, Dense()) for axis in dense), *zip(listed, levels))
        format = build(self.target.dimensions, chain)
        type = result_type(format, self.shape, self.dtype, self.most_entries, 8)
        return type._replace(overhanging=frozenset())  # only what is inside the tensor gets here

    def _continue_from(self, type: StorageType, keys: Sequence[Axis]) -> None:
        self.stream = _stream(type, type.format.axes, drops=False)
        self.order = [*keys, *self.order]

    def _grain(self) -> int | None:
        """Tasks must not share a coordinate of the target's root, or a dense target's element."""
        target, order = self.target, self.order
        if not self.stream.type.format.divides:
            return None
        if not target.is_sparse:
            return 1 if order or not self.stream.repeats else None
        root = target.levels[0]
        if not order or not (root.full or root.branches) or not implies(order, target.axes[:1]):
            return None
        return max(1, as_quotient(target.axes[0])[1] // as_quotient(order[0])[1])

    def _digits(self, axis: Axis) -> list[Axis]:
        """Most significant first."""
        if volume([axis], self.extents) <= self.affordable:
            return [axis]
        return [*self._digits(axis // _DIGIT), axis % _DIGIT]


def _stream(type: StorageType, axes: Sequence[Axis], drops: bool) -> Stream:
    """Loops along `axes`. Tasks divide the first: by positions if it is sparse, else by windows."""
    format = type.format
    full = {axis for axis, level in zip(format.axes, format.levels) if level.full}
    loops = [
        Loop(axis, sliced=axis == axes[0] and axis not in full and format.divides) for axis in axes
    ]
    last = axes[-1] if len(axes) > 1 else None
    if isinstance(last, Remainder) and last in full and 1 < last.divisor <= _UNROLLED_BLOCK:
        loops[-1] = Loop(last, (Step(last.divisor), Step()))
    result, source = (Access(name, format.dimensions) for name in (RESULT, SOURCE))
    assignment = Assignment(result, source, type.val.dtype)
    return Stream(assignment, type, Schedule(tuple(loops), frozenset(full) & set(axes[:1])), drops)
