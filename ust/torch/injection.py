"""`inject` and `eject`: a model's pruned weights to sparse ones, in place, and back."""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from ust.formats.format import TensorFormat, as_format
from ust.planner.candidates import Candidate

from . import choice, discovery
from .arrangement import MARK, is_sparse, store
from .inventory import Contents, Layer, layers_of
from .layouts import Layout
from .optimisers import warn_of_optimisers
from .report import LayerReport, Report
from .transactions import settle, transaction

T = TypeVar("T")
Format: TypeAlias = TensorFormat | str | None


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
    with transaction(model):
        for layer in _tracked(layers, "Converting", shows):
            decision, contents = decisions[layer], layer.contents()
            layout = decision.candidate and _layout(layer, contents, decision.candidate)
            reports.append(_report(layer, contents, decision, layout))
            if store(layer, layout, contents):
                replaced.append(weakref.ref(layer.parameter))
        settle(model)
        discovery.run(model, inputs)  # which also binds the programs that the example needs
        vars(model)[MARK] = True
    return Report(reports), replaced


def eject(model: nn.Module) -> None:
    """Make every sparse weight an ordinary dense parameter again, under its mask if it had one."""
    layers, replaced = layers_of(model), []
    with torch.inference_mode(False), transaction(model):
        while layers:
            if is_sparse(layers[-1]) and store(layers[-1], None, layers[-1].contents()):
                replaced.append(weakref.ref(layers[-1].parameter))
            layers.pop()
        vars(model).pop(MARK, None)
    warn_of_optimisers(replaced)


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
        n, reason, before, after = choice.choose(alike, kind, candidates, is_forced)
        chosen = None if n is None else candidates[n]
        decisions |= dict.fromkeys(alike, _Decision(chosen, reason, before, after))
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
    site = min(layer.sites, key=lambda site: isinstance(site.module, nn.Embedding))
    return LayerReport(
        str(site),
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
