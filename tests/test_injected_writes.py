"""However a sparse weight is written to, it is never stale."""

import copy
import operator

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402
from torch_support import (  # noqa: E402
    X,
    assert_close,
    assorted,
    injected,
    perceptron,
)

import ust.torch  # noqa: E402


@pytest.fixture
def pair():
    return injected(perceptron(), X)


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
        lambda layer, new: layer.weight.data.view(torch.int32)[1:].bitwise_xor_(-(2**31)),
        lambda layer, new: layer.weight.data.apply_(abs),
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


# State dicts


def _average(state, other):
    for name, each in state.items():
        each.mul_(0.75).add_(other[name], alpha=0.25)


def _each(write):
    return lambda state, other: [write(each, other[name]) for name, each in state.items()]


@pytest.mark.parametrize(
    "write",
    [
        _average,
        lambda state, other: torch._foreach_lerp_([*state.values()], [*other.values()], 0.5),
        lambda state, other: torch._foreach_neg_(state["0.weight"].unbind()),
        lambda state, other: torch.compile(_average, backend="eager")(state, other),
        _each(lambda each, new: each.copy_(new)),
        _each(lambda each, new: each.data.copy_(new)),
        _each(lambda each, new: each.view(-1)[3:9].fill_(2)),
        _each(lambda each, new: each.view(torch.int32).bitwise_and_(-65536)),
        _each(lambda each, new: copy.copy(each).map_(new, max)),
        _each(lambda each, new: torch.sub(new, each, out=each)),
        _each(lambda each, new: operator.setitem(each, new > 0, 1)),
        _each(lambda each, new: nn.init.ones_(each)),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_writes_to_a_state_dict(pair, write, mode):
    others = injected(perceptron(seed=1), X, "bitmap")
    with mode():
        for model, other in zip(pair, others):
            write(model.state_dict(), other.state_dict())
        assert_close(*(model(X) for model in pair))


def test_a_state_dict_follows_its_model(pair):
    states = [model.state_dict() for model in pair]
    rows = [state["0.weight"][2:] for state in states]
    for model, state in zip(pair, states):
        model.load_state_dict(perceptron(seed=1).state_dict())
        state["0.weight"] += model[0].weight.detach()
        for each in model.parameters():
            each.data.mul_(2)
    assert_close(*map(copy.deepcopy, rows), 0)
    assert_close(*states, 0)
    assert_close(*(model(X) for model in pair))
    for model, state in zip(pair, states):
        model.double()
        state["2.weight"].zero_()
    assert_close(*(model(X.double()) for model in pair))


def test_writes_to_a_masked_weights_state():
    model, other = perceptron(), perceptron(seed=1, amount=0)
    prune.custom_from_mask(model[0], "weight", model[0].weight != 0)
    model[0].weight = model[0].weight.detach()
    pair = injected(model, X)
    for state in (each.state_dict() for each in pair):
        state["0.weight_orig"].copy_(other[0].weight.detach())
        state["0.weight_mask"].lerp_(state["0.weight_mask"].clone(), 0.1)
    assert_close(*(each(X) for each in pair))
    mask = model.state_dict()["0.weight_mask"]
    with pytest.raises(RuntimeError, match="skip the masks"):
        mask.fill_(1)
    assert_close(mask, pair[1][0].weight_mask, 0)


@pytest.mark.parametrize("read", [lambda m: m.state_dict()["2.weight"], lambda m: m[2].weight.data])
def test_writes_that_nothing_would_notice_are_refused(pair, read):
    weight = read(pair[0])
    for array in (weight.numpy(), np.asarray(weight)):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(RuntimeError, match="clone"):
        torch.from_dlpack(weight)
    with pytest.raises(RuntimeError, match="clone"):
        torch.distributed.all_reduce(weight, async_op=True)


def test_a_weights_memory_cannot_change_hands(pair):
    model, dense = pair
    with torch.no_grad(), pytest.raises(RuntimeError, match="move or reshape"):
        model[0].weight.set_(torch.ones(40, 24))
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        dense[0].weight.data = model[0].weight.data
    assert model[0].weight.is_cpu and not model[0].weight.is_meta
    assert_close(
        torch.as_tensor(model[0].weight.data, dtype=torch.float64), dense[0].weight.double()
    )
