"""Dynamo's graphs as functions. AOTAutograd makes them pure ATen, and derives their gradients."""

import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .partition import partitioned
from .segments import Segment
from .translation import is_item, name_of

_HOT = 8  # calls in a row with the same sizes, after which a dynamic graph is compiled for them
_MOST_SIZES = 16
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


class Compiled:
    """With dynamic shapes, torch runs the nodes whose sizes vary, until those settle."""

    def __init__(self, module: GraphModule, budget: float, is_guarded: bool) -> None:
        self._module = module
        self._partitioned = partial(partitioned, budget=budget, is_guarded=is_guarded)
        self.general = self.latest = self._partitioned(module)
        inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        can_settle = all(map(_follows_from_sizes, module.graph.nodes))
        self._varying = [n for n, each in enumerate(inputs) if can_settle and _varies(each)]
        self._special: dict[object, GraphModule] = {}
        self._last_sizes: object = None
        self._streak = 0

    def __call__(self, *inputs: Any) -> Any:
        module = self.latest = self._for(inputs) if self._varying else self.general
        return module.forward(*inputs)

    def _for(self, inputs: Sequence[Any]) -> GraphModule:
        varying = (inputs[n] for n in self._varying)
        sizes = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in varying)
        if sizes not in self._special:
            self._streak = self._streak + 1 if sizes == self._last_sizes else 1
            self._last_sizes = sizes
            if self._streak < _HOT or len(self._special) >= _MOST_SIZES:
                return self.general
            self._special[sizes] = self._partitioned(_retraced(self._module, inputs))
        return self._special[sizes]

    def __str__(self) -> str:
        lines: list[str] = []
        for node in self.latest.graph.nodes:
            if isinstance(segment := getattr(node.target, "__self__", None), Segment):
                pipelines = Counter(link.pipeline for link in segment.links)
                kernels = sum(len(each.stages) * uses for each, uses in pipelines.items())
                lines.append(f"one native call of {kernels} kernels:")
                for text, uses in _summaries(pipelines).items():
                    lines.append(textwrap.indent(f"{uses} x {text}".replace("\n", "\n    "), "  "))
            elif node.op == "call_function" and not is_item(node):
                lines.append(f"torch: {name_of(node)}")
        return "\n".join(lines)


def _summaries(pipelines: Mapping[Any, int]) -> Counter[str]:
    found = Counter[str]()
    for pipeline, uses in pipelines.items():
        found["\n".join(str(fusion) for fusion, _ in pipeline.groups)] += uses
    return found


def _varies(like: Any) -> bool:
    if isinstance(like, torch.Tensor):
        return any(type(each) is not int for each in (*like.shape, *like.stride()))
    return isinstance(like, _SYMBOLS)


def _follows_from_sizes(node: Node) -> bool:
    """Whether the inputs' shapes and strides settle its layout, or its value if it is a number."""
    like = node.meta.get("val")
    if isinstance(like, torch.Tensor) and (like.layout != torch.strided or like.is_nested):
        return False
    is_unknown = isinstance(like, (torch.Tensor, *_SYMBOLS)) and has_free_unbacked_symbols(like)
    return not is_unknown and node.target is not torch.ops.aten.sym_storage_offset.default


def _retraced(module: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    """With the sizes of these inputs."""
    with torch.no_grad(), torch._C._DisableAutocast():
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        fakes = [
            mode.from_tensor(x.detach(), static_shapes=True) if isinstance(x, torch.Tensor) else x
            for x in inputs
        ]
        with mode:
            traced = make_fx(module, _allow_non_fake_inputs=True)(*fakes)
    traced.graph.eliminate_dead_code()
    return traced


def lowered(
    module: GraphModule, inputs: Sequence[Any], budget: float, note: Callable[[Compiled], None]
) -> Callable[..., Any]:
    """`note` is told of the forward graph, and of the backward one when that is first needed."""

    def compile(graph: GraphModule, _: Sequence[Any], is_guarded: bool = False) -> Any:
        note(compiled := Compiled(graph, budget, is_guarded))
        return make_boxed_func(compiled)

    forward = partial(compile, is_guarded=True)
    return aot_autograd(fw_compiler=forward, bw_compiler=compile)(module, inputs)
