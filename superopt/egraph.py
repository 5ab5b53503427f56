"""An e-graph whose classes are tensors.

A class has numbered slots, and a reference fills them with indices. Nodes are stored with their
indices renumbered in order of appearance, so `d[i]` and `d[j]` are one class, and so are two sums
that differ only in the name of the index that they bind. Sums and products take any number of
operands and are kept sorted, which stands in for the rules of commutativity and associativity.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count, groupby, islice, permutations, product
from typing import Any, NamedTuple, TypeAlias

from ust.formats.dtypes import DType

from .program import domain_of

Labels: TypeAlias = tuple[int, ...]  # indices, as the graph knows them

LEAF = "leaf"  # whose detail is an expression with no children
SUM = "sum of terms"  # whose detail says whether a rewrite may have made the terms cancel
PRODUCT = "product"  # of factors, summed over the bound indices
_MOST_ORDERS = 48  # that are tried for a canonical one; a miss loses an equality and no more


class Ref(NamedTuple):
    id: int
    indices: Labels

    def renamed(self, names: Mapping[int, int]) -> Ref:
        return Ref(self.id, tuple([names.get(index, index) for index in self.indices]))


class Node(NamedTuple):
    operator: str
    dtype: DType
    operands: tuple[Ref, ...] = ()
    bound: Labels = ()
    detail: Any = None

    def renamed(self, names: Mapping[int, int]) -> Node:
        operands = tuple([operand.renamed(names) for operand in self.operands])
        bound = tuple([names.get(index, index) for index in self.bound])
        return Node(self.operator, self.dtype, operands, bound, self.detail)


@dataclass
class Class:
    domains: tuple[str, ...]  # of its slots
    nodes: list[Node] = field(default_factory=list)
    symmetries: set[Labels] = field(default_factory=set)  # orders of the slots that change nothing


class EGraph:
    def __init__(self) -> None:
        self.classes: dict[int, Class] = {}
        self.origins: dict[Node, frozenset[str]] = {}  # the rules that led to each node
        self.reason: frozenset[str] = frozenset()  # the origin of nodes that are added now
        self.changes = 0
        self._table: dict[Node, Ref] = {}
        self._parents: dict[int, Ref] = {}
        self._disturbed: set[int] = set()  # classes whose users are no longer canonical
        self._ids, self._labels = count(), count(1000)

    def __len__(self) -> int:
        return len(self._table)

    def fresh(self) -> int:
        """An index that nothing uses yet."""
        return next(self._labels)

    def find(self, ref: Ref) -> Ref:
        while (parent := self._parents.get(ref.id)) is not None:
            ref = Ref(parent.id, tuple([ref.indices[slot] for slot in parent.indices]))
        return ref

    def equal(self, first: Ref, second: Ref) -> bool:
        return self.find(first) in self._spellings(self.find(second))

    def owner(self, node: Node) -> Ref:
        """The class of a stored node, with the node's own indices in its slots."""
        return self.find(self._table[node])

    def domains(self, node: Node) -> dict[int, str]:
        if node.operator == LEAF:
            return dict(enumerate(map(domain_of, node.detail.free)))
        found = map(self.find, node.operands)
        return {k: v for ref in found for k, v in zip(ref.indices, self.classes[ref.id].domains)}

    def stored(self, ref: Ref, operator: str) -> list[Node]:
        return [each for each in self.classes[self.find(ref).id].nodes if each.operator == operator]

    def instance(self, node: Node, ref: Ref) -> Node:
        """A stored node of `ref`'s class with `ref`'s indices, and with fresh ones to bind."""
        names = dict(zip(self.owner(node).indices, self.find(ref).indices))
        return node.renamed(names | {index: self.fresh() for index in node.bound})

    def insert(self, node: Node) -> Ref:
        key, namings = self._canonical(node)
        if key not in self._table:
            domains = self.domains(key)
            slots = tuple(index for index in sorted(domains) if index not in key.bound)
            self._table[key] = new = Ref(next(self._ids), slots)
            self.classes[new.id] = Class(tuple(domains[slot] for slot in slots), [key])
            self.origins[key] = self.reason
            self.changes += 1
        return self._named(self.owner(key), namings)

    def union(self, first: Ref, second: Ref) -> None:
        kept, merged = sorted((self.find(first), self.find(second)))
        if kept == merged or set(kept.indices) != set(merged.indices):
            return
        order = tuple(map(merged.indices.index, kept.indices))
        if kept.id != merged.id:
            self._parents[merged.id] = Ref(kept.id, order)
            self.classes[kept.id].nodes += self.classes.pop(merged.id).nodes
        elif order not in self.classes[kept.id].symmetries:
            self.classes[kept.id].symmetries.add(order)
        else:
            return
        self._disturbed.add(merged.id)
        self.changes += 1

    def rebuild(self) -> None:
        """Restore congruence: nodes whose operands have become equal are equal."""
        while disturbed := self._disturbed:
            self._disturbed = set()
            for node in [n for n in self._table if any(r.id in disturbed for r in n.operands)]:
                key, namings = self._canonical(node)
                if key == node:
                    continue
                owner, origin = self.owner(node), self.origins.pop(node)
                self.classes[owner.id].nodes.remove(node)
                del self._table[node]
                if key not in self._table:
                    self._table[key] = Ref(owner.id, tuple(map(namings[0].index, owner.indices)))
                    self.classes[owner.id].nodes.append(key)
                self.origins[key] = min(self.origins.get(key, origin), origin, key=len)
                self.union(owner, self._named(self.owner(key), namings))

    def _named(self, owner: Ref, namings: list[Labels]) -> Ref:
        first, *others = (owner.renamed(dict(enumerate(naming))) for naming in namings)
        for other in others:
            self.union(first, other)
        return first

    def _canonical(self, node: Node) -> tuple[Node, list[Labels]]:
        """The node as it is stored, and each way that its own indices give that numbering."""
        if node.operator == LEAF:
            return node, [tuple(range(len(node.detail.free)))]
        options: dict[tuple[tuple[Ref, ...], Labels], list[Labels]] = {}
        for operands in islice(self._orders(node), _MOST_ORDERS):
            numbers: dict[int, int] = {}
            renumbered = [
                Ref(id, tuple([numbers.setdefault(index, len(numbers)) for index in indices]))
                for id, indices in operands
            ]
            bound = tuple(sorted([numbers[index] for index in node.bound]))
            options.setdefault((tuple(renumbered), bound), []).append(tuple(numbers))
        least = min(options)
        return Node(node.operator, node.dtype, *least, node.detail), options[least]

    def _orders(self, node: Node) -> Iterator[tuple[Ref, ...]]:
        operands = [self.find(operand) for operand in node.operands]
        if node.operator in (SUM, PRODUCT):
            ties = [tuple(group) for _, group in groupby(sorted(operands), key=lambda ref: ref.id)]
        else:
            ties = [(operand,) for operand in operands]
        shuffles = (dict.fromkeys(islice(permutations(tie), _MOST_ORDERS)) for tie in ties)
        for order in product(*shuffles):
            yield from product(*map(self._spellings, chain.from_iterable(order)))

    def _spellings(self, ref: Ref) -> list[Ref]:
        orders = self.classes[ref.id].symmetries
        return [ref, *(Ref(ref.id, tuple([ref.indices[k] for k in each])) for each in orders)]
