"""Choosing how to store a weight, by timing its own products against the dense ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import cycle
from typing import NamedTuple

import torch
from torch.nn import functional

from ust.planner.candidates import Candidate, layer_candidates

from .. import trials
from ..interop.torch_dense import library_of
from . import operators
from .inventory import Contents, Layer, Use
from .layouts import Layout
from .uses import Product

LEAST_SPARSITY = 0.4  # below it, indices take up what the zeros free
_OTHER_TOKENS = (1, 16, 256)  # at which a linear layer must not lose either
_OTHERS_SHARE = 0.3  # of a candidate's score
_WORTHWHILE = 1.1  # times as fast as dense, on the example
_TOLERATED = 1.02  # times as slow as dense, at other sizes
_CONTENDER = 1.4  # times the best time on the example, within which other sizes are timed
_ROUNDS = 3
_TURN = {"warm_up": 0.001, "timed": 0.002}
_MOST_LAYERS, _MOST_BYTES = 8, 2**26  # that take turns
_MOST_ELEMENTS = 2**22  # of an input that is timed; a larger batch takes proportionally longer


class Choice(NamedTuple):
    candidate: int | None  # None for dense
    reason: str
    seconds_before: float
    seconds_after: float


def candidates_for(layer: Layer, kept: torch.Tensor) -> list[Candidate]:
    """Those that have a slot for each entry and no more, so that nothing else can be trained."""
    matrix = kept.T if layer.flipped else kept.flatten(1)
    return list(layer_candidates(matrix.cpu().numpy(), layer.parameter.is_cuda))


def kind_of(layer: Layer, kept: torch.Tensor, candidates: Sequence[Candidate]) -> Hashable:
    """Equal for layers that one measurement serves."""
    density = round(4 * math.log2(max(int(kept.count_nonzero()), 1) / kept.numel()))
    uses = tuple(layer.uses.items())
    return layer.shape, layer.parameter.dtype, density, uses, tuple(map(str, candidates))


def choose(
    layers: Sequence[Layer], kind: Hashable, candidates: Sequence[Candidate], forced: bool
) -> Choice:
    """For layers of one kind. The answer is remembered on disk."""
    device = layers[0].parameter.device
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    machine = trials.machine(library_of(layers[0].parameter).device), torch.get_num_threads()
    key = kind, forced, machine, autocast, torch.__version__

    @torch.no_grad()
    def measure() -> Choice:
        return _Race(layers, candidates).decide(forced)

    return Choice(*trials.remembered("a layer's format", key, measure)[0])


class _Race:
    """Several layers take turns, since one alone would stay in cache, branches and all."""

    def __init__(self, layers: Sequence[Layer], candidates: Sequence[Candidate]) -> None:
        nbytes = math.prod(layers[0].shape) * layers[0].parameter.element_size()
        count = max(1, min(_MOST_LAYERS, _MOST_BYTES // nbytes))
        self.layer, contents = layers[0], [layer.contents() for layer in layers[:count]]
        self.dense = [each.dense for each in contents]
        self.sparse = [
            [self._stored(each, candidate) for each in contents] for candidate in candidates
        ]

    def decide(self, forced: bool) -> Choice:
        everyone = [None, *range(len(self.sparse))]
        example = dict.fromkeys(everyone, 0.0)
        for use, count in self.layer.uses.items():
            for n, seconds in self._time(use, everyone).items():
                example[n] += count * seconds
        dense = example.pop(None)
        if forced:
            return Choice(0, "it was asked for", dense, example[0])
        best = min(example.values())
        if dense < _WORTHWHILE * best:
            return Choice(
                None, f"dense wins: the best format ran at {dense / best:.2f}x", dense, dense
            )
        limit = min(_CONTENDER * best, dense / _WORTHWHILE)
        scores = {n: math.log(seconds) for n, seconds in example.items() if seconds <= limit}
        for tokens, use in self._other_sizes().items():
            times = self._time(use, [None, *scores])
            share = _OTHERS_SHARE / (1 - _OTHERS_SHARE) / len(_OTHER_TOKENS)
            speed = times[None] / min(times[n] for n in scores)
            scores = {
                n: score + share * math.log(times[n])
                for n, score in scores.items()
                if times[n] <= _TOLERATED * times[None]
            }
            if not scores:
                reason = f"dense wins on a batch of {tokens}: the best format ran at {speed:.2f}x"
                return Choice(None, reason, dense, dense)
        n = min(scores, key=scores.__getitem__)
        return Choice(n, f"{dense / example[n]:.1f}x as fast as dense", dense, example[n])

    def _stored(self, contents: Contents, candidate: Candidate) -> tuple[Layout, torch.Tensor]:
        layout = Layout.of(contents.kept, candidate, self.layer.flipped)
        return layout, contents.dense.new_ones(layout.count)  # time does not depend on values

    def _other_sizes(self) -> dict[int, Use]:
        use = next(iter(self.layer.uses))
        sizes = _OTHER_TOKENS if use.window is None else ()
        return {tokens: use._replace(shape=(tokens, use.shape[-1])) for tokens in sizes}

    def _time(self, use: Use, entrants: Sequence[int | None]) -> dict[int | None, float]:
        """Other work on the machine only ever adds time, so each keeps its least."""
        product, scale = self._product(use)
        calls = {n: self._call(n, use, product) for n in entrants}
        for call in calls.values():
            for _ in self.dense:  # the first call binds a program, and may compile
                call()
        library = library_of(product.x)
        rounds = [
            {n: trials.turn(call, library, **_TURN) for n, call in calls.items()}
            for _ in range(_ROUNDS)
        ]
        return {n: scale * min(times[n] for times in rounds) for n in entrants}

    def _product(self, use: Use) -> tuple[Product, float]:
        """Operands like the example's, and how many times as many there were."""
        shape = use.shape if use.window else (math.prod(use.shape[:-1]), use.shape[-1])
        batch, *rest = (1, *shape) if len(shape) == 3 else shape
        timed = max(1, min(batch, _MOST_ELEMENTS // max(math.prod(rest), 1)))
        x = torch.ones(timed, *rest, dtype=use.dtype, device=self.dense[0].device)
        x = x.contiguous(memory_format=torch.channels_last) if use.channels_last else x
        weight = use.part.of(self.dense[0])
        bias = weight.new_ones(weight.shape[use.across]) if use.has_bias else None
        return Product(x, None, bias, use.across, use.window), max(batch, 1) / timed

    def _call(self, n: int | None, use: Use, product: Product) -> Callable[[], object]:
        if n is not None:
            stored = cycle(self.sparse[n])
            return lambda: operators.multiply(*next(stored), use.part, product)
        x, _, bias, across, window = product
        weights = cycle(
            [use.part.of(each).T if across else use.part.of(each) for each in self.dense]
        )
        if window is None:
            return lambda: functional.linear(x, next(weights), bias)
        options = window._asdict()
        return lambda: functional.conv2d(x, next(weights), bias, **options)
