"""`torch.compile(backend="ust")` against eager torch."""

import math
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import ust
import ust.torch
from ust.dynamo import Backend, search
from ust.dynamo.graphs import Compiled

NATIVE = "one native call"


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(function, budget=0, **options):
    backend = Backend(budget)
    return torch.compile(function, backend=backend, **options), backend


def strides(x):
    return [stride for stride, extent in zip(x.stride(), x.shape) if extent > 1]


def check(function, *inputs, by_torch=None, **tolerances):
    """Without Dynamo, which takes far longer than the rest. Gives what ran."""
    graphs = []

    def compiler(module, _):
        graphs.append(Compiled(module, budget=0, is_guarded=False))
        return make_boxed_func(graphs[0])

    found, expected = aot_function(function, compiler)(*inputs), function(*inputs)
    assert_close(found, expected, equal_nan=True, **tolerances)
    assert list(map(strides, tree_leaves(found))) == list(map(strides, tree_leaves(expected)))
    (graph,) = graphs
    if by_torch is not None:
        assert [line[7:] for line in str(graph).splitlines() if line[:6] == "torch:"] == by_torch
    return str(graph)


def injected(*layers, example, format="csr"):
    model = nn.Sequential(*layers).eval()
    ust.torch.prune(model, 0.8)
    ust.torch.inject(model, example, format=format)
    return model


def block(example, format="csr"):
    layers = nn.LayerNorm(24), nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24, bias=False)
    return injected(*layers, example=example, format=format)


def test_the_backend_is_found_by_name_and_checks_its_options():
    x = torch.randn(3, 5)
    function = torch.compile(lambda x: x.sin() * 2, backend="ust", options={"budget": 0})
    assert_close(function(x), x.sin() * 2)
    with pytest.raises(Exception, match=r"only option .* not 'budgets'"):
        torch.compile(lambda x: x.cos(), backend="ust", options={"budgets": 1})(x)
    with pytest.raises(ValueError, match="number of seconds"):
        Backend(-1)


def test_elementwise_operators_on_hard_values():
    x = torch.tensor([0.0, -0.0, 0.5, -1.5, 2.5, 30, -90, math.inf, -math.inf, math.nan])
    y = x[:, None]

    def function(x, y):
        unary = torch.tanh, torch.exp, torch.log1p, torch.rsqrt, torch.sigmoid, torch.relu, F.silu
        return (
            [f(x) for f in (*unary, F.hardtanh, F.leaky_relu, torch.floor, torch.abs, F.relu6)],
            [x / y, torch.maximum(x, y), torch.sub(x, y, alpha=3), 1 - x, x**2, 2**x, x**-0.5],
            [
                x.clamp(-1, 2),
                x.clamp(max=0.25),
                x.masked_fill(y > 0, -math.inf),
                (x == y) | ~(x < 1),
            ],
            [torch.where(x >= y, x, y), x.bool(), torch.logical_xor(x, y), F.leaky_relu(x, 0.3)],
        )

    check(function, x, y, by_torch=[])


def test_types_promote_and_round_as_in_torch():
    def function(small, whole, half, double, flag):
        return (
            [small + small, small * 2.5, small / 3, whole * small, whole > 2.5, whole.sqrt()],
            [
                half * half + half,
                half + double,
                (half * 3).float() + 1,
                half == half[0],
                half.sum(),
            ],
            [flag + flag, flag.sum(), flag * half, whole.amax(), small.sum(), (half * 4).int()],
            [torch.full((3,), 0.1).double(), torch.arange(9, 1, -2) * 0.5, small == 300, -small],
            [
                whole.float() > double,
                (whole + 2**40).float().double(),
                whole.mean(dtype=torch.float64),
            ],
        )

    small, whole = torch.arange(195, 202, dtype=torch.uint8), torch.arange(7)
    inputs = small, whole, torch.randn(7).bfloat16(), torch.tensor(0.3).double(), whole % 2 == 0
    assert NATIVE in check(function, *inputs)


