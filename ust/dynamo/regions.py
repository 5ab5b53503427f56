"""All that is computed for one stored tensor, in a form that is equal wherever the work recurs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from ust.codegen.expression import (
    Access,
    Apply,
    Assignment,
    Expression,
    Reduce,
    accesses,
    nodes,
    rename,
    transform,
    typed_children,
)
from ust.codegen.stages import Place
from ust.formats.axes import Dimension, standard_dimensions
from ust.formats.dtypes import Array, DType, accumulator_type
from ust.formats.storage import Storage
from ust.planner import memory
from ust.planner.pipelines.fusion import Fusion

from .values import Weight, Window, merging, substituted

RESULT = "out0"  # as the superoptimizer names it
_CHEAP = ("add", "sub", "mul", "neg", "min", "max", "lt", "le", "eq", "ne", "select")
_COSTLY = 4  # operations, from which a value is better stored than computed again


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType

    @property
    def array(self) -> Array:
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return memory.without_data(self.shape, self.dtype, strides)


@dataclass(frozen=True)
class Region:
    """`output = value`, in which reductions may nest."""

    output: Access
    value: Expression
    extents: tuple[tuple[Dimension, int], ...]
    layouts: tuple[tuple[str, Layout], ...]  # of the dense operands, and last of the output
    weights: tuple[tuple[str, Weight], ...]
    aligned: frozenset[str]
    places: Mapping[str, Place] = field(compare=False)

    @classmethod
    def of(cls, output: Window, value: Expression, temporaries: Mapping[str, int]) -> "Region":
        output, value = _coalesced(output, value)
        reads: list[Any] = accesses(value)
        indices: list[Any] = list(dict.fromkeys(d for e in (output, *reads) for d in e.indices))
        names = dict(zip(indices, standard_dimensions(len(indices))))
        known: dict[object, str] = {}
        layouts, weights, places, aligned = {}, {}, {}, set()

        def named(access: Any, name: str = "") -> Access:
            if isinstance(access, Weight):
                weights[name := f"w{reads.index(access)}"] = replace(access, indices=())
            else:
                extents = tuple(index.extent for index in access.indices)
                layout = Layout(extents, access.strides, access.dtype)
                key = access.operand, access.offset, layout
                layouts[name := name or known.setdefault(key, f"x{len(known)}")] = layout
                start = access.offset * access.dtype.itemsize
                if access.operand in temporaries and not start % memory.ALIGNMENT:
                    aligned.add(name)
            places[name] = Place(access.operand, access.offset)
            return Access(name, tuple(names[index] for index in access.indices))

        def plain(node: Expression) -> Expression:
            return named(node) if isinstance(node, Access) else node

        return cls(
            value=rename(transform(value, plain), names),
            output=named(output, RESULT),
            extents=tuple((names[index], index.extent) for index in indices),
            layouts=tuple(layouts.items()),
            weights=tuple(weights.items()),
            aligned=frozenset(aligned),
            places=places,
        )

    @property
    def dtype(self) -> DType:
        return self.layouts[-1][1].dtype

    @property
    def operands(self) -> dict[str, Storage]:
        dense = {name: Storage.dense(layout.array) for name, layout in self.layouts[:-1]}
        return dense | {name: weight.storage for name, weight in self.weights}

    def as_written(self) -> list[Fusion]:
        """A nest of loops for each reduction, with what is done to its result in the same nest."""
        splitter = _Splitter(self)
        splitter.assign(self.output, self.value, accumulator_type(self.dtype))
        return [Fusion((each,)) for each in splitter.assignments]


def _coalesced(output: Any, value: Expression) -> tuple[Window, Expression]:
    """Loops that only continue one another become one."""
    for access in (output, *accesses(value)):
        for slow, fast in pairwise(access.indices):
            if forms := merging([output, value], slow, fast):
                return _coalesced(substituted(output, forms), substituted(value, forms))
    return output, value


def is_costly(expression: Expression) -> bool:
    """Leaving out the parts that vary with fewer indices, which are computed apart anyway."""
    own = [node for node in nodes(expression) if len(node.free) == len(expression.free)]
    costs = (1 if x.operator in _CHEAP else _COSTLY for x in own if isinstance(x, Apply))
    return sum(costs) >= _COSTLY or any(isinstance(node, Reduce) for node in own)


class _Splitter:
    def __init__(self, region: Region) -> None:
        self.region, self.extents = region, dict(region.extents)
        self.assignments: list[Assignment] = []
        self._names: dict[object, tuple[str, list[int]]] = {}
        # The same value may be wanted at several subscripts, as a softmax wants its logits.
        self._variants: dict[object, set[Expression]] = {}
        waiting = [region.value]
        while waiting:
            variants = self._variants.setdefault(self._key(node := waiting.pop()), set())
            waiting += () if variants else node.children
            variants.add(node)

    def _key(self, node: Expression) -> object:
        anonymous = {index: Dimension(f"_{n}") for n, index in enumerate(node.free)}
        return rename(node, anonymous), *map(self.extents.get, node.free)

    def assign(self, output: Access, value: Expression, dtype: DType) -> None:
        fused: list[Reduce] = []
        done: dict[object, Expression] = {}

        def visit(node: Expression, type: DType, loops: int, nested: bool) -> Expression:
            if (key := (node, type, loops)) in done or not node.children:
                return done.get(key, node)
            is_second = isinstance(node, Reduce) and (nested or fused not in ([], [node]))
            if is_second or self._is_worth_storing(node, loops, nested, is_whole=node is value):
                done[key] = self._apart(node, type)
            else:
                if isinstance(node, Reduce):
                    fused[:], loops, nested = [node], loops + len(node.indices), True
                parts = (visit(*each, loops, nested) for each in typed_children(node, type))
                done[key] = node.with_children(tuple(parts))
            return done[key]

        whole = visit(value, dtype, len(output.indices), False)
        self.assignments.append(Assignment(output, whole, dtype))

    def _is_worth_storing(self, node: Expression, loops: int, nested: bool, is_whole: bool) -> bool:
        if len(node.free) < loops:
            reduces = any(isinstance(each, Reduce) for each in nodes(node))
            return reduces or (bool(node.free) and (nested or is_costly(node)))
        is_repeated = len(self._variants.get(self._key(node), ())) > 1
        return is_repeated and not is_whole and is_costly(node)

    def _apart(self, node: Expression, dtype: DType) -> Access:
        if (key := (self._key(node), dtype)) not in self._names:
            order = self._order(node)
            self._names[key] = name, _ = f"t{len(self._names)}", order
            self.assign(Access(name, tuple(node.free[n] for n in order)), node, dtype)
        name, order = self._names[key]
        return Access(name, tuple(node.free[n] for n in order))

    def _order(self, node: Expression) -> list[int]:
        """As in what it reads, but with the output's fastest index last."""

        def depth(n: int) -> tuple[bool, int]:
            index = node.free[n]
            having = (each.indices for each in accesses(node) if index in each.indices)
            last = min((len(each) - each.index(index) for each in having), default=0)
            return index in self.region.output.indices[-1:], -last

        return sorted(range(len(node.free)), key=depth)
