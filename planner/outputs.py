"""The layout of a `Compute` step's result."""

from collections.abc import Mapping

from ust.formats.dtypes import Array
from ust.formats.format import TensorFormat
from ust.formats.storage import Storage, level_sizes

from . import memory
from .steps import Compute
from .strategy import vector_index


def storage_for(step: Compute, storages: Mapping[str, Storage], row_major: bool) -> Storage:
    """Its values have a layout, but no memory."""
    assignment, format = step.assignment, step.format
    *read, output = assignment.accesses
    extents = {d: n for each in read for d, n in zip(each.indices, storages[each.operand].shape)}
    shape = tuple(extents[index] for index in output.indices)
    if assignment.pattern and format:
        source = storages[assignment.pattern.operand]
        slots = source.val.shape
        if format != source.format:
            batches = slots[: format.head]
            slots = (
                *batches,
                source.positions(format.tail - 1),
                *level_sizes(format, shape)[format.tail :],
            )
        memory.check_dense(slots, step.dtype)
        val = memory.layout(slots, step.dtype, range(len(slots)))
        return Storage(format, shape, indices_for(format, source), val, source.inside)
    order = list(range(len(shape)))
    sparse = [each for each in read if not storages[each.operand].format.is_strided]
    whole = [each for each in read if set(each.indices) == set(output.indices)]
    if sparse and not row_major:
        vector = vector_index(output.indices, extents, sparse[0].indices)
        order.sort(key=lambda d: output.indices[d] == vector)
    elif whole and not sparse:  # as NumPy does, so that both are read and written in order
        strides = dict(zip(whole[0].indices, storages[whole[0].operand].val.strides))
        if all(strides.values()):
            order.sort(key=lambda d: -abs(strides[output.indices[d]]))
    return Storage.dense(memory.layout(shape, step.dtype, order))


def indices_for(format: TensorFormat, source: Storage) -> tuple[Mapping[str, Array], ...]:
    """The first levels of another tensor, and then dense ones."""
    return (*source.indices[: format.tail], *[{}] * (len(format.levels) - format.tail))
