"""A model's weights: who holds each one, and what it contains."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from . import masks, modules
from .masks import Mask
from .uses import Part, Window


class Site(NamedTuple):
    """One module's hold on a weight."""

    path: str
    module: nn.Module
    name: str

    def __str__(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")


class Use(NamedTuple):
    """A product, less the contents of its operands."""

    shape: tuple[int, ...]  # of the input
    dtype: torch.dtype
    has_bias: bool
    part: Part
    across: bool = False
    window: Window | None = None
    channels_last: bool = False


@dataclass(eq=False)
class Layer:
    """A weight, with every module that it is tied to."""

    parameter: torch.Tensor
    shape: tuple[int, ...]
    sites: list[Site] = field(default_factory=list)
    uses: Counter[Use] = field(default_factory=Counter)
    obstacle: str | None = None  # why it must stay dense

    @property
    def flipped(self) -> bool:
        """Whether outputs run along the weight's last axis, as in GPT-2."""
        use = next(iter(self.uses))
        return use.across != use.part.transposed

    @torch.no_grad()
    def contents(self) -> Contents:
        found = [_contents(site) for site in self.sites]
        agree = all(each.kept.equal(found[0].kept) for each in found[1:])
        obstacle = next(filter(None, (each.obstacle for each in found)), None)
        return found[0]._replace(
            masks=[mask for each in found for mask in each.masks],
            obstacle=obstacle or (None if agree else "it is tied to a weight with another mask"),
        )


class Contents(NamedTuple):
    dense: torch.Tensor
    kept: torch.Tensor
    masks: list[Mask | None]  # at each site
    obstacle: str | None = None


def _contents(site: Site) -> Contents:
    _, module, name = site
    if held := modules.held_by(module).get(name):
        layout, values = held.weight.layout, getattr(module, name + modules.SUFFIX)
        return Contents(layout.scatter(values), layout.kept().to(values.device), [held.mask])
    if name in masks.masked_names(module):
        original, mask, kept = masks.masking(module, name)
        if kept is not None:
            return Contents(original * kept, kept, [mask])
        with evaluating(module):
            dense = getattr(module, name).detach()
        return Contents(dense, dense != 0, [None], "it is computed by more than a mask")
    dense = getattr(module, name).detach()
    return Contents(dense, dense != 0, [None])


def layers_of(model: nn.Module) -> list[Layer]:
    """Every matrix or stack of filters among the parameters."""
    layers: dict[int, Layer] = {}
    for path, module in model.named_modules():
        if isinstance(module, parametrize.ParametrizationList):
            continue
        for name, parameter in _parameters(module).items():
            held = modules.held_by(module).get(name)
            shape = held.weight.layout.shape if held else tuple(parameter.shape)
            if len(shape) in (2, 4):
                layer = layers.setdefault(id(parameter), Layer(parameter, shape))
                layer.sites.append(Site(path, module, name))
    return list(layers.values())


def _parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameter behind each weight, by the name that the module's code uses."""
    found: dict[str, Any] = {
        name: each for name, each in module._parameters.items() if each is not None
    }
    for name in modules.held_by(module):
        found[name] = found.pop(name + modules.SUFFIX)
    for name in masks.masked_names(module):
        if f"{name}_orig" in found:
            found[name] = found.pop(f"{name}_orig")
        elif parametrize.is_parametrized(module, name):
            chain = module.get_submodule(f"parametrizations.{name}")
            own = sorted(chain.parameters(recurse=False), key=torch.numel)
            found.update(zip([name], own[-1:]))
    return found


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training
