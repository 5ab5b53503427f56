"""`inject` and `eject`: which weights become sparse, and that outputs stay the same."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402
from torch_support import (  # noqa: E402
    Masking,
    X,
    assert_close,
    injected,
    is_sparse,
    masked,
    only_kernels,
    perceptron,
)

import ust.torch  # noqa: E402
from ust.torch import choice  # noqa: E402


@pytest.fixture
def clock(monkeypatch):
    """Made-up times in place of measured ones: a function of whether it is sparse and the batch."""
    times = {"of": lambda sparse, batch: 1 if sparse else 3}
    asked = []

    def time(self, use, entrants):
        asked.append(use)
        return {n: times["of"](n is not None, use.shape[0]) for n in entrants}

    monkeypatch.setattr(choice._Race, "_time", time)
    monkeypatch.setattr(choice.trials, "remembered", lambda name, key, decide: (decide(), False))
    times["asked"] = asked
    return times


def test_the_dense_weight_is_freed():
    model = perceptron()
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        report = ust.torch.inject(model, (X,), format="csr")
        assert weight() is None
    finally:
        gc.enable()
    assert report["0"].bytes_before == 24 * 40 * 4 > 2 * report["0"].bytes_after
    assert sum(each.numel() for each in model.parameters()) == 192 + 40 + 96


def test_measured_choices_are_remembered(monkeypatch):
    first = ust.torch.inject(perceptron(), X)
    assert all(layer.seconds_before > 0 for layer in first.layers)
    monkeypatch.setattr(choice, "_Race", None)
    assert ust.torch.inject(perceptron(seed=1), X) == first


def test_pruning_gains_or_is_left_dense_with_the_reason(clock):
    torch.manual_seed(0)
    for amount in (0.95, 0.3):
        model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(64, 64))
        ust.torch.prune(model, amount)
        report = ust.torch.inject(model, torch.randn(2, 16, 4, 4))
        for layer in report.layers:
            assert layer.sparsity == pytest.approx(amount, abs=0.01)
            if amount == 0.95:
                assert layer.bytes_after < layer.bytes_before / 5
                assert layer.seconds_after < layer.seconds_before
            else:
                assert (layer.format, layer.reason) == (None, "under 40% of it is zero")
            assert layer.name in str(report) and layer.reason in str(report)


@pytest.mark.parametrize("losing", [1, 5, 16, 256])
def test_a_format_must_not_lose_at_any_size(clock, losing):
    clock["of"] = lambda sparse, batch: 2 if not sparse else 3 if batch == losing else 1
    model = perceptron()
    report = ust.torch.inject(model, X)
    assert not is_sparse(model[0]) and "dense wins" in report["0.weight"].reason


def test_equal_layers_are_measured_once(clock):
    model = nn.Sequential(*(nn.Linear(24, 24) for _ in range(4)))
    ust.torch.prune(model, 0.9)
    ust.torch.inject(model, X)
    assert len(clock["asked"]) == 4 and all(map(is_sparse, model))


def test_format_by_a_function_and_again(clock, capsys):
    model = perceptron()
    expected = model(X)
    report = ust.torch.inject(
        model, X, lambda layer: "csc" if layer.bias is None else "dense", progress=True
    )
    assert [layer.format for layer in report.layers] == [None, ust.TensorFormat("csc")]
    assert "Measuring" in capsys.readouterr().err
    ust.torch.inject(model, X, lambda layer: "dense" if layer.bias is None else None)
    assert [is_sparse(model[n]) for n in (0, 2)] == [True, False]
    assert_close(model(X), expected)


@pytest.mark.parametrize("cause", ["format", "inputs", "sparse weights"])
def test_a_failure_leaves_the_model_as_it_was(cause):
    model = perceptron()
    prune.identity(model[0], "weight")
    parametrize.register_parametrization(model[2], "weight", Masking(model[2].weight != 0))
    before = [(type(each), dict(vars(each))) for each in model.modules()]
    parameters, expected = list(model.parameters()), model(X)
    before[1][1]["weight"] = model[0].weight

    def refuse(module, inputs):
        if cause == "sparse weights" and is_sparse(module):
            raise KeyboardInterrupt

    format = "structured(1, 8)" if cause == "format" else "csr"
    errors = {"format": ValueError, "inputs": RuntimeError, "sparse weights": KeyboardInterrupt}
    with model[2].register_forward_pre_hook(refuse), pytest.raises(errors[cause]):
        ust.torch.inject(model, X.T if cause == "inputs" else X, format=format)
    for module, (kind, attributes) in zip(model.modules(), before, strict=True):
        assert type(module) is kind and vars(module).keys() == attributes.keys()
        assert all(value is attributes[name] for name, value in vars(module).items())
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert torch.equal(model(X), expected)


def test_watching_the_model_leaves_no_trace():
    model = nn.Sequential(perceptron(), nn.BatchNorm1d(12), nn.Dropout())
    random = torch.get_rng_state()
    ust.torch.inject(model, X, format="csr")
    assert model[1].num_batches_tracked == 0 and all(each.training for each in model.modules())
    assert torch.equal(torch.get_rng_state(), random)


def test_an_earlier_optimiser_is_warned_of():
    model = perceptron()
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(UserWarning, match="make a new one"):
        ust.torch.inject(model, X, format="csr")
    del optimiser


# Masks and ties


@pytest.mark.parametrize("how", ["prune", "parametrisation"])
def test_masks_become_the_pattern(how):
    layer, mask = masked(how)
    layer, dense = injected(layer, X)
    assert layer.weight_values.numel() == mask.sum() and not list(layer.buffers())
    assert_close(layer(X), dense(X))
    state = copy.deepcopy(layer.state_dict())
    assert list(state) == list(dense.state_dict())
    other, other_mask = masked(how, seed=1)
    expected = other(X)
    layer.load_state_dict(other.state_dict())
    assert layer.weight_values.numel() == other_mask.sum()
    assert_close(layer(X), expected)
    other.load_state_dict(state)
    assert_close(other(X), dense(X))
    ust.torch.eject(layer)
    assert list(layer.state_dict()) == list(state)
    assert_close(layer(X), expected)


def test_other_parametrisations_stay_dense():
    model = perceptron()
    parametrizations.weight_norm(model[0])
    expected = model(X)
    report = ust.torch.inject(model, X, format="csr")
    assert report["0"].reason == "it is computed by more than a mask" and is_sparse(model[2])
    assert_close(model(X), expected)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(24, 24), nn.Linear(24, 24)
        self.second.weight = self.first.weight
        self.own, self.scaled = (nn.Parameter(torch.randn(7, 24)) for _ in range(2))

    def forward(self, x):
        x = self.second(self.first(x)) @ self.first.weight
        return functional.linear(x, self.own.to(x.dtype)) + x @ (2 * self.scaled).T


def test_ties_and_bare_parameters(monkeypatch):
    model = Tied()
    for each in model.parameters():
        each.data *= torch.rand_like(each) < 0.3
    dense = copy.deepcopy(model)
    report = ust.torch.inject(model, {"x": X}, format="csr")
    assert [layer.name for layer in report.layers] == ["own", "first.weight"]
    for each in (model, copy.deepcopy(model)):
        assert each.first.weight is each.second.weight
        assert each.first.weight_values is each.second.weight_values
    state = model.state_dict()
    assert state["first.weight"].data_ptr() == state["second.weight"].data_ptr()
    with only_kernels(monkeypatch):
        assert_close(model(X), dense(X))
    ust.torch.eject(model)
    assert model.first.weight is model.second.weight and type(model.first) is nn.Linear
    assert type(model.own) is nn.Parameter and vars(model).keys() == vars(dense).keys()
    assert_close(model.state_dict(), dense.state_dict(), 0)


def test_a_weight_that_is_read_in_other_ways_stays_dense():
    model = perceptron()
    model[0].register_forward_hook(lambda layer, _, out: out / layer.weight.norm())
    report = ust.torch.inject(model, X, format="csr")
    assert report["0"].reason == "the model also reads it with `norm`"


@pytest.mark.parametrize(
    "alias", [lambda w: [w], lambda w: w.T, lambda w: nn.Buffer(w.data[3:]), nn.Parameter]
)
def test_a_weight_whose_memory_is_shared_stays_dense(alias):
    model = perceptron()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())  # neighbours share nothing
    model.other = alias(model[0].weight)
    report = ust.torch.inject(model, X, format="csr")
    assert report["0"].reason == "it shares its memory with `other`" and is_sparse(model[2])
