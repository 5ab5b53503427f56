"""An injected model trains, casts and compiles as an ordinary model does."""

import copy

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn.utils import prune  # noqa: E402
from torch_support import (  # noqa: E402
    PANELS,
    X,
    assert_close,
    injected,
    only_kernels,
    perceptron,
    pretend_cuda,
)

import ust.torch  # noqa: E402


@pytest.fixture
def pair():
    return injected(perceptron(), X)


# Training


@pytest.mark.parametrize(
    ("format", "optimiser", "options"),
    [
        ("csr", torch.optim.Adam, {}),
        (PANELS, torch.optim.AdamW, {"fused": True}),
        ("bsr(4, 3)", torch.optim.Adam, {"foreach": True}),
        ("dia + csr", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_optimisers(format, optimiser, options, monkeypatch):
    model, dense = injected(perceptron(), X, format)
    for n in (0, 2):
        prune.custom_from_mask(dense[n], "weight", dense[n].weight != 0)
    with only_kernels(monkeypatch):
        for each in (model, dense):
            steps = optimiser(each.parameters(), 0.01, **options)
            for _ in range(5):
                steps.zero_grad()
                (each(X) - 1).square().sum().backward()
                steps.step()
    with torch.no_grad():
        assert_close(model(X), dense(X), 1e-4)
        assert_close(model[0].weight.clone(), dense[0].weight, 1e-4)


@pytest.mark.parametrize("amount", [0.5, 0.8, 0.9])
def test_an_optimisers_state_follows_the_pattern(pair, amount):
    other = perceptron(seed=1, amount=amount)
    for model in pair:
        steps = torch.optim.Adam(model.parameters(), 0.01)
        for state in (perceptron().state_dict(), other.state_dict()):
            model.load_state_dict(state)
            steps.zero_grad()
            (model(X) - 1).square().sum().backward()
            for n in (0, 2):
                model[n].weight.grad *= state[f"{n}.weight"] != 0
            steps.step()
    for n in (0, 2):
        assert_close(pair[0][n].weight, pair[1][n].weight * (other[n].weight != 0))


@pytest.mark.parametrize("order", [1, -1])
def test_a_loaded_optimisers_state_is_not_moved(pair, order):
    model = pair[0]
    steps = torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    steps.step()
    saved = [(each, copy.deepcopy(each.state_dict())) for each in (model, steps)]
    model.load_state_dict(perceptron(seed=1).state_dict())
    steps.step()
    for each, state in saved[::order]:
        each.load_state_dict(copy.deepcopy(state))
    assert_close(steps.state_dict()["state"], saved[1][1]["state"], 0)


@pytest.mark.parametrize("format", ["csr", "bsr(2, 2)"])
def test_gradients_to_second_order(format):
    layer, x = nn.Linear(5, 4).double(), torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    ust.torch.prune(layer, 0.5)
    ust.torch.inject(layer, x, format=format)

    def call(x, values, bias):
        return torch.func.functional_call(layer, {"weight_values": values, "bias": bias}, x)

    assert torch.autograd.gradcheck(call, (x, layer.weight_values, layer.bias))
    assert torch.autograd.gradgradcheck(call, (x, layer.weight_values, layer.bias))


@pytest.mark.parametrize("format", ["csr", "bsr(2, 2)"])
def test_a_convolutions_gradients_to_second_order(format):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(2, 3, 2, (2, 1), (3, 0)).double(), torch.randn(2, 2, 3, 2).double()
    ust.torch.prune(layer, 0.5)
    ust.torch.inject(layer, x.requires_grad_(), format=format)

    def call(x, values, bias):
        return torch.func.functional_call(layer, {"weight_values": values, "bias": bias}, x)

    operands = x, layer.weight_values, layer.bias
    if format == "csr":  # a number in a block's fill would count, but gets no gradient
        assert torch.autograd.gradcheck(call, operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, operands, fast_mode=True)


def test_function_transforms(pair):
    def results(model):
        jacobian = torch.func.jacrev(model)(X[0])
        return torch.vmap(model)(X), jacobian, torch.func.jvp(model, (X,), (X,))

    assert_close(*map(results, pair))


def test_a_penalty_on_the_weight(pair):
    for model in pair:
        model[0].weight.abs().sum().backward()
    assert_close(*(model[0].weight.grad for model in pair))


# Types and modes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_casts(pair, dtype):
    model, dense = (each.to(dtype) for each in pair)
    assert model[0].weight.dtype == dtype
    with torch.inference_mode():
        assert_close(model(X.to(dtype)), dense(X.to(dtype)), 4 * torch.finfo(dtype).eps)
    with pytest.raises(RuntimeError, match="the input has type"):
        model(X)


def test_autocast(pair):
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (each(X) for each in pair)
    assert_close(found, expected, 0.02)
    for each in (found, expected):
        each.float().sum().backward()
    model, dense = pair
    assert_close(model[2].weight.grad, dense[2].weight.grad * (dense[2].weight != 0), 0.03)


def test_injecting_in_inference_mode_leaves_a_model_that_trains():
    model = perceptron()
    with torch.inference_mode():
        ust.torch.inject(model, X, format="bsr(4, 3)")
        model.load_state_dict(perceptron(seed=1, amount=0.5).state_dict())
    model(X).sum().backward()
    assert model[0].weight_values.grad.any()


@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_a_repeated_call_notices_what_has_changed(pair):
    layer, dense = (model[0] for model in pair)

    def dual(layer):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(X, X))).tangent

    changes = [
        lambda layer: layer(X + 1),
        lambda layer: layer(X[:3]),
        lambda layer: layer(X.T.contiguous().T),
        lambda layer: nn.functional.linear(X, layer.weight),
        lambda layer: torch.enable_grad()(layer)(X).requires_grad,
        lambda layer: torch.autocast("cpu")(layer.forward)(X).dtype == torch.bfloat16,
        lambda layer: torch.vmap(layer)(X[None]),
        lambda layer: make_fx(layer)(X)(X + 1),
        lambda layer: torch.jit.trace(layer, X)(X + 1),
        dual,
    ]
    with torch.no_grad():
        for change in changes:
            assert_close([layer(X), layer(X)], [dense(X)] * 2)
            assert_close(change(layer), change(dense))


def test_bad_operands_never_reach_a_kernel(pair):
    layer = pair[0][0]
    with torch.no_grad():
        layer(X)
        with pytest.raises(RuntimeError, match="takes 24 features"):
            layer(X.T)
        layer.bias.data = torch.ones(3)
        with pytest.raises(RuntimeError, match="the bias must have shape"):
            layer(X)
        layer.weight_values.data = torch.ones(3)
        with pytest.raises(RuntimeError, match="stores 192 values"):
            layer(X)


@pytest.mark.parametrize("format", ["csr", "bitmap"])
def test_the_path_for_cuda(format, gpu, monkeypatch):
    """Without a device, the stand-in runs the GPU's kernels on the host's memory."""
    model, dense = injected(perceptron(), X, format)
    x = X.clone().requires_grad_()
    expected = [y := dense(x), *torch.autograd.grad(y.sum(), [x, dense[0].weight])]
    expected[2] = model[0].weight.weight.layout.gather(expected[2])
    if gpu is None:
        model, x = model.cuda(), x.cuda()
    else:
        pretend_cuda(monkeypatch)
    found = [y := model(x), *torch.autograd.grad(y.sum(), [x, model[0].weight_values])]
    assert_close([each.cpu() for each in found], expected)
    assert gpu is None or len(gpu.launches) >= 5


class Outputs(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 2

    @torch.no_grad()
    def __getitem__(self, n):
        return self.model(X)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers(eager_threads, pair):
    loader = torch.utils.data.DataLoader(Outputs(pair[0]), None, num_workers=2, timeout=60)
    assert_close(list(loader), [pair[1](X)] * 2)


# Compiling


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Conv2d(3, 24, 3, 2, 1), nn.Linear(24, 24)
        self.decoder = nn.TransformerDecoderLayer(24, 2, 32, dropout=0, batch_first=True)

    def forward(self, image, text):
        memory = self.image(image).flatten(2).mT
        return self.decoder(self.text(text).relu() @ self.text.weight.T, memory)


@pytest.mark.parametrize("training", [False, True])
def test_compile_gives_one_graph(training, monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    model, inputs = Mixed(), (torch.randn(2, 3, 6, 6), torch.randn(2, 5, 24))
    ust.torch.prune(model, 0.7)
    model, _ = injected(model, inputs, "bsr(2, 2)" if training else "csr")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(training), only_kernels(monkeypatch):
        found, expected = compiled(*inputs), model(*inputs)
    assert_close(found, expected)
    if training:
        parameters = list(model.parameters())
        assert_close(*(torch.autograd.grad(y.sin().sum(), parameters) for y in (found, expected)))


def test_compiled_models_are_never_stale(pair):
    torch.compiler.reset()
    model, other = pair[0], perceptron(seed=1)
    model[0].register_forward_hook(lambda layer, _, out: out + 0 * layer.weight.sum(1))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_close(compiled(X), pair[1](X))
    model.load_state_dict(other.state_dict())
    assert_close(compiled(X[:3]), other(X[:3]))


def test_operators_are_registered_properly(pair):
    layer = pair[0][0]
    key, values = layer.weight.weight.layout.key, layer.weight_values
    torch.library.opcheck(torch.ops.ust.linear, (X, values, layer.bias, key, 40, False))
