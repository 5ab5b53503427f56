"""One pass of a stable counting sort: a histogram, a scan and a scatter.

The output is flat: full levels, which must then be the key, and one run of sparse levels.
Each task has its own row of cursors, so the result does not depend on how tasks interleave.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ust.formats.axes import Axis
from ust.formats.dtypes import INT64, DType
from ust.formats.storage import StorageType

from ..expression import accesses
from ..kernel.algebra import cast, load
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import TRUE, ZERO, Buffer, Expr, Kernel
from .entries import Entry, Stream
from .operands import Operand


@dataclass(frozen=True)
class Buckets:
    stream: Stream
    key: tuple[Axis, ...]
    cursor_type: DType

    @property
    def cursors(self) -> Buffer:
        return Buffer("cursors", self.cursor_type, writable=True)

    def take(self, builder: KernelBuilder, entry: Entry) -> Expr:
        """Advance the cursor of an entry's bucket, and give the position that it was at."""
        bucket: Expr = ZERO
        for n, axis in enumerate(self.key):
            origin = parameter(f"key_origin{n}") if axis.signed else ZERO
            bucket = bucket * parameter(f"key_size{n}") + (axis.at(entry.coordinates) - origin)
        bucket = builder.let("bucket", bucket)
        position = builder.let("position", load(self.cursors, bucket))
        builder.store(self.cursors, bucket, position + cast(entry.kept, self.cursor_type))
        return cast(position, INT64)


@lru_cache(maxsize=1024)
def lower_histogram(buckets: Buckets, flat: bool) -> Kernel:
    """If `flat`, one loop from position `flat_start` to `flat_stop` of the last level does it."""
    builder, stream = KernelBuilder(), buckets.stream
    for entry in _last_level(builder, stream) if flat else stream.entries(builder):
        buckets.take(builder, entry)
    return builder.finish("histogram")


def _last_level(builder: KernelBuilder, stream: Stream) -> Iterator[Entry]:
    source = Operand(builder, accesses(stream.assignment.value)[0], stream.type)
    level, view = source.format.levels[-1], source.view(len(source.axes) - 1, {})
    for position in builder.count("position", parameter("flat_start"), parameter("flat_stop")):
        yield Entry({source.axes[-1]: level.coordinate(view, position)}, ZERO, TRUE)


@lru_cache(maxsize=1024)
def lower_scan(buckets: Buckets, type: StorageType) -> Kernel:
    builder = KernelBuilder()
    output = Operand(builder, buckets.stream.assignment.output, type, writable=True)
    top = output.format.run(output.format.tail - 1).start
    total = builder.variable("total", 0)
    for bucket in builder.count("bucket", 0, parameter("buckets")):
        for task in builder.count("task", 0, parameter("tasks")):
            cursor = builder.let("cursor", task * parameter("cursors_stride") + bucket)
            count = builder.let("count", cast(load(buckets.cursors, cursor), INT64))
            builder.store(buckets.cursors, cursor, total)
            builder.assign(total, total + count)
        output.format.levels[top].close(output.view(top, {}), bucket if top else ZERO, total)
    return builder.finish("scan")


@lru_cache(maxsize=1024)
def lower_scatter(buckets: Buckets, type: StorageType) -> Kernel:
    builder = KernelBuilder()
    output = Operand(builder, buckets.stream.assignment.output, type, writable=True)
    for entry in buckets.stream.entries(builder):
        position = buckets.take(builder, entry)
        for k in output.format.run(output.format.tail - 1):
            view, coordinate = output.view(k, {}, entry.kept), output.axes[k].at(entry.coordinates)
            output.format.levels[k].append(view, position, coordinate)
        builder.store(output.val, position, entry.value, entry.kept)
    return builder.finish("scatter")
