"""`prune`, against torch's own pruning."""

import copy

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402
from torch_support import (  # noqa: E402
    X,
    assert_close,
    injected,
    masked,
    perceptron,
)

import ust.torch  # noqa: E402


def test_prune_by_layer_and_globally():
    model = perceptron(amount=0)
    model[2].weight.data *= 3
    weights = [model[n].weight.detach().clone() for n in (0, 2)]
    for globally in (False, True):
        ours, theirs = copy.deepcopy(model), copy.deepcopy(model)
        ust.torch.prune(ours, 0.6, globally=globally)
        for group in [(0, 2)] if globally else [(0,), (2,)]:
            named = [(theirs[n], "weight") for n in group]
            prune.global_unstructured(named, prune.L1Unstructured, amount=0.6)
        assert all(torch.equal(ours[n].weight, theirs[n].weight) for n in (0, 2))
    ust.torch.prune(model, 1, where=lambda layer: layer.bias is None)
    assert torch.equal(model[0].weight, weights[0]) and not model[2].weight.any()


def test_prune_n_of_m_and_blocks():
    layer = nn.Linear(6, 2)
    weight = torch.tensor([[1.0, -4, 3, 2, 5, 6], [8, 1, 2, -7, 3, 3]])
    layer.weight.data = weight.clone()
    ust.torch.prune(layer, n_of_m=(1, 4))
    assert layer.weight[0].tolist() == [0, -4, 0, 0, 0, 6]
    layer.weight.data = weight.clone()
    ust.torch.prune(layer, 0.5, block=(2, 4))
    assert layer.weight.tolist() == [[0, 0, 0, 0, 5, 6], [0, 0, 0, 0, 3, 3]]


@pytest.mark.parametrize("how", ["prune", "parametrisation"])
def test_pruning_further(how):
    layer, dense = injected(masked(how)[0], X)
    for each in (layer, dense):
        ust.torch.prune(each, 0.95)
    assert layer.weight_values.numel() == 11
    assert_close(layer.state_dict(), dense.state_dict(), 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amount": 90},
        {"n_of_m": (5, 4)},
        {"amount": 0.5, "n_of_m": (2, 4)},
        {"amount": 0.5, "block": (0, 1)},
    ],
)
def test_prune_refuses(options):
    with pytest.raises(ValueError):
        ust.torch.prune(perceptron(), **options)
