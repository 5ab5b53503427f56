"""Steps for a result whose slots are known: a dense one, or one with an operand's pattern."""

from collections.abc import Sequence
from dataclasses import replace

from ust.codegen.expression import (
    SUM,
    Access,
    Assignment,
    Coordinate,
    Expression,
    Reduce,
    Stored,
    accesses,
    masked,
    nodes,
    outer_reductions,
    transform,
)
from ust.formats.axes import Dimension
from ust.formats.dtypes import DType, accumulator_type
from ust.formats.storage import val_shape

from .. import memory
from . import outputs
from .estimates import volume
from .joins import affords_root, is_searchable, nested_format
from .steps import Compute, Described, Multiply, Request, Unwrap, Wrap
from .tensors import Tensors
from .terms import Product, hoisted

_WORTH_BLAS = 2**14  # multiplications


def dense(tensors: Tensors, value: Expression, request: Request) -> Access:
    """At most one sparse pattern takes part."""
    extents, value = tensors.extents(value), tensors.distinct(value)
    memory.check_dense([extents[index] for index in request.indices], request.dtype)
    pair = blas_factors(tensors, value, request.compute)
    matrices = [
        each
        if isinstance(each, Access)
        else dense(tensors, each, Request(each.free, request.compute, dense=True))
        for each in pair
    ]
    result = tensors.dense(request.indices, extents, request.dtype)
    if matrices:
        tensors.steps.append(Multiply(result, matrices[0], matrices[1], request.dtype))
    else:
        assignment = Assignment(result, value, request.compute)
        tensors.steps.append(Compute(assignment, request.dtype, tensors.followers(value)))
    return result


def blas_factors(tensors: Tensors, value: Expression, dtype: DType) -> Sequence[Expression]:
    """The two dense matrices that the value is the product of, if BLAS is the best at it."""
    if not isinstance(value, Reduce) or value.reducer != SUM or dtype.kind not in "fc":
        return ()
    conditions, factors = Product.of(value.value)
    if conditions or len(factors) != 2 or tensors.patterns(value):
        return ()
    left, right = (set(each.free) for each in factors)
    whole = all(set(each.free) <= set(tensors.extents(each)) for each in factors)
    matrices = left - right and right - left and value.indices and left & right >= {*value.indices}
    large = volume(left | right, tensors.extents(value)) >= _WORTH_BLAS
    return factors if whole and matrices and large else ()


def over_values(tensors: Tensors, value: Expression, driver: Access) -> Expression | None:
    """The same expression over plain arrays of stored values, if nothing else varies in it."""
    leaders = tensors.leaders(driver, value)
    varying = [each for each in accesses(value) if each.indices]
    if any(leaders.get(each) != driver for each in varying):
        return None
    if any(isinstance(node, Coordinate) for node in nodes(value)):
        return None
    shape = val_shape(tensors.format(driver), tensors[driver].shape, int(tensors[driver].entries))
    slots = tuple(Dimension(f"slot{n}") for n in range(len(shape)))
    arrays: dict[Expression, Expression] = {}
    for each in varying:
        array = arrays[each] = tensors.new(slots, Described(None, shape, tensors[each].dtype))
        tensors.steps.append(Unwrap(array.operand, each.operand))

    def over_slots(node: Expression) -> Expression:
        return replace(node, indices=slots) if isinstance(node, Reduce) else arrays.get(node, node)

    return transform(value, over_slots)


def in_own_slots(tensors: Tensors, value: Expression, request: Request) -> Access:
    """The result has the slots of the value's one pattern, or the first levels of them."""
    (driver,) = tensors.patterns(value)
    format, kept = tensors.format(driver), [d for d in driver.indices if d in request.indices]
    wanted = format.canonical
    if len(kept) < len(driver.indices):
        leading, last = format.axes_over(driver.indices)[: len(kept)], len(kept) - 1
        ends_sparse = not format.levels[last].full and not format.groups(last)
        if not (set(leading) == set(kept) and ends_sparse and is_searchable(tensors[driver])):
            order = [*kept, *(index for index in driver.indices if index not in kept)]
            wanted = nested_format(driver.indices, order, dense_root=False)
    elif len(kept) < len(request.indices):  # dense levels will follow the pattern's last
        wanted = format.plain.canonical if format.is_coded else wanted
    stretched = not tensors[driver].regular and set(request.indices) != set(driver.indices)
    if format.without_widths != wanted or stretched:
        value = tensors.converted(value, driver, wanted)
    return in_slots(tensors, value, tensors.patterns(value)[0], request)


def in_slots(tensors: Tensors, value: Expression, driver: Access, request: Request) -> Access:
    """Any other sparse operands are searched."""
    for other in tensors.patterns(driver, value)[1:]:
        if not is_searchable(tensor := tensors[other]):
            dense_root = affords_root(tensor.shape[0], tensor.entries)
            nested = nested_format(other.indices, other.indices, dense_root)
            value = tensors.converted(value, other, nested)
    value = tensors.distinct(hoisted(value, request.compute), driver)
    if set(request.indices) != set(driver.indices):
        format = outputs.slot_format(tensors.format(driver), driver.indices, request.indices)
        extents = tensors.extents(driver, value)
        entries = tensors[driver].entries * volume({*request.indices} - {*driver.indices}, extents)
        shape = tuple(extents[index] for index in request.indices)
        result = tensors.new(request.indices, Described(format, shape, request.dtype, entries))
        return _computed(tensors, result, value, driver)
    result = tensors.new(driver.indices, tensors[driver]._replace(dtype=request.dtype))
    # Loops over the levels leave the gaps as zeros, which a gradient's slots must be.
    needs_loops = outer_reductions(value, request.compute) or (
        request.like and tensors.has_gaps(driver)
    )
    whole = value if value.free else masked(Stored(driver), value)
    if not needs_loops and (flat := over_values(tensors, whole, driver)):
        values = dense(tensors, flat, Request(flat.free, request.dtype, dense=True))
        tensors.steps.append(Wrap(result.operand, values.operand, driver.operand))
    else:
        _computed(tensors, result, value, driver)
    return result if result.indices == request.indices else tensors.alias(result, request.indices)


def _computed(tensors: Tensors, result: Access, value: Expression, driver: Access) -> Access:
    format, dtype = tensors.format(result), tensors[result].dtype
    assignment = Assignment(result, value, accumulator_type(dtype), pattern=driver)
    tensors.steps.append(Compute(assignment, dtype, tensors.followers(driver, value), format))
    return result
