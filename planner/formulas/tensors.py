"""The named tensors of a plan so far, and the steps that make them."""

import math
from collections.abc import Iterable, Mapping, Sequence

from ust.codegen.expression import Access, Expression, accesses, substitute
from ust.codegen.support import EVERYWHERE, Support, support
from ust.formats.axes import Dimension
from ust.formats.dtypes import INT64, DType
from ust.formats.format import TensorFormat, as_format

from .. import memory
from .estimates import Sparsity
from .steps import Alias, Constant, Convert, Described, Followers, Step

# A sparse tensor is made dense unasked only if that is small, or not much larger than it was.
_SMALL_BYTES, _MOST_GROWTH = 2**30, 64


class Tensors:
    def __init__(self, operands: Mapping[str, Described]) -> None:
        self.described = dict(operands)
        self.steps: list[Step] = []
        self._converted: dict[tuple[str, TensorFormat], str] = {}

    def __getitem__(self, access: Access) -> Described:
        return self.described[access.operand]

    def format(self, access: Access) -> TensorFormat:
        format = self[access].format
        assert format is not None
        return format

    @property
    def sparse(self) -> set[str]:
        return {name for name, each in self.described.items() if each.format}

    def support(self, expression: Expression) -> Support:
        return support(expression, self.sparse)

    def is_everywhere(self, expression: Expression) -> bool:
        return self.support(expression) == EVERYWHERE

    def extents(self, *expressions: Expression) -> dict[Dimension, int]:
        found = (each for expression in expressions for each in accesses(expression))
        return {d: extent for each in found for d, extent in zip(each.indices, self[each].shape)}

    def leaders(self, *expressions: Expression) -> dict[Access, Access]:
        """For each sparse access, the first that has the same slots at the same coordinates."""
        first: dict[object, Access] = {}
        found = (each for expression in expressions for each in accesses(expression))
        return {
            each: first.setdefault(
                (self[each].pattern, self.format(each).axes_over(each.indices)), each
            )
            for each in found
            if self[each].format
        }

    def patterns(self, *expressions: Expression) -> list[Access]:
        return list(dict.fromkeys(self.leaders(*expressions).values()))

    def followers(self, *expressions: Expression) -> Followers:
        pairs = self.leaders(*expressions).items()
        return tuple((each.operand, leader.operand) for each, leader in pairs if each != leader)

    def sparsity(self, access: Access) -> Sparsity:
        return self[access].sparsity(access.indices)

    def new(self, indices: Iterable[Dimension], described: Described) -> Access:
        """A name for a step's result. A sparse one with no pattern yet has its own."""
        name = next(name for n in range(10**6) if (name := f"t{n}") not in self.described)
        self.described[name] = described._replace(pattern=described.pattern or name)
        return Access(name, tuple(indices))

    def dense(
        self, indices: Sequence[Dimension], extents: Mapping[Dimension, int], dtype: DType
    ) -> Access:
        return self.new(indices, Described(None, tuple(extents[d] for d in indices), dtype))

    def constant(self, value: int) -> Access:
        name = self.new((), Described(None, (), INT64)).operand
        self.steps.append(Constant(name, value))
        return Access(name, immediate=True)

    def alias(self, source: Access, indices: Sequence[Dimension]) -> Access:
        """A dense source may repeat an index or have `ORIGIN`, and the result may have that."""
        old = self[source]
        places = [source.indices.index(d) for d in indices if d in source.indices]
        shape = tuple(
            old.shape[source.indices.index(d)] if d in source.indices else 1 for d in indices
        )
        new = old._replace(shape=shape)
        if old.format:
            skews = tuple(old.skews[d] for d in places) if old.skews else ()
            new = new._replace(format=old.format.transposed(places), skews=skews)
        result = self.new(indices, new)
        self.steps.append(Alias(result, source))
        return result

    def convert(
        self, source: Access, format: TensorFormat, dtype: DType | None = None, final: bool = False
    ) -> Access:
        """Fill stays, since it is an ordinary value, unless the user asked for this conversion."""
        old, key = self[source], (source.operand, format)
        if key not in self._converted or final:
            dtype, kept = dtype or old.dtype, None if format.is_strided else format
            entries = old.entries if old.format else math.prod(old.shape)
            new = Described(kept, old.shape, dtype, entries, skews=old.skews)
            name = self._converted[key] = self.new(source.indices, new).operand
            self.steps.append(Convert(name, source.operand, format, dtype, keeps_fill=not final))
        return Access(self._converted[key], source.indices)

    def canonical(self, access: Access) -> Access:
        """Sorted and unique, in its own layout."""
        format = self.format(access)
        return (
            access
            if format.without_widths == format.canonical
            else self.convert(access, format.canonical)
        )

    def converted(self, value: Expression, leader: Access, format: TensorFormat) -> Expression:
        """With one pattern's operands in a format, which is over the leader's subscripts."""
        leaders = self.leaders(leader, value)
        replacements = {
            each: self.convert(
                each, format.transposed([leader.indices.index(d) for d in each.indices])
            )
            for each in accesses(value)
            if leaders.get(each) == leader
        }
        first, *others = replacements.values()
        for each in others:  # the same conversion of the same slots
            self.described[each.operand] = self[each]._replace(pattern=self[first].pattern)
        return substitute(value, replacements)

    def distinct(self, value: Expression, first: Access | None = None) -> Expression:
        """With a name for each sparse access, since loops keep their place in it by that."""
        named = {first.operand: first} if first else {}
        again = [
            each for each in self.leaders(value) if named.setdefault(each.operand, each) != each
        ]
        return substitute(value, {each: self.alias(each, each.indices) for each in again})

    def has_gaps(self, access: Access) -> bool:
        """Whether some of its slots may be no entries."""
        format = self.format(access)
        extents = dict(zip(format.dimensions, self[access].shape))
        return format.is_coded or bool(format.inverse.overhanging(extents))

    def densify(self, source: Access, asked: bool) -> Access:
        old = self[source]
        nbytes = math.prod(old.shape) * old.dtype.itemsize
        if not asked and nbytes > max(
            _SMALL_BYTES, _MOST_GROWTH * old.entries * old.dtype.itemsize
        ):
            raise MemoryError(
                f"the result is not zero where a sparse operand of shape {old.shape} is absent, so "
                f"it would be dense, and take {nbytes / 2**30:,.1f} GiB; work on the stored values "
                'with `A.map(f)`, or ask for it with `A.convert("dense")`'
            )
        memory.check_dense(old.shape, old.dtype)
        return self.convert(source, as_format("dense", len(old.shape)))
