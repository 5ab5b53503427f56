"""What a search is about: formulas, less their sizes.

Axes that must be equally long form a *domain*, which has one size symbol. An index is named by its
domain and a number, as in `i`, `i1` and `j`, so its name says how far it runs.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from string import digits
from typing import NamedTuple

from ust.codegen.expression import (
    ORIGIN,
    Access,
    Apply,
    Expression,
    Extent,
    Literal,
    accesses,
    flattened,
    nodes,
    rename,
    transform,
)
from ust.formats.axes import Dimension
from ust.formats.dtypes import DType
from ust.planner.formulas.formula import Formula

_LETTERS = "ijklmnpqrsuvw"


def domain_of(index: Dimension) -> str:
    return index.name.rstrip(digits)


def unused(domain: str, taken: Collection[Dimension]) -> Dimension:
    indices = (Dimension(f"{domain}{n or ''}") for n in count())
    return next(index for index in indices if index not in taken)


def indices_over(domains: Iterable[str], taken: Iterable[Dimension] = ()) -> tuple[Dimension, ...]:
    """The first names that are not taken."""
    avoided = list(taken)
    start = len(avoided)
    for domain in domains:
        avoided.append(unused(domain, avoided))
    return tuple(avoided[start:])


def size_of(domain: str) -> Access:
    """An extent as a run-time argument, which any loop nest can read."""
    return Access(f"size_{domain}", immediate=True)


class Result(NamedTuple):
    output: Access
    value: Expression
    dtype: DType
    pattern: Access | None = None  # the operand whose slots it has, unless it is dense

    def __str__(self) -> str:
        return f"{self.output} = {self.value}"


@dataclass(frozen=True)
class Program:
    results: tuple[Result, ...]
    # For each sparse operand, the axis that it stores outermost, which tiles can cut; if any is.
    layouts: tuple[tuple[str, int | None], ...] = ()

    @classmethod
    def of(cls, formulas: Sequence[Formula], sparse: Mapping[str, int | None]) -> "Program":
        domains, results = _domains(formulas), []
        for n, formula in enumerate(formulas):
            old = [index for owner, index in domains if owner == n]
            names = dict(zip(old, indices_over(domains[n, index] for index in old)))
            value = transform(rename(formula.value, names), _without_extents)
            output = Access(f"out{n}", tuple(names.get(index, index) for index in formula.indices))
            pattern = formula.like and replace(formula.like, indices=output.indices)
            results.append(Result(output, value, formula.dtype, pattern))
        read = {each.operand for result in results for each in accesses(result.value)}
        return cls(tuple(results), tuple(sorted((k, v) for k, v in sparse.items() if k in read)))

    @cached_property
    def sparse(self) -> dict[str, int | None]:
        return dict(self.layouts)

    @cached_property
    def operands(self) -> dict[str, tuple[str | None, ...]]:
        """The domain of each axis, or None for one that is read only at its origin."""
        found: dict[str, tuple[str | None, ...]] = {}
        for result in self.results:
            for access in accesses(result.value):
                known = found.get(access.operand, (None,) * len(access.indices))
                found[access.operand] = tuple(
                    old if index == ORIGIN else domain_of(index)
                    for old, index in zip(known, access.indices)
                )
        return found

    @cached_property
    def domains(self) -> list[str]:
        return sorted({each for axes in self.operands.values() for each in axes if each})

    @cached_property
    def has_gaps(self) -> bool:
        parts = (node for result in self.results for node in nodes(result.value))
        has_mask = any(isinstance(x, Apply) and x.operator == "mask" for x in parts)
        return has_mask or bool(self.layouts)

    @cached_property
    def conditions(self) -> set[str]:
        """The operands whose zeros matter, since they are read as they are for a condition."""
        parts = (node for result in self.results for node in nodes(result.value))
        choices = (x for x in parts if isinstance(x, Apply) and x.operator in ("mask", "select"))
        tests = (test for choice in choices for test in flattened("and", choice.operands[0]))
        return {test.operand for test in tests if isinstance(test, Access)}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal programs, in any process. The text could be far longer than the DAG."""
        digests: dict[Expression, str] = {}

        def digest(node: Expression) -> Expression:
            bare = node.with_children((Literal(0),) * len(node.children))
            parts = repr(bare), *(digests[child] for child in node.children)
            digests[node] = hashlib.sha256(repr(parts).encode()).hexdigest()
            return node

        found = [
            (x.output, digests[transform(x.value, digest)], x.dtype, x.pattern)
            for x in self.results
        ]
        return repr((found, self.layouts))

    def extents(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        return {
            domain: extent
            for name, axes in self.operands.items()
            for domain, extent in zip(axes, shapes.get(name, ()))
            if domain
        }

    def shape(self, operand: str, extents: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(extents[domain] if domain else 1 for domain in self.operands[operand])

    def __str__(self) -> str:
        return "\n".join(map(str, self.results))


def shape_of(access: Access, extents: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(1 if index == ORIGIN else extents[domain_of(index)] for index in access.indices)


def _without_extents(node: Expression) -> Expression:
    return size_of(domain_of(node.index)) if isinstance(node, Extent) else node


def _domains(formulas: Sequence[Formula]) -> dict[tuple[int, Dimension], str]:
    """For each formula's indices, those of its result first."""
    groups: dict[object, set[object]] = {}
    order = [(n, index) for n, formula in enumerate(formulas) for index in formula.indices]
    for n, formula in enumerate(formulas):
        for access in accesses(formula.value):
            for axis, index in enumerate(access.indices):
                if index != ORIGIN:
                    order.append((n, index))
                    ends = (n, index), (access.operand, axis)
                    joined = set().union(*(groups.get(end, {end}) for end in ends))
                    groups.update(dict.fromkeys(joined, joined))
    order = [each for each in order if each in groups]
    distinct = list(dict.fromkeys(id(groups[each]) for each in order))
    numbers = {each: divmod(distinct.index(id(groups[each])), len(_LETTERS)) for each in order}
    return {each: _LETTERS[letter] * (1 + round) for each, (round, letter) in numbers.items()}
