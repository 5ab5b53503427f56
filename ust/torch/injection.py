"""`inject` and `eject`: a model's pruned weights to sparse ones, in place, and back."""

from __future__ import annotations

import gc
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from ust.formats.format import TensorFormat, as_format
from ust.planner.candidates import Candidate

from . import choice, discovery, modules
from .discovery import Contents, Layer
from .layouts import Layout
from .report import LayerReport, Report
from .weights import Weight, rebind

T = TypeVar("T")
Format: TypeAlias = TensorFormat | str | None
MARK = "_was_injected"  # on a model, even if every layer stayed dense


class _Decision(NamedTuple):
    candidate: Candidate | None  # None for dense
    reason: str
    seconds_before: float | None = None
    seconds_after: float | None = None


def inject(
    model: nn.Module,
    example_inputs: Any,
    format: Format | Callable[[nn.Module], Format] = None,
    progress: bool | None = None,
) -> Report:
    """Store the model's pruned weights in whatever is measured fastest on inputs like these.

    `example_inputs` is a tuple of arguments, a mapping of keywords, or one tensor. `format` forces
    a format, or is a function from a module to one: "dense" leaves it alone, and None measures.
    Progress is shown on a terminal by default. If anything fails, the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"inject takes a torch.nn.Module, not {type(model).__name__}")
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise ValueError("inject the model first, and then wrap it in DistributedDataParallel")
    shows = sys.stderr is not None and sys.stderr.isatty() if progress is None else progress
    with torch.inference_mode(False):
        report, replaced = _inject(model, example_inputs, format, shows)
    warn_of_optimisers(replaced)
    return report


def _inject(
    model: nn.Module, inputs: Any, format: Format | Callable[[nn.Module], Format], shows: bool
) -> tuple[Report, list[weakref.ref[torch.Tensor]]]:
    layers = discovery.discover(model, inputs)
    decisions = _decide(layers, format, shows)
    reports, replaced = [], []
    with modules.transaction(model):
        for layer in _tracked(layers, "Converting", shows):
            decision, contents = decisions[layer], layer.contents()
            layout = decision.candidate and _layout(layer, contents, decision.candidate)
            reports.append(_report(layer, contents, decision, layout))
            if store(layer, layout, contents):
                replaced.append(weakref.ref(layer.parameter))
        modules.settle(model)
        discovery.run(model, inputs)  # which also binds the programs that the example needs
        vars(model)[MARK] = True
    return Report(reports), replaced


def eject(model: nn.Module) -> None:
    """Make every sparse weight an ordinary dense parameter again, under its mask if it had one."""
    layers, replaced = discovery.layers_of(model), []
    with torch.inference_mode(False), modules.transaction(model):
        while layers:
            if _is_sparse(layers[-1]) and store(layers[-1], None, layers[-1].contents()):
                replaced.append(weakref.ref(layers[-1].parameter))
            layers.pop()
        vars(model).pop(MARK, None)
    warn_of_optimisers(replaced)


def store(layer: Layer, layout: Layout | None, contents: Contents, reuses: bool = False) -> bool:
    """Keep a weight in a layout, or dense, in all its modules. False if there is nothing to do."""
    if layout is None and not _is_sparse(layer):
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


def _is_sparse(layer: Layer) -> bool:
    return any(name in modules.held_by(module) for _, module, name in layer.sites)


def _decide(
    layers: Sequence[Layer], format: Format | Callable[[nn.Module], Format], shows: bool
) -> dict[Layer, _Decision]:
    decisions: dict[Layer, _Decision] = {}
    kinds: dict[tuple[Hashable, tuple[Candidate, ...], bool], list[Layer]] = defaultdict(list)
    for layer in layers:
        asked = format(layer.sites[0].module) if callable(format) else format
        forced = None if asked is None else as_format(asked, 2)
        if forced is not None and not forced.is_sparse:
            decisions[layer] = _Decision(None, "it was asked for")
            continue
        contents = layer.contents()
        if obstacle := layer.obstacle or contents.obstacle:
            decisions[layer] = _Decision(None, obstacle)
        elif forced is None and _sparsity(contents) < choice.LEAST_SPARSITY:
            decisions[layer] = _Decision(None, f"under {choice.LEAST_SPARSITY:.0%} of it is zero")
        else:
            if forced is not None:  # so that a refusal names the layer, and comes before any timing
                _layout(layer, contents, Candidate(forced))
            found = [Candidate(forced)] if forced else choice.candidates_for(layer, contents.kept)
            kind = choice.kind_of(layer, contents.kept, found)
            kinds[kind, tuple(found), forced is not None].append(layer)
    for (kind, candidates, is_forced), alike in _tracked(list(kinds.items()), "Measuring", shows):
        n, *rest = choice.choose(alike, kind, candidates, is_forced)
        decisions |= dict.fromkeys(alike, _Decision(None if n is None else candidates[n], *rest))  # type: ignore[arg-type]
    return decisions


def _layout(layer: Layer, contents: Contents, candidate: Candidate) -> Layout:
    try:
        return Layout.of(contents.kept, candidate, layer.flipped)
    except ValueError as error:
        raise ValueError(f"`{layer.sites[0]}` does not fit {candidate.format}: {error}") from None


def _sparsity(contents: Contents) -> float:
    return 1 - int(contents.kept.count_nonzero()) / max(contents.kept.numel(), 1)


def _report(
    layer: Layer, contents: Contents, decision: _Decision, layout: Layout | None
) -> LayerReport:
    before, itemsize = contents.dense.nbytes, contents.dense.element_size()
    return LayerReport(
        str(
            next(
                (site for site in layer.sites if not isinstance(site.module, nn.Embedding)),
                layer.sites[0],
            )
        ),
        layer.shape,
        _sparsity(contents),
        layout.format if layout else None,
        decision.reason,
        before,
        layout.index_bytes + layout.count * itemsize if layout else before,
        decision.seconds_before,
        decision.seconds_after,
    )


def _tracked(items: Sequence[T], description: str, shows: bool) -> Iterable[T]:
    if not shows:
        return items
    # Redrawn between items only, since a thread of its own would disturb the timings.
    return track(items, description, console=Console(stderr=True), auto_refresh=False)


def warn_of_optimisers(replaced: Sequence[weakref.ref[torch.Tensor]]) -> None:
    """One that was made earlier would silently train the old parameters."""
    living = {id(parameter) for each in replaced if (parameter := each()) is not None}
    objects = gc.get_objects() if living else ()
    optimisers = (each for each in objects if issubclass(type(each), torch.optim.Optimizer))
    groups = (group for each in optimisers for group in getattr(each, "param_groups", ()))
    if any(id(parameter) in living for group in groups for parameter in group["params"]):
        warnings.warn(
            "an optimiser holds weights that the model no longer uses; make a new one from "
            "`model.parameters()`",
            stacklevel=3,
        )


def layouts_of(model: nn.Module) -> dict[str, Layout]:
    """By the first name of each sparse weight."""
    firsts = (layer.sites[0] for layer in discovery.layers_of(model))
    held = ((site, modules.held_by(site.module).get(site.name)) for site in firsts)
    return {str(site): each.weight.layout for site, each in held if each}


def arrange(
    model: nn.Module, layouts: Mapping[str, Layout], reuses: bool = False
) -> list[weakref.ref[torch.Tensor]]:
    """Store exactly the named weights in these layouts. What lies outside them is dropped."""
    layers = {str(layer.sites[0]): layer for layer in discovery.layers_of(model)}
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
