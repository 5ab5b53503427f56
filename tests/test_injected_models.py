"""An injected model is an ordinary model."""

import copy
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
import safetensors.torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402
from torch_support import (  # noqa: E402
    PANELS,
    assert_close,
    injected,
    is_sparse,
    only_kernels,
    perceptron,
    pretend_cuda,
)

import ust.torch  # noqa: E402

HERE = Path(__file__).parent
X = torch.randn(5, 24, generator=torch.Generator().manual_seed(1))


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


def test_function_transforms(pair):
    def results(model):
        jacobian = torch.func.jacrev(model)(X[0])
        return torch.vmap(model)(X), jacobian, torch.func.jvp(model, (X,), (X,))

    assert_close(*map(results, pair))


def test_a_penalty_on_the_weight(pair):
    for model in pair:
        model[0].weight.abs().sum().backward()
    assert_close(*(model[0].weight.grad for model in pair))


def test_data_parallel_ranks_take_the_first_ranks_layouts(tmp_path):
    command = [sys.executable, str(HERE / "torch_ranks.py"), str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(60) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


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
    assert_close(X @ ust.torch.operators.matrix_of(values, key).T + layer.bias, layer(X))


# Never stale


def _set_data(layer, new):
    layer.weight.data = new.clone()


def _set_parameter(layer, new):
    layer.weight = nn.Parameter(new.clone())


def _set_element(layer, new):
    layer.weight[3, :5] = 7


def _swap_and_back(layer, new):
    saved = layer.weight.data
    layer.weight.data = new.clone()
    layer.weight.data = saved


def _scale_twice(layer, new):
    alias = layer.weight.data
    layer.weight.data *= 2
    alias *= 2


def _fused_step(layer, new):
    layer.weight.grad = new * (layer.weight != 0)
    torch.optim.SGD([layer.weight], 0.1, fused=True).step()


def _scale(layer, new):
    layer.weight *= 2


@pytest.mark.parametrize(
    "write",
    [
        lambda layer, new: layer.weight.copy_(new),
        lambda layer, new: layer.weight.data.copy_(new),
        lambda layer, new: layer.weight.T[2:4].view(2, 40)[0].fill_(3),
        lambda layer, new: torch.add(new, 1, out=layer.weight),
        lambda layer, new: nn.init.eye_(layer.weight),
        lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
        lambda layer, new: layer.load_state_dict({"weight": new}, strict=False, assign=True),
        lambda layer, new: layer.share_memory().weight.neg_(),
        _set_data,
        _set_parameter,
        _set_element,
        _scale,
        _swap_and_back,
        _scale_twice,
        _fused_step,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_to_the_weight(pair, write, mode):
    new = perceptron(seed=2, amount=0.6)[0].weight.detach()
    with mode():
        for model in pair:
            model(X)
            write(model[0], new)
        assert_close(*(model(X) for model in pair))
    assert_close(*(model.state_dict() for model in pair), 0)


def test_writes_to_the_values(pair):
    model, dense = pair
    with torch.no_grad():
        model(X)
        model[2].weight_values.detach().numpy()[:] *= 2
        assert_close(model(X), 2 * dense(X))
        model[2].weight_values.data = -model[2].weight_values.data
        assert_close(model(X), -2 * dense(X))
    with pytest.raises(ValueError, match="read-only"):
        model[2].weight.detach().numpy()[0] = 1
    with pytest.raises(RuntimeError, match="no_grad"):
        model[2].weight.mul_(2)


def test_writes_to_the_gradient(pair):
    for model in pair:
        model(X).sum().backward()
        weight = model[0].weight
        weight.grad.add_(1)
        weight.grad.data = weight.grad.data * (weight != 0)
        weight.grad.data *= 2
        nn.utils.clip_grad_norm_([weight], 0.5)
    assert_close(*(model[0].weight.grad for model in pair))
    assert pair[0][0].weight_values.grad.shape == (192,)


def test_resetting_the_parameters(pair):
    for model in pair:
        torch.manual_seed(3)
        model[0].reset_parameters()
    assert_close(*(model(X) for model in pair))


def test_a_detached_weight_outlasts_a_cast(pair):
    earlier = [model[0].weight.detach() for model in pair]
    for model in pair:
        model.half()
    assert_close(earlier[0].clone(), earlier[1], 0)


def test_a_state_dict_can_be_refilled(pair):
    states = [model.state_dict() for model in pair]
    for model, state in zip(pair, states):
        model[0].weight.data.neg_()
        model.state_dict(destination=state)
    assert_close(*states, 0)


@pytest.mark.parametrize("assign", [False, True])
def test_weights_that_torch_unties_take_patterns_of_their_own(assign):
    model, other = assorted(0), assorted(1)
    other[1].weight = nn.Parameter(torch.randn(24, 24))
    for each in (model, other):
        ust.torch.prune(each, 0.75)
    ust.torch.inject(model, X, format="csr")
    if not assign:
        model.to("meta").to_empty(device="cpu")
    model.load_state_dict(other.state_dict(), assign=assign)
    assert_close(model(X), other(X))


def test_torchs_pruning_is_refused_before_it_does_harm(pair):
    with pytest.raises(TypeError, match="eject"):
        prune.l1_unstructured(pair[0][0], "weight", 0.9)
    assert_close(*(model.state_dict() for model in pair), 0)


def test_freezing(pair):
    model = pair[0]
    model[0].weight.requires_grad = False
    assert not model[0].weight_values.requires_grad and not model[0].weight.requires_grad


def test_another_pattern_is_taken_whole():
    model = perceptron(amount=0)
    ust.torch.prune(model, n_of_m=(2, 4))
    model, _ = injected(model, X, "structured(2, 4)")
    earlier, other = model(X), perceptron(seed=1, amount=0.1)
    values = model[0].weight_values
    model.load_state_dict(other.state_dict())
    assert model[0].weight_values is values and earlier.requires_grad
    assert_close(model(X), other(X))
    model(X).sum().backward()
    assert values.grad.shape == (864,)


def test_state_dict_errors_use_the_original_keys(pair):
    state = pair[1].state_dict()
    assert pair[0].load_state_dict({}, strict=False).missing_keys == list(state)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight:"):
        pair[0].load_state_dict(state | {"0.weight": torch.ones(3, 3)})


# Copying and saving


def _through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("format", ["csr", "dia + csr"])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), _through_torch_save],
)
def test_copies_are_independent(duplicate, format):
    model, dense = injected(perceptron(), X, format)
    twin = duplicate(model)
    assert is_sparse(twin[0]) and torch.equal(twin(X), model(X))
    twin.load_state_dict(perceptron(seed=1).state_dict())
    assert_close(model(X), dense(X))
    assert list(model.state_dict()) == list(dense.state_dict())
    assert_close(model.state_dict(), dense.state_dict(), 0)


