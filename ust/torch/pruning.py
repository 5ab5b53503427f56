"""Pruning by magnitude."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from . import masks, modules
from .inventory import Layer, layers_of


def prune(
    model: nn.Module,
    amount: float | None = None,
    *,
    globally: bool = False,
    n_of_m: tuple[int, int] | None = None,
    block: tuple[int, int] = (1, 1),
    where: Callable[[nn.Module], bool] | None = None,
) -> None:
    """Set the smallest weights of the linear, attention and convolution layers to zero, in place.

    `amount` is the share that goes: of each layer or, `globally`, of them all. With `block`, whole
    blocks of so many outputs by so many inputs go. `n_of_m` keeps n of every m neighbouring inputs
    instead. `where` picks modules. A weight that is tied to an embedding is left as it is.
    """
    _check(amount, globally, n_of_m, block)
    layers = [
        layer
        for layer in layers_of(model)
        if all(_is_prunable(module, name) for _, module, name in layer.sites)
        and (where is None or where(layer.sites[0].module))
    ]
    for layer in layers:
        if obstacle := layer.contents().obstacle:
            raise ValueError(
                f"`{layer.sites[0]}` cannot be pruned: {obstacle}; leave it out with `where`"
            )
    with torch.no_grad():
        if n_of_m is not None:
            for layer in layers:
                _keep(layer, _largest_of_each(_magnitudes(layer), *n_of_m))
            return
        assert amount is not None
        for group in [layers] if globally and layers else ([layer] for layer in layers):
            _prune_together(group, amount, block)


def _prune_together(layers: list[Layer], amount: float, block: tuple[int, int]) -> None:
    scores = [_block_means(_magnitudes(layer), block) for layer in layers]
    kept = _largest(torch.cat([each.flatten().cpu() for each in scores]), amount)
    shares = kept.split_with_sizes([each.numel() for each in scores])
    for layer, score, share in zip(layers, scores, shares):
        blocks = share.view(score.shape).to(score.device)
        _keep(layer, blocks.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1))


def _check(
    amount: float | None, globally: bool, n_of_m: tuple[int, int] | None, block: tuple[int, int]
) -> None:
    if n_of_m is None and (amount is None or not 0 <= amount <= 1):
        raise ValueError(f"amount is a share from 0 to 1, not {amount!r}; or pass n_of_m=(2, 4)")
    if n_of_m is not None and (amount is not None or globally or block != (1, 1)):
        raise ValueError("n_of_m settles how much goes, so it takes no amount, globally or block")
    for name, pair in (("n_of_m", n_of_m or (1, 1)), ("block", block)):
        if len(pair) != 2 or not all(isinstance(size, int) and size > 0 for size in pair):
            raise ValueError(f"{name} is a pair of positive integers, not {pair!r}")
    if n_of_m is not None and n_of_m[0] > n_of_m[1]:
        raise ValueError(f"n_of_m={n_of_m} would keep more than there are")


def _is_prunable(module: nn.Module, name: str) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return name.endswith("proj_weight")
    return name == "weight" and (isinstance(module, nn.Linear | nn.Conv2d) or _is_flipped(module))


def _is_flipped(module: nn.Module) -> bool:
    """Hugging Face's `Conv1D` is a linear layer with a row for each input."""
    return any(each.__name__ == "Conv1D" for each in type(module).__mro__)


def _magnitudes(layer: Layer) -> torch.Tensor:
    """With a row for each output."""
    magnitudes = layer.contents().dense.abs().flatten(1).float()
    return magnitudes.T if _is_flipped(layer.sites[0].module) else magnitudes


def _block_means(magnitudes: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    if block == (1, 1):
        return magnitudes
    fitted = [min(size, extent) for size, extent in zip(block, magnitudes.shape)]
    return functional.avg_pool2d(magnitudes[None], fitted, ceil_mode=True)[0]


def _largest(scores: torch.Tensor, amount: float) -> torch.Tensor:
    """All but a share of the scores. Among equals, the earlier go first."""
    count = round(amount * len(scores))
    if not count:
        return torch.ones_like(scores, dtype=torch.bool)
    scores = scores.nan_to_num(torch.inf)
    threshold = scores.kthvalue(count).values
    kept = scores >= threshold
    kept[(scores == threshold).nonzero()[: count - int((~kept).sum()), 0]] = False
    return kept


def _largest_of_each(magnitudes: torch.Tensor, n: int, m: int) -> torch.Tensor:
    padded = functional.pad(magnitudes, (0, -magnitudes.shape[1] % m), value=-1)
    groups = padded.reshape(len(padded), -1, m)
    kept = torch.zeros_like(groups, dtype=torch.bool)
    return kept.scatter_(2, groups.topk(n).indices, True).flatten(1)


def _keep(layer: Layer, kept: torch.Tensor) -> None:
    """`kept` has a row for each output, and may reach past the weight's edges."""
    (_, module, name), contents = layer.sites[0], layer.contents()
    rows, columns = contents.dense.flatten(1).shape
    kept = (kept.T if _is_flipped(module) else kept)[:rows, :columns].reshape(layer.shape)
    if held := modules.held_by(module).get(name):
        held.weight.adopt(layer.parameter, kept & contents.kept)
        layer.parameter.copy_(held.weight.layout.gather(contents.dense))
        return
    layer.parameter.masked_fill_(~kept, 0)
    for _, module, name in layer.sites:
        if name in masks.masked_names(module):
            masks.narrow(module, name, kept)
