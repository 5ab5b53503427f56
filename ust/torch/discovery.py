"""Finding what a model does with its weights, by watching it run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from . import uses
from .inventory import Layer, Site, Use, evaluating, layers_of
from .uses import Part

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ASSUMED_TOKENS = 16  # for a linear layer that the example never reaches
_MODULE_STATE = frozenset(vars(nn.Module()))


def run(model: nn.Module, inputs: Any) -> None:
    """Call the model on a tuple, a mapping or one input, and leave no trace in it."""
    gpus = {each.device for each in model.parameters() if each.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus), evaluating(model):
        if isinstance(inputs, Mapping):
            model(**inputs)
        else:
            model(*(inputs if isinstance(inputs, tuple) else (inputs,)))


def discover(model: nn.Module, inputs: Any) -> list[Layer]:
    """The weights that take part in products, in the model's order."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy parameters; run it once before `inject`")
    layers, watcher = layers_of(model), _Watcher()
    with ExitStack() as stack, parametrize.cached():
        for layer in layers:
            for _, module, name in layer.sites:
                with evaluating(module), torch.no_grad():
                    watcher.follow(getattr(module, name), layer)
                if name in vars(module):  # `prune` computes it anew before each call
                    stack.callback(vars(module).__setitem__, name, vars(module)[name])
                    stack.enter_context(module.register_forward_pre_hook(watcher.hook(name, layer)))
        with watcher:
            run(model, inputs)
    for layer in layers:
        _complete(layer)
    _note_aliases(model, layers)
    return [layer for layer in layers if layer.uses]


def _note_aliases(model: nn.Module, layers: Sequence[Layer]) -> None:
    """Whatever else holds a weight's memory would go on reading the dense one."""
    holders: dict[int, list[tuple[Site, torch.Tensor]]] = defaultdict(list)
    for path, module in model.named_modules():
        own = {name: each for name, each in vars(module).items() if name not in _MODULE_STATE}
        for name, value in (own | module._buffers | module._parameters).items():
            for tensor in filter(_has_memory, tree_leaves(value)):
                holders[_storage(tensor)].append((Site(path, module, name), tensor))
    for layer in layers:
        weight = layer.parameter
        for site, other in holders[_storage(weight)] if _has_memory(weight) else ():
            is_tie = other is weight and site.name in site.module._parameters
            if not is_tie and -other.nbytes < other.data_ptr() - weight.data_ptr() < weight.nbytes:
                layer.obstacle = layer.obstacle or f"it shares its memory with `{site}`"


def _has_memory(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, nn.Parameter)
    return is_plain and value.layout == torch.strided and not (value.is_meta or value.is_nested)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _complete(layer: Layer) -> None:
    """Add what the modules' classes say, whether or not the example reaches them."""
    parameter, shape = layer.parameter, layer.shape
    for site in layer.sites:
        _, module, name = site
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            layer.obstacle = f"it is tied to the embedding `{site}`"
        elif isinstance(module, nn.Linear) and name == "weight" and not layer.uses:
            use = Use((_ASSUMED_TOKENS, shape[1]), parameter.dtype, True, Part(0, shape[0]))
            layer.uses[use] = 1
        elif isinstance(module, nn.Conv2d) and name == "weight" and not layer.uses:
            layer.uses[Use((), parameter.dtype, True, Part(0, shape[0]))] = 1
            layer.obstacle = layer.obstacle or "the example inputs never reach it"
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        layer.obstacle = f"it is no plain parameter, but a {type(parameter).__name__}"
    elif parameter.dtype not in _FLOATS or not (parameter.is_cpu or parameter.is_cuda):
        layer.obstacle = f"it is {parameter.dtype} on {parameter.device}"
    elif not parameter.numel():
        layer.obstacle = "it is empty"


class _Watcher(TorchFunctionMode):
    """Follows weights as `SparseWeight` would, and notes what would need a dense copy."""

    def __init__(self) -> None:
        super().__init__()
        self.followed: dict[int, tuple[torch.Tensor, Layer, Part]] = {}

    def follow(self, tensor: torch.Tensor, layer: Layer, part: Part | None = None) -> None:
        self.followed[id(tensor)] = tensor, layer, part or Part(0, layer.shape[0])

    def hook(self, name: str, layer: Layer) -> Any:
        return lambda module, _: self.follow(getattr(module, name), layer)

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        name, options = uses.name_of(function), options or {}
        if name == uses.ATTENTION:
            with self:
                return uses.attention(*arguments, **options)
        result = function(*arguments, **options)
        if name not in uses.METADATA:
            for each in tree_leaves((tuple(arguments), options)):
                if id(each) in self.followed:
                    self._note(each, name, arguments, options, result)
        return result

    def _note(
        self,
        tensor: Any,
        name: str,
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        result: Any,
    ) -> None:
        _, layer, part = self.followed[id(tensor)]
        product = uses.product_of(name, arguments, options)
        is_first = bool(arguments) and tensor is arguments[0]
        may_view = is_first and tensor.ndim == 2
        parts = part.viewed(name, *arguments[1:], **options) if may_view else None
        if product is not None and product.weight is tensor and not product.x.is_nested:
            x, _, bias, across, window = product
            interleaved = window is not None and x.ndim == 4 and uses.is_channels_last(x)
            use = Use(tuple(x.shape), x.dtype, bias is not None, part, across, window, interleaved)
            layer.uses[use] += 1
            layer.obstacle = layer.obstacle or product.obstacle(layer.shape, part)
        elif isinstance(parts, list):
            for view, each in zip(result, parts):
                self.follow(view, layer, each)
        elif parts is not None or name in ("data", "detach"):
            self.follow(result, layer, parts or part)
        elif not (name in ("to", "type_as") and (result is tensor or not is_first)):
            layer.obstacle = layer.obstacle or f"the model also reads it with `{name}`"