def test_reductions_and_products():
    def function(x, w, b):
        return (
            [
                x.sum(),
                x.mean((0, 2), keepdim=True),
                x.amin(1) * 2,
                x[:, :1].expand(-1, 4, -1).sum(1),
            ],
            [
                x.softmax(1),
                x.log_softmax(-1),
                F.layer_norm(x + 100, (5, 6)),
                F.rms_norm(x, (6,), b),
            ],
            [F.linear(x, w, b), x @ x.mT, w @ b, (w @ w).relu() @ w.T, (w + w.T).sum(0)],
        )

    inputs = torch.randn(3, 5, 6), torch.randn(6, 6), torch.randn(6)
    assert NATIVE in check(function, *inputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_masks_and_shared_heads(dtype):
    q, k, v = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 8)
    mask = torch.rand(2, 1, 5, 7) > 0.4
    mask[0, 0, 2] = False

    def function(q, k, v, mask):
        options = {"attn_mask": mask}, {"is_causal": True, "scale": 3.0}
        return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **x) for x in options]

    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    inputs = [each.to(dtype) for each in (q, k, v)]
    assert "attention" not in check(function, *inputs, mask, rtol=tolerance, atol=tolerance)


def random_step(random, x, others):
    axis, other = random.randrange(x.ndim), random.choice(others)
    size, start = x.shape[axis], random.randrange(x.shape[axis])
    factor = random.choice([n for n in range(1, x.numel() + 1) if not x.numel() % n])
    steps = [
        lambda: x.permute(random.sample(range(x.ndim), x.ndim)),
        lambda: x.reshape(factor, -1),
        lambda: x.reshape(-1, 2, factor // 2) if not factor % 2 else x.flatten(),
        lambda: x.movedim(axis, 0)[start :: random.randint(1, 3)],
        lambda: x.select(axis, start - size)[None],
        lambda: x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:]),
        lambda: torch.cat([x.narrow(axis, start, size - start), -x], axis),
        lambda: sum(x.chunk(2, axis)) if not size % 2 else x.contiguous(),
        lambda: x * other.reshape(x.shape) if other.numel() == x.numel() else x.tanh(),
        lambda: x + torch.arange(x.numel()).view(x.shape) / 50,
        lambda: x - x.mean(axis, keepdim=True),
        lambda: x.amax(axis)[None],
        lambda: x.softmax(axis),
        lambda: x.cumsum(axis),  # which is torch's
        lambda: (x[None] @ x[None].mT).tanh(),
    ]
    return random.choice(steps[1:5] if x.numel() > 400 or x.ndim > 4 else steps)()


@pytest.mark.parametrize("seed", range(int(os.environ.get("UST_TEST_SEEDS", 12))))
def test_random_programs_of_views_and_arithmetic(seed):
    def function(x):
        draws, values = random.Random(seed), [x]
        for _ in range(14):
            values.append(random_step(draws, draws.choice(values[-2:]), values))
        return values[-1] + 1, values[-2], values[7]

    check(function, torch.randn(6, 4, 4)[:, :, 1:].transpose(0, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        ("csr", (24,)),
        ("bitmap", (2, 9, 24)),
        ("bsr(2, 2)", (3, 24)),
        ("sell(8, 32)", (512, 24)),
        ("csc", (4, 128, 24)),
    ],
)
def test_injected_layers_are_one_native_call(format, shape, eager_threads):
    model = block(x := torch.randn(shape), format)
    function, backend = compiled(lambda x: model(x) + x)
    with torch.no_grad():
        assert_close(function(x), model(x) + x)
    assert str(backend).count(NATIVE) == 1 and "torch:" not in str(backend)


@torch.no_grad()
def test_parameters_are_read_live_and_results_are_new():
    function, backend = compiled(model := block(x := torch.randn(5, 24)))
    first = function(x)
    kept = first.clone()
    for n, parameter in enumerate(model.parameters()):
        if n % 2:
            parameter.mul_(2)
        else:
            parameter.data = parameter.data + 1
    assert_close(function(x), model(x))
    assert torch.equal(first, kept) and len(backend.graphs) == 1


