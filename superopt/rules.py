"""The identities that the search knows. Each takes a node and yields tensors equal to it.

None cancels, and none splits an exponential: `exp(x - max(x))` must stay as it is written, and no
test over exact numbers would notice if it did not.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, islice, product
from typing import NamedTuple

from .algebra import INDICATOR, RECIPROCAL, Algebra
from .egraph import LEAF, PRODUCT, SUM, Node, Ref

_MOST_FACTORS = 8  # of a product whose orders are explored
_MOST_MERGED = 24  # operands of any node
_MOST_TERMS = 16  # of an expansion
_MOST_SPELLINGS = 8  # of a term, in which a common factor is sought


class Rule(NamedTuple):
    name: str
    operator: str  # of the nodes that it takes
    apply: Callable[[Algebra, Node], Iterable[Ref]]
    local: bool = False  # it reads nothing but the node, so once is enough
    expands: bool = False  # it makes the graph grow fast, so it waits until the others are done


def _bound(graph: Algebra, *nodes: Node) -> dict[int, str]:
    return {k: v for node in nodes for k, v in graph.domains(node).items() if k in node.bound}


def _opened(graph: Algebra, ref: Ref, operator: str) -> Node | None:
    """A tensor as the sum or the product of as many operands as it is known to have."""
    if graph.stored(ref, LEAF) or not (nodes := graph.stored(ref, operator)):
        return None
    return graph.instance(max(nodes, key=lambda n: (len(n.operands), len(n.bound))), ref)


def _spliced(node: Node, inner: Mapping[int, Node]) -> list[Ref]:
    parts = (inner[n].operands if n in inner else (ref,) for n, ref in enumerate(node.operands))
    return [ref for part in parts for ref in part]


def _openings(graph: Algebra, node: Node, operator: str) -> dict[int, Node]:
    found = {n: _opened(graph, ref, operator) for n, ref in enumerate(node.operands)}
    return {n: inner for n, inner in found.items() if inner}


def merge_products(graph: Algebra, node: Node) -> Iterator[Ref]:
    """a * sum(b * c) = sum(a * b * c)"""
    inner = _openings(graph, node, PRODUCT)
    choices = [inner]
    if len(_spliced(node, inner)) > _MOST_FACTORS >= len(node.operands):
        choices += [{n: _as_written(graph, node.operands[n])} for n in inner]
    for choice in filter(None, choices):
        if len(factors := _spliced(node, choice)) <= _MOST_MERGED:
            yield graph.product(factors, node.dtype, _bound(graph, node, *choice.values()))


def _as_written(graph: Algebra, ref: Ref) -> Node:
    nodes = graph.stored(ref, PRODUCT)
    return graph.instance(min(nodes, key=lambda node: len(graph.origins[node])), ref)


def sum_early(graph: Algebra, node: Node) -> Iterator[Ref]:
    """sum[i, j](a[i] * b[i, j]) = sum[i](a[i] * sum[j](b[i, j]))"""
    bound = _bound(graph, node) if len(node.operands) <= _MOST_FACTORS else {}
    for index in bound:
        inside = [ref for ref in node.operands if index in ref.indices]
        outside = [ref for ref in node.operands if index not in ref.indices]
        private = tuple(k for k in bound if not any(k in ref.indices for ref in outside))
        for early in dict.fromkeys([(index,), private]):
            late = {k: v for k, v in bound.items() if k not in early}
            if outside or late:
                inner = graph.product(inside, node.dtype, {k: bound[k] for k in early})
                yield graph.product([inner, *outside], node.dtype, late)


def multiply_early(graph: Algebra, node: Node) -> Iterator[Ref]:
    """a[i] * b[i] * c[i, j] = (a * b)[i] * c[i, j]"""
    if not 2 < len(node.operands) <= _MOST_FACTORS:
        return
    for span in dict.fromkeys(frozenset(ref.indices) for ref in node.operands):
        inside = [ref for ref in node.operands if span.issuperset(ref.indices)]
        outside = [ref for ref in node.operands if not span.issuperset(ref.indices)]
        if len(inside) > 1 and outside:
            inner = graph.product(inside, node.dtype)
            yield graph.product([inner, *outside], node.dtype, _bound(graph, node))


def _is_delicate(graph: Algebra, node: Node) -> bool:
    """Whether a sum may be a difference of exact numbers, which loses nothing as it is written.

    If all terms but one are rounded already, no order of the operations is much worse than another.
    """
    products = [_as_written(graph, x) if graph.stored(x, PRODUCT) else None for x in node.operands]
    factors = [each.operands if each else (x,) for x, each in zip(node.operands, products)]
    subtracts = any((graph.integer(x) or 0) < 0 for each in factors for x in each)
    return node.detail or (subtracts and sum(not _is_rounded(graph, x) for x in node.operands) > 1)


def _is_rounded(graph: Algebra, ref: Ref) -> bool:
    if graph.stored(ref, LEAF) or not graph.stored(ref, PRODUCT):
        return False
    node = _as_written(graph, ref)
    varying = [
        x for x in node.operands if graph.integer(x) is None and not graph.stored(x, INDICATOR)
    ]
    return bool(node.bound) or len(varying) > 1 or any(_is_rounded(graph, x) for x in varying)


def merge_sums(graph: Algebra, node: Node) -> Iterator[Ref]:
    """a + (b + c) = a + b + c"""
    inner = _openings(graph, node, SUM)
    if inner and len(terms := _spliced(node, inner)) <= _MOST_MERGED:
        cancels = any(_is_delicate(graph, each) for each in (node, *inner.values()))
        yield graph.sum(terms, node.dtype, cancels)


def distribute(graph: Algebra, node: Node) -> Iterator[Ref]:
    """sum(a * (b + c)) = sum(a * b) + sum(a * c)"""
    sums, bound = _openings(graph, node, SUM), _bound(graph, node)
    for choice in dict.fromkeys([tuple(sums), *((n,) for n in sums)] if sums else []):
        if math.prod(len(sums[n].operands) for n in choice) <= _MOST_TERMS:
            rest = [ref for n, ref in enumerate(node.operands) if n not in choice]
            picks = product(*(sums[n].operands for n in choice))
            terms = [graph.product([*rest, *pick], node.dtype, bound) for pick in picks]
            cancels = len(sums) > 1 or any(_is_delicate(graph, each) for each in sums.values())
            yield graph.sum(terms, node.dtype, cancels)


def factor(graph: Algebra, node: Node) -> Iterator[Ref]:
    """sum(a * b) + sum(a * c) = sum(a * (b + c))"""
    if node.detail:  # it comes of distributing
        return
    spellings = [
        [graph.instance(each, term) for each in graph.stored(term, PRODUCT)[:_MOST_SPELLINGS]]
        for term in node.operands
    ]
    for pair in combinations(range(len(spellings)), 2):
        others = [term for n, term in enumerate(node.operands) if n not in pair]
        pairs = product(*(spellings[n] for n in pair))
        joined = (each for left, right in pairs for each in _factored(graph, left, right))
        for each in islice(joined, _MOST_SPELLINGS):
            yield graph.sum([each, *others], node.dtype, bool(others) and _is_delicate(graph, node))


def _factored(graph: Algebra, left: Node, right: Node) -> Iterator[Ref]:
    for (m, common), (n, match) in product(enumerate(left.operands), enumerate(right.operands)):
        common, match = graph.find(common), graph.find(match)
        names = {b: a for a, b in zip(common.indices, match.indices) if a != b}
        if common.id != match.id or graph.integer(common) is not None:
            continue
        if all(a in left.bound and b in right.bound for b, a in names.items()):
            shared = {k: v for k, v in _bound(graph, left).items() if k in common.indices}
            rests = [
                graph.product(
                    [ref for k, ref in enumerate(side.operands) if k != position],
                    side.dtype,
                    {k: v for k, v in _bound(graph, side).items() if k not in shared},
                )
                for side, position in ((left, m), (right.renamed(names), n))
            ]
            yield graph.product([common, graph.sum(rests, left.dtype)], left.dtype, shared)


def merge_exponentials(graph: Algebra, node: Node) -> Iterator[Ref]:
    """exp(a) * exp(b) = exp(a + b)"""
    if len(powers := _openings(graph, node, "exp")) > 1:
        exponent = graph.sum([each.operands[0] for each in powers.values()], node.dtype)
        rest = [ref for n, ref in enumerate(node.operands) if n not in powers]
        yield graph.product([graph.apply("exp", exponent), *rest], node.dtype, _bound(graph, node))


def split_divisor(graph: Algebra, node: Node) -> Iterator[Ref]:
    """1 / (a[i] * b[j]) = (1 / a[i]) * (1 / b[j])"""
    divisor = _opened(graph, node.operands[0], PRODUCT)
    if divisor and not divisor.bound and len({ref.indices for ref in divisor.operands}) > 1:
        yield graph.product([graph.apply(RECIPROCAL, ref) for ref in divisor.operands], node.dtype)


RULES = (
    Rule("merge products", PRODUCT, merge_products),
    Rule("sum early", PRODUCT, sum_early, local=True),
    Rule("multiply early", PRODUCT, multiply_early, local=True),
    Rule("merge exponentials", PRODUCT, merge_exponentials),
    Rule("split a divisor", RECIPROCAL, split_divisor),
    Rule("merge sums", SUM, merge_sums),
    Rule("distribute", PRODUCT, distribute, expands=True),
    Rule("factor", SUM, factor, expands=True),
)


def saturate(graph: Algebra, rules: Sequence[Rule], stop: Callable[[], bool]) -> bool:
    """Apply the rules until they add nothing, or until `stop`. Returns whether they ran dry."""
    done: set[tuple[str, Node]] = set()
    expanding = False
    while True:
        before = graph.changes
        active = [rule for rule in rules if rule.expands == expanding]
        # What the local rules make is in its class in merged form already.
        local = {rule.name for rule in rules if rule.local}
        for node, origin in list(graph.origins.items()):
            for rule in active:
                if rule.operator != node.operator or (rule.name, node) in done:
                    continue
                if rule.local:
                    done.add((rule.name, node))
                elif origin & local:
                    continue
                graph.reason = origin | {rule.name}
                for equal in rule.apply(graph, node):
                    graph.union(graph.owner(node), equal)
            if stop():
                graph.rebuild()
                return False
        graph.rebuild()
        if graph.changes == before and expanding:
            return True
        expanding = graph.changes == before
