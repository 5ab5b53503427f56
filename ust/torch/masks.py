"""The two ways in which torch masks a weight: `torch.nn.utils.prune`, and parametrisations.

A sparse weight's pattern takes the mask's place. What is kept of the mask says how a state dict
spells it, and how to put it back.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Pruned:
    """A mask from `torch.nn.utils.prune`."""

    def original(self, name: str) -> str:
        return f"{name}_orig"

    def types(self, dtype: torch.dtype) -> list[torch.dtype]:
        """Of what a state dict has under the `keys`, for a weight of this type."""
        return [dtype]

    def keys(self, name: str) -> list[str]:
        return [f"{name}_mask"]

    def factor(self, name: str, state: Tensors, kept: torch.Tensor) -> torch.Tensor:
        """What the original is multiplied by, in a state dict. `kept` is the pattern so far."""
        return state.get(f"{name}_mask", kept)

    def remove(self, module: nn.Module, name: str) -> None:
        del module._forward_pre_hooks[_pruning_hooks(module)[name]]
        for attribute in (name, f"{name}_mask"):
            delattr(module, attribute)
        original = module._parameters.pop(f"{name}_orig")
        module.register_parameter(name, original)

    def apply(self, module: nn.Module, name: str, kept: torch.Tensor) -> None:
        prune.custom_from_mask(module, name, kept)  # type: ignore[no-untyped-call]
        # With a gradient's history, the masked copy would stop `deepcopy`.
        setattr(module, name, getattr(module, name).detach())


@dataclass(frozen=True)
class Parametrised:
    """Parametrisations that only multiply by a mask. `steps` has lost the buffers that hold it."""

    steps: nn.Sequential
    buffers: Mapping[str, torch.dtype]
    saved: tuple[str, ...]  # those that a state dict has

    def original(self, name: str) -> str:
        return f"parametrizations.{name}.original"

    def types(self, dtype: torch.dtype) -> list[torch.dtype]:
        saved = (self.buffers[buffer] for buffer in self.saved)
        return [dtype if own.is_floating_point else own for own in saved]

    def keys(self, name: str) -> list[str]:
        return [f"parametrizations.{name}.{buffer}" for buffer in self.saved]

    def factor(self, name: str, state: Tensors, kept: torch.Tensor) -> torch.Tensor:
        masks = {each: state.get(f"parametrizations.{name}.{each}", kept) for each in self.buffers}
        return self._filled(masks)(torch.ones_like(kept, dtype=torch.float32))

    def remove(self, module: nn.Module, name: str) -> None:
        # torch edits the class, which copies of the module share.
        shared = type(module)
        module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)

    def apply(self, module: nn.Module, name: str, kept: torch.Tensor) -> None:
        for step in self._filled(dict.fromkeys(self.buffers, kept)):
            parametrize.register_parametrization(module, name, step)

    def _filled(self, masks: Tensors) -> nn.Sequential:
        steps = deepcopy(self.steps)
        for buffer, dtype in self.buffers.items():
            path, _, last = buffer.rpartition(".")
            setattr(steps.get_submodule(path), last, masks[buffer].to(dtype))
        return steps


Mask = Pruned | Parametrised


class Masked(NamedTuple):
    """A weight that a module computes from a parameter."""

    original: torch.Tensor
    mask: Mask | None  # unless it does more than multiply by zeros and ones
    kept: torch.Tensor | None


def masked_names(module: nn.Module) -> list[str]:
    return [*_pruning_hooks(module), *getattr(module, "parametrizations", ())]


@torch.no_grad()
def masking(module: nn.Module, name: str) -> Masked:
    if name in _pruning_hooks(module):
        original, factor = (getattr(module, f"{name}_{role}") for role in ("orig", "mask"))
        is_plain = _is_binary(factor) and type(original) is nn.Parameter
        return Masked(original, Pruned(), factor != 0) if is_plain else Masked(original, None, None)
    chain = module.get_submodule(f"parametrizations.{name}")
    original = chain.original if chain.is_tensor else chain.original0
    assert isinstance(original, torch.Tensor)
    steps = nn.Sequential(*chain._modules.values())  # type: ignore[arg-type]
    if (
        not chain.is_tensor
        or type(original) is not nn.Parameter
        or any(True for _ in steps.parameters())
    ):
        return Masked(original, None, None)
    # Copies are tried, in both modes, since a step may have a state of its own.
    factor = deepcopy(steps).eval()(torch.ones_like(original))
    noise = torch.randn(original.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    probe, kept = 8 * noise.to(original), factor != 0
    buffers = dict(steps.named_buffers())
    if (
        factor.shape != original.shape
        or not _is_binary(factor)
        or not all(
            deepcopy(steps).train(mode)(probe).equal(probe * factor) for mode in (False, True)
        )
        or not all(
            each.shape == kept.shape and each.equal(kept.to(each)) for each in buffers.values()
        )
    ):
        return Masked(original, None, None)
    emptied = deepcopy(steps, {id(each): each.new_empty(0) for each in buffers.values()})
    types = {buffer: each.dtype for buffer, each in buffers.items()}
    saved = tuple(key for key in steps.state_dict() if key in buffers)
    return Masked(original, Parametrised(emptied, types, saved), kept)


def _is_binary(factor: torch.Tensor) -> bool:
    return bool(((factor == 0) | (factor == 1)).all())


def _pruning_hooks(module: nn.Module) -> dict[str, int]:
    hooks = module._forward_pre_hooks.items()
    return {hook._tensor_name: n for n, hook in hooks if isinstance(hook, prune.BasePruningMethod)}


def narrow(module: nn.Module, name: str, kept: torch.Tensor) -> None:
    """Take more entries out of a mask."""
    if name in _pruning_hooks(module):
        found = [getattr(module, f"{name}_mask"), getattr(module, name).detach()]
    else:
        found = list(module.get_submodule(f"parametrizations.{name}").buffers())
    for tensor in found:
        tensor.masked_fill_(~kept, 0)