@torch.no_grad()
def test_threads_share_a_compiled_model():
    function, _ = compiled(model := block(x := torch.randn(40, 24)))
    function(x)
    inputs = torch.randn(16, 40, 24).unbind()
    inputs = [each.clone() for each in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda x: function(x)), inputs))
    assert_close(results, list(map(model, inputs)))


def test_mutation_aliases_and_random_numbers_are_as_in_eager():
    def function(x, state):
        state.add_(x.exp().sum(0))
        y = torch.rand_like(x) * x + state
        return y, y[1:].T, x[0], F.dropout(x) + torch.rand(4)

    outcomes, (ours, backend) = [], compiled(function)
    for each in (function, ours):
        torch.manual_seed(1)
        results = each(x := torch.randn(3, 4), state := torch.ones(4))
        results[1].zero_()
        results[2].zero_()
        outcomes.append((results, x, state))
    assert_close(*outcomes)
    assert NATIVE in str(backend)


def test_what_is_not_understood_stays_with_torch():
    def function(x, z, rows):
        picked = (x * 2 + 1)[rows].sort().values
        return picked.exp() + 1, z * z + z, x[:0] * 2 + 1, torch.div(x, 2, rounding_mode="floor")

    inputs = torch.randn(4, 5), torch.randn(3, dtype=torch.cfloat), torch.tensor([3, 0])
    ran = check(function, *inputs)
    assert ran.count(NATIVE) == 2 and "torch: sort" in ran and "torch: div.Tensor_mode" in ran


def test_gradients_equal_eagers():
    model, x = block(torch.randn(7, 24)), torch.randn(7, 24, requires_grad=True)
    function, backend = compiled(model)
    wanted = [x, *model.parameters()]
    found, expected = (torch.autograd.grad(f(x).square().sum(), wanted) for f in (function, model))
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert [NATIVE in str(graph) for graph in backend.graphs] == [True, True]


@torch.no_grad()
def test_autocast():
    function, backend = compiled(model := block(x := torch.randn(7, 24)))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(function(x), model(x), rtol=2e-2, atol=1e-2)
    assert "torch:" not in str(backend)


@torch.no_grad()
def test_dynamic_sizes_are_compiled_once_they_settle():
    function, backend = compiled(model := block(torch.randn(7, 24)), dynamic=True)
    for tokens in [3, 4, 5, *[6] * 9, 4]:
        assert_close(function(x := torch.randn(tokens, 24)), model(x))
        if tokens != 6:
            assert "torch: ust.linear" in str(backend)
    function(torch.randn(6, 24))
    assert "torch:" not in str(backend) and len(backend.graphs) == 1


@torch.no_grad()
def test_the_search_finds_a_better_order_and_an_alarm_undoes_it(monkeypatch):
    def plain(a, b, v):
        return (a[:, None] * b).sum(-1) @ v

    inputs = torch.randn(700, 8), torch.randn(700, 8), torch.randn(700)
    monkeypatch.setattr(search, "_WORTH_A_SEARCH", 0)
    (function, backend), (_, unsearched) = compiled(plain, budget=20), compiled(plain)
    assert_close(function(*inputs), plain(*inputs), rtol=1e-3, atol=1e-3)
    found = str(backend)
    inputs[2][0] = math.inf
    assert_close(function(*inputs), plain(*inputs), equal_nan=True)
    torch.compile(plain, backend=unsearched)(*inputs)
    assert found != str(backend) == str(unsearched)


@torch.no_grad()
def test_a_transformer_is_one_call_and_generates_the_same_text():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    ust.torch.prune(model, 0.7)
    ust.torch.inject(model, prompt, format="csr")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    model.forward, backend = compiled(model.forward)
    found = model.generate(prompt, **options)
    assert_close(found.logits, expected.logits, rtol=1e-3, atol=1e-3)
    assert str(backend.graphs[0]).count(NATIVE) == 1
    assert not any("ust.linear" in str(graph) for graph in backend.graphs)


@torch.no_grad()
def test_rows_long_enough_to_be_fetched_ahead():
    model = injected(nn.Linear(400, 9), nn.ReLU(), example=(x := torch.randn(120, 400)))
    function, _ = compiled(model)
    assert_close(function(x), model(x), rtol=1e-4, atol=1e-5)
