"""Dividing an ATen graph between native calls and torch, with as few changes of hands as it allows.

Each node gets a level: even for torch, and odd for a native call. A view belongs to neither. Native
code reads through it, and torch makes it anew where it is needed, so results alias as they should.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .segments import Segment
from .translation import is_item, is_sparse_product, is_understood, is_view


def partitioned(module: GraphModule, budget: float, is_guarded: bool) -> GraphModule:
    """The same function, with a `Segment` in the place of each run of nodes that it understands."""
    nodes = list(module.graph.nodes)
    if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in nodes):
        return module  # its order matters, though AOTAutograd leaves mutation outside the graph
    understood: set[Node] = set()
    for node in nodes:
        if node.args[0] in understood if is_item(node) else is_understood(node):
            understood.add(node)
    views = set(filter(is_view, understood))
    levels = _levels(nodes, understood, views)
    graph, copies = Graph(), dict[Node, Any]()

    def copy(node: Node) -> Any:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for level, run in sorted(levels.items()):
        computed = [node for node in run if not is_item(node)]
        if not level % 2 or not (computed[1:] or is_sparse_product(computed[0])):
            for node in run:
                copy(node)
            continue
        inside, own = _with_views(run, views), set(run)
        results = [node for node in run if _escapes(node, own, views)]
        segment = Segment([node for node in nodes if node in inside], results, budget, is_guarded)
        call = graph.call_function(segment.native_call, tuple(map(copy, segment.inputs)))
        for n, node in enumerate(results):
            copies[node] = graph.call_function(operator.getitem, (call, n))
    return GraphModule(module, graph)


def _levels(nodes: list[Node], understood: set[Node], views: set[Node]) -> dict[int, list[Node]]:
    """torch's nodes keep their order, which random numbers depend on."""
    level_of, runs, latest = dict[Node, int](), defaultdict[int, list[Node]](list), 0
    for node in nodes:
        level = max(map(level_of.__getitem__, node.all_input_nodes), default=0)
        if node in understood:
            level = level if node in views else level | 1
        elif not _is_constant(node):
            level = max(latest, level, *(runs if node.op == "output" else ()))
            level = latest = level + level % 2
        level_of[node] = level
        if node not in views and not _is_constant(node):
            runs[level].append(node)
    return runs


def _is_constant(node: Node) -> bool:
    """Like a view, it is made only where torch needs it."""
    return node.op == "get_attr" or node.target is torch.ops.aten.lift_fresh_copy.default


def _with_views(run: list[Node], views: set[Node]) -> set[Node]:
    found, waiting = set(run), list(run)
    while waiting:
        new = views.intersection(waiting.pop().all_input_nodes) - found
        found |= new
        waiting += new
    return found


def _escapes(node: Node, run: set[Node], views: set[Node]) -> bool:
    return any(_escapes(x, run, views) if x in views else x not in run for x in node.users)
