"""Single injected layers, against the faster of the eager layer and torch CSR, for sweep.py."""

import copy
import math
from collections.abc import Iterator
from functools import partial

import peers
from torch import nn
from torch.nn import functional

import ust.torch
from ust.timing import Call, race

torch = peers.load_torch()

MOST_ELEMENTS = 2**26  # of a dense weight: more entries make it denser
EXAMPLE_TOKENS = 32


def cases(entries: int) -> Iterator[tuple[str, dict[str, Call]]]:
    """On weights with about that many nonzeros. Each is injected once, and measured."""
    torch.manual_seed(entries)
    densities = {max(share, entries / MOST_ELEMENTS) for share in (0.4, 0.1, 0.02)}
    usual = max(0.1, entries / MOST_ELEMENTS)
    for density in sorted(densities, reverse=True):
        yield from linear_cases(entries, density, is_varied=density == usual)
    yield from half_cases(entries, usual)
    yield from convolution_cases(entries, usual)


def linear_cases(entries: int, density: float, is_varied: bool):
    side = round(math.sqrt(entries / density))
    dense, sparse = pair(nn.Linear(side, side), density, torch.randn(EXAMPLE_TOKENS, side))
    name = f"Linear, {1 - density:.0%} zeros"
    for tokens in (1, 4, 32, 128):
        yield f"{name}, {tokens} tokens", linear_calls(dense, sparse, torch.randn(tokens, side))
    if not is_varied:
        return
    yield f"{name}, transposed input", linear_calls(dense, sparse, torch.randn(side, 32).T)
    yield f"{name}, strided input", linear_calls(dense, sparse, torch.randn(32, 2 * side)[:, ::2])
    for tokens in (1, 128):
        calls = training_calls(dense, sparse, torch.randn(tokens, side, requires_grad=True))
        yield f"{name}, {tokens} tokens, with backward", calls


def half_cases(entries: int, density: float):
    """On small integers, whose sums are exact in any order."""
    side = round(math.sqrt(entries / density))
    layer = nn.Linear(side, side, dtype=torch.bfloat16)
    for each in layer.parameters():
        each.data.sign_()
    x = torch.randint(-1, 2, (128, side), dtype=torch.bfloat16)
    dense, sparse = pair(layer, density, x[:EXAMPLE_TOKENS])
    for tokens in (1, 128):
        calls = linear_calls(dense, sparse, x[:tokens])
        widened = {who: lambda call=call: call().float() for who, call in calls.items()}
        yield f"Linear, {1 - density:.0%} zeros, {tokens} tokens, bfloat16", widened


def convolution_cases(entries: int, density: float):
    channels = round(math.sqrt(entries / density / 9))
    side = 7 if channels > 1024 else 14 if channels > 128 else 28
    x = torch.randn(1, channels, side, side)
    dense, sparse = pair(nn.Conv2d(channels, channels, 3, padding=1), density, x)
    matrix = as_csr(dense.weight.flatten(1))

    def by_csr(x):
        patches = functional.unfold(x, 3, padding=1)
        products = [torch.addmm(dense.bias[:, None], matrix, each) for each in patches]
        return torch.stack(products).view(x.shape)

    name = f"Conv2d, {1 - density:.0%} zeros"
    inputs = {
        "1 image": x,
        "4 images": torch.randn(4, *x.shape[1:]),
        "channels last": x.contiguous(memory_format=torch.channels_last),
    }
    for kind, images in inputs.items():
        yield f"{name}, {kind}", against([dense, by_csr], sparse, images)
    steps = [partial(step, each, each.parameters) for each in trainable(dense, sparse)]
    yield f"{name}, with backward", against(steps[:1], steps[1], x.clone().requires_grad_())


def pair(layer: nn.Module, density: float, example) -> tuple[nn.Module, nn.Module]:
    """The pruned layer, and an injected copy."""
    layer.requires_grad_(False).weight.mul_(torch.rand(layer.weight.shape) < density)
    ust.torch.inject(sparse := copy.deepcopy(layer), example, progress=False)
    return layer, sparse


def as_csr(weight):
    """With 32-bit indices, which torch would otherwise make in every call."""
    csr = weight.detach().to_sparse_csr()
    indices = csr.crow_indices().int(), csr.col_indices().int()
    return torch.sparse_csr_tensor(*indices, csr.values(), csr.shape)


def fastest(ways: list, x):
    times = race({n: partial(way, x) for n, way in enumerate(ways)}, rounds=1)
    return ways[min(times, key=times.get)]


def against(ways: list, ours, x) -> dict[str, Call]:
    return {"peer": partial(fastest(ways, x), x), "ust": partial(ours, x)}


def csr_ways(layer: nn.Linear, tokens: int) -> list:
    """torch's ways to multiply a matrix of tokens by the layer's weight in CSR."""
    matrix, bias = as_csr(layer.weight), None if layer.bias is None else layer.bias.detach()
    column = torch.zeros(len(matrix), 1) if bias is None else bias[:, None]
    ways = [
        lambda x: functional.linear(x, matrix, bias),
        lambda x: torch.addmm(column, matrix, x.T.contiguous()).T.contiguous(),
    ]
    if tokens == 1 and bias is None:  # its caller reshapes the result anyway
        ways.append(lambda x: torch.mv(matrix, x[0]))
    elif tokens == 1:
        ways.append(lambda x: torch.addmv(bias, matrix, x[0])[None])
    return ways


class Calling(nn.Module):
    """A peer is a module too, as it would be in a model."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


def linear_calls(dense: nn.Linear, sparse: nn.Module, x) -> dict[str, Call]:
    """torch has no CSR product in bfloat16 on a CPU."""
    ways = csr_ways(dense, len(x)) if x.dtype == torch.float32 else []
    return against([dense, *map(Calling, ways)], sparse, x)


def trainable(*layers: nn.Module) -> list[nn.Module]:
    return [copy.deepcopy(layer).requires_grad_() for layer in layers]


def step(layer, parameters, x):
    """It computes every gradient, and returns the input's."""
    with torch.enable_grad():
        out = layer(x)
    return torch.autograd.grad(out, [x, *parameters()], out.detach())[0]


def training_calls(dense: nn.Linear, sparse: nn.Module, x) -> dict[str, Call]:
    dense, sparse = trainable(dense, sparse)
    eager, ours = (partial(step, each, each.parameters) for each in (dense, sparse))
    matrix = as_csr(dense.weight).requires_grad_()
    layer = Calling(lambda x: torch.sparse.mm(matrix, x.T).T + dense.bias)
    return against([eager, partial(step, layer, lambda: [matrix, dense.bias])], ours, x)
