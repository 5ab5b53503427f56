"""Mirage's search for what no rule produces: build small terms, and keep those that test equal.

It works on each polynomial part of a program, and takes everything else for an unknown tensor.
A term is dropped unless its *abstract expression*, which is the polynomial with the positions and
the coefficients left out, is part of something equal to the target's.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import combinations, permutations, product
from typing import NamedTuple, TypeAlias

import numpy as np

from ust.codegen import expression as notation
from ust.codegen.expression import Access, Apply, Expression, Literal, Reduce
from ust.formats.axes import Dimension
from ust.formats.dtypes import DType

from .algebra import RINGS
from .fields import Fields
from .interpreter import Interpreter, Operand
from .program import domain_of, shape_of
from .pruning import EXPRESSIONS, Pruner

ENUMERATION = "enumeration"
_MOST_OPERATIONS = 4  # in a term; the rules go on from what is found
_MOST_MONOMIALS = 64
_EXTENT = 3
_UNKNOWN = "?"  # starts the name of a part that is no polynomial
_RING = ("add", "sub", "mul", "neg")

Monomial: TypeAlias = tuple[str, ...]  # tensors, and the domains of sums
Abstract: TypeAlias = frozenset[Monomial]


class _Term(NamedTuple):
    expression: Expression
    abstract: Abstract


def discoveries(
    value: Expression, dtype: DType, pruner: Pruner, stop: Callable[[], bool]
) -> Iterator[tuple[Expression, Expression]]:
    """Parts of an expression, each with a shorter term that is very likely equal to it."""
    if dtype.kind not in RINGS:
        return
    for region in dict.fromkeys(_regions(value, dtype)):
        unknowns = {x: _unknown(x, n) for n, x in enumerate(dict.fromkeys(_atoms(region)))}
        target = notation.substitute(region, unknowns)
        # Only a sum of terms can be factored, and a product's orders are the rules' business.
        if 1 < len(abstract := _abstract(target)) <= _MOST_MONOMIALS:
            for found in _Enumeration(target, abstract, dtype, pruner).equals(stop):
                yield region, notation.substitute(found, {v: k for k, v in unknowns.items()})


def _is_polynomial(node: Expression) -> bool:
    is_sum = isinstance(node, Reduce) and node.reducer == notation.SUM
    return is_sum or (isinstance(node, Apply) and node.operator in _RING)


def _atoms(node: Expression) -> Iterator[Expression]:
    if _is_polynomial(node):
        for child in dict.fromkeys(node.children):
            yield from _atoms(child)
    else:
        yield node


def _regions(value: Expression, dtype: DType) -> Iterator[Expression]:
    """Those that are computed in the same type as `value`."""
    seen, waiting = set(), [value]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if _is_polynomial(node):
                yield node
                waiting += _atoms(node)
            elif isinstance(node, Apply | Reduce):
                children = notation.typed_children(node, dtype)
                waiting += (child for child, own in children if own == dtype)


def _unknown(atom: Expression, n: int) -> Expression:
    return atom if isinstance(atom, Access | Literal) else Access(f"{_UNKNOWN}{n}", atom.free)


def _abstract(node: Expression) -> Abstract:
    if isinstance(node, Access):
        return frozenset([(node.operand,)])
    return _combined(node, [_abstract(child) for child in node.children])


def _combined(node: Expression, parts: list[Abstract]) -> Abstract:
    if isinstance(node, Reduce):
        parts = [*parts, frozenset([tuple(f"sum {domain_of(index)}" for index in node.indices)])]
    elif not isinstance(node, Apply) or node.operator != "mul":
        return frozenset().union(*parts) or frozenset([()])
    left, right = (sorted(part)[: _MOST_MONOMIALS + 1] for part in parts)
    return frozenset(tuple(sorted(a + b)) for a in left for b in right)


class _Enumeration:
    def __init__(
        self, target: Expression, abstract: Abstract, dtype: DType, pruner: Pruner
    ) -> None:
        self.target, self.abstract, self.dtype, self.pruner = target, abstract, dtype, pruner
        parts = list(notation.nodes(target))
        summed = [index for x in parts if isinstance(x, Reduce) for index in x.indices]
        self.bound = list(dict.fromkeys(summed))
        self.size = len(summed) + sum(isinstance(x, Apply) for x in parts)  # in operations
        reads = notation.accesses(target)
        extents = {domain_of(index): _EXTENT for each in reads for index in each.free}
        fields = Fields(np.random.default_rng(0))
        shapes = {each.operand: shape_of(each, extents) for each in reads}
        operands = {name: Operand(fields.junk(shape, dtype)) for name, shape in shapes.items()}
        self.interpreter = Interpreter(fields, operands, extents)
        self.leaves: list[Expression] = [x for each in reads for x in self._placements(each)]
        self.leaves += [node for node in parts if isinstance(node, Literal)]
        self._verdicts: dict[Abstract, bool] = {}

    def _placements(self, access: Access) -> Iterator[Expression]:
        """Also with other bound indices of the same domains."""
        yield access
        if access.operand.startswith(_UNKNOWN):
            return
        for old, new in permutations(self.bound, 2):
            if old in access.free and domain_of(old) == domain_of(new):
                yield notation.rename(access, {old: new, new: old})

    def equals(self, stop: Callable[[], bool]) -> Iterator[Expression]:
        """Smallest first. Of terms that test equal to each other, only the first is built on."""
        pruner, wanted = self.pruner, self._fingerprint(self.target)
        leaves = dict.fromkeys(self.leaves)
        levels = [[_Term(leaf, _abstract(leaf)) for leaf in leaves]]
        seen = set(map(self._fingerprint, leaves))
        while len(levels) <= min(_MOST_OPERATIONS, self.size - 1):
            new = []
            for expression, parts in self._grown(levels):
                if stop():
                    return
                pruner.counts["terms"] += 1
                abstract = _combined(expression, [part.abstract for part in parts])
                if pruner.prunes(EXPRESSIONS, not self._occurs(abstract)):
                    continue
                if len(levels) == _MOST_OPERATIONS and abstract != self.abstract:
                    if pruner.prunes(EXPRESSIONS):  # nothing more will be built on it
                        continue
                if (fingerprint := self._fingerprint(expression)) == wanted:
                    yield expression
                    return
                if fingerprint not in seen:
                    seen.add(fingerprint)
                    new.append(_Term(expression, abstract))
            levels.append(new)

    def _grown(self, levels: list[list[_Term]]) -> Iterator[tuple[Expression, tuple[_Term, ...]]]:
        """The terms with one more operation than the last level's, and what they are made of."""
        for term in levels[-1]:
            yield Apply("mul", (term.expression,) * 2), (term, term)
            for index in set(self.bound).intersection(term.expression.free):
                yield Reduce(term.expression, (index,)), (term,)
        for m in range((len(levels) + 1) // 2):
            n = len(levels) - 1 - m
            pairs = combinations(levels[m], 2) if m == n else product(levels[m], levels[n])
            for left, right in pairs:
                operands = left.expression, right.expression
                for operator in ("mul", "add", "sub"):
                    yield Apply(operator, operands), (left, right)
                yield Apply("sub", operands[::-1]), (left, right)

    def _occurs(self, abstract: Abstract) -> bool:
        """Whether some multiple of it is among the target's terms."""
        if abstract not in self._verdicts:
            some = Counter(min(abstract))
            wholes = (whole for whole in map(Counter, self.abstract) if some <= whole)
            factors = (tuple((whole - some).elements()) for whole in wholes)
            self._verdicts[abstract] = any(
                all(tuple(sorted(monomial + factor)) in self.abstract for monomial in abstract)
                for factor in factors
            )
        return self._verdicts[abstract]

    def _fingerprint(self, term: Expression) -> tuple[tuple[Dimension, ...], bytes]:
        indices = tuple(sorted(term.free, key=str))
        return indices, self.interpreter.array(term, indices, self.dtype).tobytes()
