"""One pass over a tensor's entries, as a route describes it and a job runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering.assembly import lower_assembly, lower_finish
from ust.codegen.lowering.buckets import Buckets, lower_histogram, lower_scan, lower_scatter
from ust.codegen.lowering.entries import Stream
from ust.formats.axes import Axis, Dimension, volume
from ust.formats.dtypes import INT64, Array, DType
from ust.formats.storage import StorageType

from .allocation import Allocator

SOURCE, RESULT = "A", "out"  # what kernels call the tensors


@dataclass(frozen=True, eq=False)
class Pass:
    """Scatters a stream into buckets if it has a key, and otherwise assembles it as it comes."""

    stream: Stream
    result: StorageType
    extents: Mapping[Dimension, int]
    keeps_together: bool = False  # entries that share a coordinate of the root go to one task
    grain: int | None = 1  # tasks may be cut at multiples of this along the first loop
    key: tuple[Axis, ...] = ()
    cursor_type: DType = INT64
    workspace_depth: int = 0
    then_sorts: int = 0  # on a GPU, by how many leading levels CuPy sorts the result

    def __str__(self) -> str:
        stream, format = self.stream, self.result.format
        keys = ", ".join(map(str, self.key or format.axes[: self.then_sorts]))
        if self.key:
            how = f"a stable counting sort by {keys}"
        elif self.then_sorts:
            how = f"entries are listed, and CuPy sorts them by {keys}"
        elif self.workspace_depth:
            how = "the last sparse level is put in order through a workspace"
        else:
            how = "entries arrive in order, and are appended"
        dropped = "; zero fill is dropped" * stream.drops_zeros
        return f"{stream.assignment}, into {format}\n{how}{dropped}\n{stream.schedule}"

    @cached_property
    def kernels(self) -> tuple[Kernel, Kernel, Kernel]:
        """A histogram, a scan and a scatter; or a count, a fill and a finish."""
        stream, result, depth = self.stream, self.result, self.workspace_depth
        if self.key:
            buckets = Buckets(stream, self.key, self.cursor_type)
            histogram = lower_histogram(buckets, self.counts_flat)
            return histogram, lower_scan(buckets, result), lower_scatter(buckets, result)
        count, fill = (lower_assembly(stream, result, depth, fills) for fills in (False, True))
        return count, fill, lower_finish(stream, result)

    @cached_property
    def allocator(self) -> Allocator:
        return Allocator(RESULT, self.result, tuple(self.extents.values()))

    def settle(self, counts: Array) -> list[int]:
        """Each level's total, from a row of counts for each task. The rows become its starts."""
        ends = counts.cumsum(axis=0) if len(counts) > 1 else counts
        *totals, misfits = ends[-1].tolist()
        if misfits:
            raise ValueError(
                f"the tensor does not fit {self.result.format}: a singleton level holds one "
                "coordinate for each position above it; make the level above it nonunique, "
                "or use a compressed level"
            )
        counts[...] = ends - counts if len(counts) > 1 else 0
        return totals

    @cached_property
    def counts_flat(self) -> bool:
        """Whether the key is the source's last level, so that a histogram needs no other loop."""
        source = self.stream.type.format
        stored = not (source.head or source.levels[-1].full) if source.levels else False
        return self.key == source.axes[-1:] and stored and self.stream.keeps_every_slot

    @cached_property
    def key_intervals(self) -> list[tuple[int, int]]:
        return [axis.interval(self.extents) for axis in self.key]

    @cached_property
    def private_size(self) -> int:
        """How many buckets, or coordinates of a workspace, each task has."""
        format = self.result.format
        axes = (format.axes[format.tail - 1],) if self.workspace_depth else self.key
        return volume(axes, self.extents)

    @cached_property
    def copies_slots(self) -> bool:
        """Whether each slot of the source becomes one position, which leaves nothing to count."""
        stream = self.stream
        return stream.keeps_every_slot and not stream.repeats and self.result.format.is_flat
