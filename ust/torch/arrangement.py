"""Putting a model's weights into layouts that have been chosen."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from . import modules
from .inventory import Contents, Layer, layers_of
from .layouts import Layout
from .weights import Weight, rebind

MARK = "_was_injected"  # on a model, even if every layer stayed dense


def store(layer: Layer, layout: Layout | None, contents: Contents, reuses: bool = False) -> bool:
    """Keep a weight in a layout, or dense, in all its modules. False if there is nothing to do."""
    if layout is None and not is_sparse(layer):
        return False
    data = contents.dense if layout is None else layout.gather(contents.dense)
    parameter: Any = layer.parameter
    if reuses:
        rebind(parameter, data)
    else:
        parameter = nn.Parameter(data, parameter.requires_grad)
    weight = layout and Weight(layout)
    for (_, module, name), mask in zip(layer.sites, contents.masks):
        if name in modules.held_by(module):
            modules.remove(module, name, parameter)
        elif mask:
            mask.remove(module, name)
        if weight:
            modules.install(module, name, modules.Held(weight, mask), parameter)
        elif mask:
            mask.apply(module, name, contents.kept)
    return True


def is_sparse(layer: Layer) -> bool:
    return any(name in modules.held_by(module) for _, module, name in layer.sites)


def layouts_of(model: nn.Module) -> dict[str, Layout]:
    """By the first name of each sparse weight."""
    firsts = (layer.sites[0] for layer in layers_of(model))
    held = ((site, modules.held_by(site.module).get(site.name)) for site in firsts)
    return {str(site): each.weight.layout for site, each in held if each}


def arrange(
    model: nn.Module, layouts: Mapping[str, Layout], reuses: bool = False
) -> list[weakref.ref[torch.Tensor]]:
    """Store exactly the named weights in these layouts. What lies outside them is dropped."""
    layers = {str(layer.sites[0]): layer for layer in layers_of(model)}
    for name, layout in layouts.items():
        if name not in layers or layers[name].shape != layout.shape:
            raise ValueError(f"the model has no weight `{name}` of shape {layout.shape}")
    own, replaced = layouts_of(model), []
    for name in own.keys() | layouts.keys():
        if name in own and name in layouts and own[name].matches(layouts[name]):
            continue
        if obstacle := (contents := layers[name].contents()).obstacle:
            raise ValueError(f"`{name}` cannot be sparse, since {obstacle}")
        store(layers[name], layouts.get(name), contents, reuses)
        replaced.append(weakref.ref(layers[name].parameter))
    vars(model)[MARK] = True
    return replaced
