"""`inject`, `eject` and `prune`: which weights become sparse, and that outputs stay the same."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402
from torch_support import (  # noqa: E402
    PANELS,
    X,
    assert_close,
    injected,
    is_sparse,
    only_kernels,
    perceptron,
)

import ust.torch  # noqa: E402
from ust.torch import choice  # noqa: E402

BY_LENGTH = "(i, j) -> (j / 8: dense, i: compressed(unordered), j % 8: compressed)"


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


@pytest.mark.parametrize(
    "format",
    ["csr", "csc", "coo", PANELS, BY_LENGTH, "bitmap", "bsr(4, 3)", "sell(4, 8)", "dia + csr"],
)
def test_any_format_serves_any_batch(format, monkeypatch, eager_threads):
    model, dense = injected(perceptron(), X, format)
    with torch.no_grad(), only_kernels(monkeypatch):
        for shape in [(24,), (0, 24), (2, 3, 24), (70, 24), (197, 24)]:
            x = torch.randn(shape)
            by_feature = x.movedim(-1, 0).contiguous().movedim(0, -1)
            assert_close([model(x), model(by_feature)], [dense(x)] * 2)


def test_new_batch_sizes_compile_little():
    model, dense = injected(perceptron(), X, PANELS)
    with torch.no_grad():
        for tokens in (1, 3, 12, 24, 33, 50, 100, 128):
            model(torch.randn(tokens, 24))
        before = ust.cache.info()
        for tokens in range(1, 300, 7):
            x = torch.randn(tokens, 24)
            assert_close(model(x), dense(x))
    after = ust.cache.info()
    assert (after.compiled, after.loaded) == (before.compiled, before.loaded)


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


class Masking(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


def masked(how, seed=0):
    torch.manual_seed(seed)
    layer = nn.Linear(24, 9)
    mask = torch.rand(9, 24) < 0.2
    layer.weight.data[tuple(mask.nonzero()[0])] = 0  # an entry all the same
    if how == "prune":
        prune.custom_from_mask(layer, "weight", mask)
        layer.weight = layer.weight.detach()
    else:
        parametrize.register_parametrization(layer, "weight", Masking(mask))
    return layer, mask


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


# Kinds of layer


@pytest.mark.parametrize("training", [False, True])
def test_a_weight_read_directly(training, monkeypatch):
    torch.manual_seed(0)
    model = nn.Transformer(24, 2, 1, 1, 32, dropout=0, batch_first=True).train(training)
    ust.torch.prune(model, 0.7)
    inputs = torch.randn(2, 5, 24), torch.randn(2, 3, 24)
    model, dense = injected(model, inputs)
    with torch.set_grad_enabled(training), only_kernels(monkeypatch) as calls:
        assert_close(model(*inputs), dense(*inputs))
    assert len(calls) == 4 + 7


def test_an_encoder_whose_first_layer_stays_dense():
    layer = nn.TransformerEncoderLayer(24, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    ust.torch.prune(model.layers[1], 0.7)
    x, padding = torch.randn(2, 5, 24), torch.arange(5) >= torch.tensor([[5], [3]])
    later = set(model.layers[1].modules())
    model, dense = injected(model, x, lambda module: "csr" if module in later else "dense")
    with torch.no_grad(), pytest.warns(UserWarning, match="nested"):
        found, expected = (each(x, src_key_padding_mask=padding) for each in (model, dense))
    assert_close(found[~padding], expected[~padding])
    ust.torch.eject(model)
    assert model.use_nested_tensor


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 1, "stride": 2, "bias": False},
        {"kernel_size": (2, 4), "padding": "same", "dilation": (3, 1)},
        {"kernel_size": 5, "stride": (2, 3), "padding": (2, 1), "padding_mode": "reflect"},
    ],
    ids=str,
)
def test_convolutions(options, monkeypatch, eager_threads):
    torch.manual_seed(0)
    layer = nn.Conv2d(5, 7, **options)
    ust.torch.prune(layer, 0.7)
    layer, dense = injected(layer, torch.randn(2, 5, 9, 11), PANELS)
    interleaved = torch.randn(2, 5, 9, 11).contiguous(memory_format=torch.channels_last)
    shapes = [(5, 9, 11), (0, 5, 9, 11), (2, 5, 41, 19), (1, 5, 5, 150)]
    with torch.no_grad(), only_kernels(monkeypatch):
        for x in [interleaved, *map(torch.randn, shapes)]:
            found, expected = layer(x), dense(x)
            assert_close(found, expected)
            assert found.is_contiguous() == expected.is_contiguous()
        for x in (torch.randn(1, 4, 9, 11), torch.randn(9, 11)):
            with pytest.raises(RuntimeError, match=r"shape|2D"):
                layer(x)
    x = interleaved.requires_grad_()
    assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (layer, dense)))
    for each in (layer, dense):
        each(x).square().sum().backward()
    assert_close(layer.weight.grad, dense.weight.grad * (dense.weight != 0), 1e-4)


def test_grouped_convolutions_stay_dense():
    layer = nn.Conv2d(4, 4, 3, groups=2)
    report = ust.torch.inject(layer, torch.randn(1, 4, 5, 5), format="csr")
    assert report["weight"].reason == "its convolution has groups"


def language_model(name):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    common = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    if name == "gpt2":
        config = transformers.GPT2Config(n_embd=24, n_layer=1, n_head=2, **common)
        return transformers.GPT2LMHeadModel(config).eval()
    config = transformers.T5Config(
        d_model=24, d_kv=12, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0, **common
    )
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_hugging_face_models(name, tmp_path, monkeypatch):
    model, tokens = language_model(name), torch.tensor([[3, 1, 4, 1, 5]])
    ust.torch.prune(model, 0.7)
    dense, inputs = copy.deepcopy(model), {"input_ids": tokens, "labels": tokens}
    report = ust.torch.inject(model, inputs, format="csr")
    assert "tied to the embedding" in report["lm_head"].reason
    assert sum(layer.format is None for layer in report.layers) == 1
    model.tie_weights()
    with only_kernels(monkeypatch):
        assert_close(model(**inputs).logits, dense(**inputs).logits)
        assert torch.equal(*(each.generate(tokens, max_new_tokens=4) for each in (model, dense)))
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    assert_close(again(**inputs).logits, dense(**inputs).logits)


# Pruning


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