def assorted(seed):
    torch.manual_seed(seed)
    first, tied = nn.Linear(24, 24), nn.Linear(24, 24)
    tied.weight = first.weight
    rest = nn.Unflatten(1, (2, 3, 4)), nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Flatten()
    return nn.Sequential(first, tied, *rest, nn.Linear(24, 6), nn.Linear(6, 2)).eval()


def assorted_and_injected():
    model = assorted(0)
    ust.torch.prune(model, 0.75)
    prune.l1_unstructured(model[7], "weight", 0.75)
    formats = {model[0]: PANELS, model[3]: "bitmap", model[6]: "bsr(2, 2) + csr"}
    ust.torch.inject(model, X, format=lambda layer: formats.get(layer, "dense"))
    return model


def test_save_and_load(tmp_path, monkeypatch):
    model, fresh = assorted_and_injected(), assorted(1)
    ust.torch.save(model, tmp_path / "model.safetensors")
    monkeypatch.setattr(ust.torch.choice, "choose", None)
    ust.torch.load(fresh, tmp_path / "model.safetensors")
    assert str(fresh) == str(model) and fresh[0].weight is fresh[1].weight
    assert torch.equal(fresh(X), model(X))
    assert_close(fresh.state_dict(), model.state_dict(), 0)


def test_the_first_checkpoint_still_opens():
    model = assorted(1)
    ust.torch.load(model, HERE / "golden" / "model_1.safetensors")
    assert [n for n, layer in enumerate(model) if is_sparse(layer)] == [0, 1, 3, 6]
    expected = json.loads((HERE / "golden" / "model_1.json").read_text())
    assert_close(model(torch.linspace(-9, 9, 48).view(2, 24)), torch.tensor(expected))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, header: header.update(version=2), "upgrade ust"),
        (lambda tensors, header: header.pop("tied"), "not a file from"),
        (lambda tensors, header: tensors["0.weight:0.crd.2"].fill_(200), "not a file from"),
        (lambda tensors, header: header["weights"]["0.weight"].update(shape=[9, 9]), "no weight"),
        (lambda tensors, header: tensors.pop("4.bias"), "the file has nothing"),
        (lambda tensors, header: tensors.update({"0.weight_values": torch.ones(3)}), r"\(3,\)"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(damage, message, tmp_path):
    with safetensors.safe_open(HERE / "golden" / "model_1.safetensors", "pt") as file:
        header = json.loads(file.metadata()["ust"])
        tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    damage(tensors, header)
    safetensors.torch.save_file(tensors, tmp_path / "damaged", {"ust": json.dumps(header)})
    model = assorted(1)
    with pytest.raises(ValueError, match=message):
        ust.torch.load(model, tmp_path / "damaged")
    assert not is_sparse(model[0])
    assert_close(model.state_dict(), assorted(1).state_dict(), 0)
