"""Each kind of layer, injected, gives what it gave when it was dense."""

import copy

import pytest

torch = pytest.importorskip("torch")
from guard_pages import fenced  # noqa: E402
from torch import nn  # noqa: E402
from torch_support import (  # noqa: E402
    PANELS,
    X,
    assert_close,
    injected,
    only_kernels,
    perceptron,
)

import ust.torch  # noqa: E402

BY_LENGTH = "(i, j) -> (j / 8: dense, i: compressed(unordered), j % 8: compressed)"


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


@pytest.mark.parametrize("format", ["csr", PANELS])
@pytest.mark.parametrize("by_feature", [False, True])
def test_nothing_is_read_past_the_input(format, by_feature, eager_threads):
    model, dense = injected(perceptron(), X, format)
    for tokens in (1, 3, 17, 70, 197):
        shape = (24, tokens) if by_feature else (tokens, 24)
        x = torch.from_numpy(fenced(4 * 24 * tokens)).view(torch.float32).view(shape).normal_()
        x = x.T if by_feature else x
        with torch.no_grad():
            assert_close(model[0](x), dense[0](x))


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
