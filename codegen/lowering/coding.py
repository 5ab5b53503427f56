"""Kernels over a coded level's parents: measuring, encoding, and checking what it decodes to."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ust.formats.dtypes import BOOL, INT64, DType
from ust.formats.levels import Children, Coded
from ust.formats.storage import StorageType

from ..kernel.algebra import constant, load, select
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import ONE, Buffer, Expr, Kernel
from .operands import Operand

PLAIN, CODED = "plain", "coded"  # the tensor with the level compressed, and with it coded
OUT_OF_RANGE, UNORDERED, REPEATED = 4, 2, 1  # the worst fault among a parent's coordinates


def _parents(builder: KernelBuilder) -> Iterator[Expr]:
    return builder.count("parent", parameter("parent_start"), parameter("parent_stop"), spread=1)


def _children(plain: Operand, k: int, parent: Expr) -> Children:
    level, view = plain.format.levels[k], plain.view(k, {})
    start, stop = level.first(view, parent), level.first(view, parent + 1)
    return Children(start, stop, lambda child: level.coordinate(view, child))


@lru_cache(maxsize=1024)
def lower_sizes(plain: StorageType, k: int, level: Coded) -> Kernel:
    builder = KernelBuilder()
    source = Operand.whole(builder, PLAIN, plain)
    for parent in _parents(builder):
        size = level.size(builder, source.view(k, {}), _children(source, k, parent))
        builder.store(Buffer("sizes", INT64, writable=True), parent, size)
    return builder.finish("measure")


@lru_cache(maxsize=1024)
def lower_encoding(
    plain: StorageType, coded: StorageType, k: int, starts: DType, items: DType, blocks: bool
) -> Kernel:
    """Each child has an item, or a `block` of them, which moves with it."""
    builder, level = KernelBuilder(), coded.format.levels[k]
    assert isinstance(level, Coded)
    source = Operand.whole(builder, PLAIN, plain)
    view = Operand.whole(builder, CODED, coded, writable=True).view(k, {})
    before, after = Buffer("items", items), Buffer("moved", items, writable=True)
    block = parameter("block") if blocks else ONE
    for parent in _parents(builder):
        start = builder.let("start", builder.index(load(Buffer("starts", starts), parent)))
        children = _children(source, k, parent)
        for child, position in level.encode(builder, view, parent, start, children):
            for offset in builder.count("offset", 0, block):
                item = load(before, child * block + offset)
                builder.store(after, position * block + offset, item)
    return builder.finish("encode")


@lru_cache(maxsize=1024)
def lower_inspection(coded: StorageType, k: int) -> Kernel:
    builder, level = KernelBuilder(), coded.format.levels[k]
    assert isinstance(level, Coded)
    view = Operand.whole(builder, CODED, coded).view(k, {})
    for parent in _parents(builder):
        fault = builder.variable("fault", 0)
        previous = builder.variable("previous", view.origin - 1)
        cursor = level.cursor(builder, view, parent, 1)
        for counter in builder.count("counter", cursor.start, cursor.stop):
            slot = cursor.visit(view, counter)
            with builder.when(constant(slot.valid, BOOL)):
                at = builder.let("at", slot.coordinate)
                order = select(at < previous, UNORDERED, select(at.equals(previous), REPEATED, 0))
                inside = (view.origin <= at) & (at < view.origin + view.size)
                builder.assign(fault, fault.max(select(inside, order, OUT_OF_RANGE)))
                builder.assign(previous, at)
        builder.store(Buffer("faults", np.dtype(np.uint8), writable=True), parent, fault)
    return builder.finish("inspect")
