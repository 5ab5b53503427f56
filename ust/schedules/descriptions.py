"""The lines that describe a nest, and whether they agree with each other."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ust.codegen.expression import LEFT, RIGHT, Assignment, Coordinate, Reduce, accesses, nodes
from ust.formats.axes import MAX_EXTENT, Axis, Dimension
from ust.formats.format import TensorFormat
from ust.formats.storage import ArrayType, StorageType, val_shape

from .nests import Nest, Operand
from .notation import Tokens, dtype_named, require
from .refusals import Fault


def read_operand(name: str, format: TensorFormat, tokens: Tokens) -> Operand:
    levels = [[f"{kind}{k}" for kind in level.arrays] for k, level in enumerate(format.levels)]
    ranks = {each: format.head + 1 for level in levels for each in level}
    ranks["val"] = len(val_shape(format, (1,) * format.ndim, 1))
    arrays: dict[str, ArrayType] = {}
    overhanging: frozenset[Axis] = frozenset()
    operand: dict[str, Any] = {}
    for phrase in tokens.clauses(*ranks, "overhangs", "slots of", "positions", opening=";"):
        if phrase == "overhangs":
            overhanging = frozenset(tokens.several(tokens.axis))
        elif phrase == "slots of":
            operand["leader"] = tokens.name()
        elif phrase == "positions":
            operand["positions"] = tokens.several(partial(tokens.count, "a count", MAX_EXTENT, 0))
        else:
            dtype = dtype_named(tokens.name())
            strides = tokens.bracketed(partial(tokens.expect, "1", "*"))
            require(len(strides) == ranks[phrase], f"`{phrase}` has {ranks[phrase]} axes")
            require(phrase == "val" or dtype.kind in "iu", f"`{phrase}` holds integers")
            arrays[phrase] = ArrayType(dtype, tuple(each == "1" for each in strides))
    tokens.end()
    for missing in ranks.keys() - arrays.keys():
        raise Fault("syntax", f"the type of `{missing}` is missing")
    require(overhanging <= format.inverse.derived.keys(), "only an axis of its format overhangs")
    counted = format.tail * (format.is_sparse and "leader" not in operand)
    require(len(operand.get("positions", ())) == counted, f"expected {counted} `positions`")
    indices = tuple(tuple(arrays[each] for each in level) for level in levels)
    return Operand(name, StorageType(format, indices, arrays["val"], overhanging), **operand)


def check_description(
    assignment: Assignment,
    operands: Mapping[str, Operand],
    sizes: Mapping[Dimension, int],
    tiled: frozenset[Dimension],
) -> None:
    every, shapes = assignment.accesses, dict[str, tuple[int, ...]]()
    indices = {index for access in every for index in access.indices}
    require(indices == sizes.keys(), f"expected a size for each of {sorted(map(str, indices))}")
    require(tiled <= set(assignment.output.indices), "the output lacks an index of the tiles")
    for access in every:
        name, shape = access.operand, tuple(sizes[index] for index in access.indices)
        require(name in operands, f"no line describes the operand `{name}`")
        require(access.indices == access.free, f"`{access}` needs distinct indices")
        require(shapes.setdefault(name, shape) == shape, f"`{name}` is read in two shapes")
        leader = operands.get(operands[name].leader or name)
        require(leader and not leader.leader, f"`{name}` needs an operand with slots of its own")
    summed = indices - set(assignment.output.indices)
    for node in nodes(assignment.value):
        if isinstance(node, Reduce):
            is_whole = node in assignment.reductions and set(node.indices) == summed
            require(is_whole, "reductions lie side by side, over the indices that the output lacks")
            sides = set(accesses(node.reducer.combine))
            require(sides <= {LEFT, RIGHT}, "expected `left[]` and `right[]`")
        require(not isinstance(node, Coordinate) or node.index in indices, "unknown coordinate")
    require(assignment.reductions or not summed, "an index is neither reduced nor in the output")


def check_agreement(nest: Nest, earlier: Nest) -> None:
    """The nests of a fusion share their indices and their operands."""
    sizes, operands = dict(earlier.sizes), {each.name: each for each in earlier.operands}
    for index, size in nest.sizes:
        require(sizes.get(index, size) == size, f"`{index}` has another size in this fusion")
    for each in (each for each in nest.operands if each.name in operands):
        shapes = nest.shape(each.name, dict(nest.sizes)), earlier.shape(each.name, sizes)
        same = each == operands[each.name] and shapes[0] == shapes[1]
        require(same, f"`{each.name}` has another type or shape in this fusion")
