"""From nodes of an ATen graph to statements."""

import inspect
import operator
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..interop.torch_dense import as_numpy
from .operators import RULES, VIEWS, Pieces, Rule
from .recorder import Recorder
from .values import Value

_TYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
)
_signature = cache(inspect.signature)


def name_of(node: Node) -> str:
    """With the overload's, as in `add.Tensor`."""
    return "getitem" if is_item(node) else str(node.target).removeprefix("aten.")


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def _rule_in(table: dict[str, Rule], node: Node) -> Rule | None:
    if node.op != "call_function":
        return None
    name = name_of(node)
    return table.get(name) or table.get(name.rpartition(".")[0])


def is_view(node: Node) -> bool:
    return is_view(node.all_input_nodes[0]) if is_item(node) else bool(_rule_in(VIEWS, node))


def is_sparse_product(node: Node) -> bool:
    return name_of(node).startswith("ust.linear")


def is_empty(node: Node) -> bool:
    like: Any = node.meta.get("val")
    return _is_plain(like) and not like.numel()


def _is_plain(like: Any) -> bool:
    """Whether it is ordinary memory on the host, of a layout that is known now."""
    return (
        isinstance(like, torch.Tensor)
        and like.layout == torch.strided
        and like.is_cpu
        and like.dtype in _TYPES
        and not (like.is_nested or like.is_neg())
        and all(type(each) is int for each in (*like.shape, *like.stride()))
    )


def is_understood(node: Node) -> bool:
    """Whether its rule takes it, which is found by trying. An item goes with its tuple."""
    if not (rule := _rule_in(VIEWS, node) or _rule_in(RULES, node)):
        return False
    if node.kwargs.get("pin_memory"):
        return False
    like: Any = node.meta.get("val")
    results = like if isinstance(like, tuple | list) else [like]
    if not all(_is_plain(each) and each.numel() for each in results):
        return False
    for each in node.all_input_nodes:
        if not _is_plain(each.meta.get("val")) or (is_empty(each) and rule is not RULES["cat"]):
            return False
    try:
        _signature(rule).bind(None, like, *node.args, **node.kwargs)
        made = Translation([node], ()).value(node)
    except (NotImplementedError, OverflowError, TypeError):  # as for an operator's wrong type
        return False
    wanted: list[Any] = [user.args[-1] for user in node.users if is_item(user)]
    return all(made[n] for n in wanted)


def _readers(node: Node) -> list[Node]:
    """The nodes that use it, or a view of it."""
    return [each for user in node.users for each in (_readers(user) if is_view(user) else [user])]


class Translation:
    """Of nodes in order. `inputs` are the others that they read, and `results` get memory too."""

    def __init__(self, nodes: Sequence[Node], results: Collection[Node]) -> None:
        self.record, self.inputs = Recorder(), list[Node]()
        self._results, self._values = results, dict[Node, Any]()
        for node in nodes:
            self._values[node] = self._settled(node, self._applied(node))

    def value(self, node: Node) -> Any:
        if node not in self._values:
            if is_empty(node):
                return None
            self.inputs.append(node)
            self._values[node] = _in_memory(node)
        return self._values[node]

    def _applied(self, node: Node) -> Any:
        rule = _rule_in(VIEWS, node) or _rule_in(RULES, node)
        arguments, keywords = map_arg((node.args, node.kwargs), self.value)
        assert rule is not None
        return rule(self.record, node.meta["val"], *arguments, **keywords)

    def _settled(self, node: Node, made: Any) -> Any:
        record = self.record
        if isinstance(made, Pieces):
            return self._joined(node, made)
        if node in self._results:
            return record.write(_in_memory(node), made)
        if not isinstance(made, Value) or is_view(node):
            return made
        if any(is_sparse_product(user) and user.args[0] is node for user in node.users):
            return record.by_feature(made)
        return record.shared(made) if len(_readers(node)) > 1 else record.bounded(made)

    def _joined(self, node: Node, pieces: Pieces) -> Value:
        record, shape, start = self.record, node.meta["val"].shape, 0
        whole = _in_memory(node) if node in self._results else record.like(pieces.values[0], shape)
        for piece in pieces.values:
            count = piece.shape[pieces.axis]
            record.write(record.sliced(whole, pieces.axis, start, count), piece)
            start += count
        return whole


def _in_memory(node: Node) -> Value:
    like = node.meta["val"]
    return Value.in_memory(memory_of(node), like.shape, like.stride(), as_numpy(like.dtype))


def memory_of(node: Node) -> str:
    return f"tensor {node.name}"
