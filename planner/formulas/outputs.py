"""The layout of a `Compute` step's result."""

from collections.abc import Mapping, Sequence

from ust.formats.axes import Axis, Dimension, standard_dimensions
from ust.formats.dtypes import Array, DType
from ust.formats.format import TensorFormat, build
from ust.formats.levels import Dense, Level
from ust.formats.storage import Storage, level_sizes

from .. import memory
from ..strategy import vector_index
from .steps import Compute


def storage_for(step: Compute, storages: Mapping[str, Storage], row_major: bool) -> Storage:
    """Its values have a layout, but no memory."""
    assignment, format = step.assignment, step.format
    *read, output = assignment.accesses
    extents = {d: n for each in read for d, n in zip(each.indices, storages[each.operand].shape)}
    shape = tuple(extents[index] for index in output.indices)
    if assignment.pattern and format:
        return in_slots(storages[assignment.pattern.operand], format, shape, step.dtype)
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


def in_slots(
    source: Storage, format: TensorFormat, shape: tuple[int, ...], dtype: DType
) -> Storage:
    slots = source.val.shape
    if format.levels != source.format.levels:
        positions = source.positions(format.tail - 1)
        slots = (*slots[: format.head], positions, *level_sizes(format, shape)[format.tail :])
    val = memory.layout(slots, dtype, range(len(slots)))
    result = Storage(format, shape, indices_for(format, source), val, source.inside)
    vars(result)["device"] = source.device
    return result


def slot_format(
    format: TensorFormat, stored: Sequence[Dimension], indices: Sequence[Dimension]
) -> TensorFormat:
    """A pattern's levels, as far as they are over the result's indices, and then dense ones."""
    dimensions = dict(zip(indices, standard_dimensions(len(indices))))
    chain: list[tuple[Axis, Level]] = [
        (axis.at(dimensions), level)
        for axis, level in zip(format.axes_over(stored), format.levels)
        if axis.dimensions <= set(indices)
    ]
    chain += [(dimensions[index], Dense()) for index in indices if index not in stored]
    return build(tuple(dimensions.values()), tuple(chain))
