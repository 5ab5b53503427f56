"""Fused programs against NumPy, with tiles that do not divide the extents."""

import numpy as np
import pytest
import scipy.sparse

import ust
from ust.codegen import expression as e
from ust.codegen.schedule import ScheduleError
from ust.evaluation.fused import Fused
from ust.planner.pipelines.fusion import Fusion

h, i, j, k, n = ust.dimensions("h i j k n")
FLOAT = np.dtype("float64")


def at(name, *indices):
    return e.Access(name, indices)


def apply(operator, *operands):
    return e.Apply(operator, operands)


def define(output, value, **options):
    return e.Assignment(output, value, FLOAT, **options)


def product(left, right, *indices):
    return e.Reduce(apply("mul", left, right), indices)


@pytest.fixture(params=["compiled", "threads", "interpreted", "gpu"])
def run(request):
    """Runs assignments, as one fusion if there are tiles, and gives `out` and the alarm."""
    fixture = {"threads": "eager_threads"}.get(request.param, request.param)
    if fixture != "compiled":
        request.getfixturevalue(fixture)

    def run(assignments, tiles, **operands):
        device = "cuda" if request.param == "gpu" else "cpu"
        tensors = {name: ust.asarray(each).to(device) for name, each in operands.items()}
        sparse = {name: name for name, each in tensors.items() if each.format.is_sparse}
        fusions = [Fusion(tuple(assignments), tiles)]
        fusions = fusions if tiles else [Fusion((each,)) for each in assignments]
        results, alarm = Fused(fusions, {"out": FLOAT}, sparse)(tensors)
        return ust.asarray(results["out"]).to_numpy(), alarm

    return run


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def attention(pattern):
    slots, rows = {"pattern": pattern}, (h, i)
    scores, weights = at("s", h, i, j), at("p", h, i, j)
    total = e.Reduce(weights, (j,))
    return [
        define(scores, product(at("Q", h, i, k), at("K", h, j, k), k), **slots),
        define(at("m", *rows), e.Reduce(scores, (j,), e.MAX)),
        define(weights, apply("exp", apply("sub", scores, at("m", *rows))), **slots),
        define(at("z", *rows), apply("max", total, e.Literal(1))),
        define(
            at("out", h, i, n),
            apply("divide", product(weights, at("V", h, j, n), j), at("z", *rows)),
            watch=True,
        ),
    ]


@pytest.mark.parametrize("tiles", [(), ((h, 1), (i, 5)), ((h, 2),), ((i, 16),)], ids=str)
@pytest.mark.parametrize("format", [None, "csr", "coo", "csc"])
def test_attention(run, format, tiles, request):
    if "gpu" in request.node.name and format in ("coo", "csc"):
        pytest.skip("on a GPU, a maximum needs a level that finds each row")
    q, keys, v = random(3, 18, 9), random(3, 21, 9), random(3, 21, 10)
    mask = (random(18, 21) > 0.8) | (format is None)
    mask[4] = format is None
    weights = np.exp(q @ keys.mT) * mask
    expected = weights / np.maximum(weights.sum(2, keepdims=True), 1e-300) @ v
    sparse = {"M": ust.asarray(mask).convert(format)} if format else {}
    result, alarm = run(attention(format and at("M", i, j)), tiles, Q=q, K=keys, V=v, **sparse)
    np.testing.assert_allclose(result, expected, atol=1e-12)
    assert not alarm


def test_a_watched_result_raises_the_alarm(run):
    q, v = random(1, 4, 3), np.full((1, 4, 2), np.inf)
    assert run(attention(None), ((i, 2),), Q=q, K=q, V=v)[1]


@pytest.mark.parametrize("tiles", [(), ((n, 48),)], ids=str)
def test_products_side_by_side(run, tiles):
    x, first, second = random(7, 40), random(40, 100), random(100, 40).T
    sums = (product(at("X", i, k), at(name, k, n), k) for name in "FG")
    result, _ = run([define(at("out", i, n), apply("mul", *sums))], tiles, X=x, F=first, G=second)
    np.testing.assert_allclose(result, (x @ first) * (x @ second), atol=1e-10)


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("tiles", [(), ((n, 500),)], ids=str)
def test_a_large_operand_is_read_in_blocks(rows, tiles, eager_threads):
    x, w = random(rows, 150), random(150, 1100)
    fusion = Fusion(
        (define(at("out", i, n), apply("neg", product(at("X", i, k), at("W", k, n), k))),), tiles
    )
    fused = Fused([fusion], {"out": FLOAT}, {})
    np.testing.assert_allclose(fused({"X": x, "W": w})[0]["out"], -x @ w, atol=1e-10)
    assert "for k % 16" in str(*fused.pipelines({"X": x, "W": w}))


def test_several_patterns_go_through_the_planner(run):
    a = scipy.sparse.random_array((20, 20), density=0.2, format="csr", rng=0)
    paths = e.Reduce(e.joined("mul", [at("A", i, j), at("A", i, k), at("A", k, j)]), (j, k))
    steps = [define(at("t", i), paths), define(at("out"), e.Reduce(at("t", i), (i,)))]
    np.testing.assert_allclose(run(steps, (), A=a)[0], (a * (a @ a)).sum())


def test_a_sparse_result_has_the_pattern(run):
    a, u = scipy.sparse.random_array((9, 9), density=0.3, format="csr", rng=0), random(9, 5)
    value = apply("mul", at("A", i, j), product(at("U", i, k), at("U", j, k), k))
    result, _ = run([define(at("out", i, j), value, pattern=at("A", i, j))], ((i, 4),), A=a, U=u)
    np.testing.assert_allclose(result, a.toarray() * (u @ u.T))


def test_a_read_outside_the_tile_is_refused():
    steps = define(at("t", i, j), at("X", i, j)), define(at("out", i, j), at("t", j, i))
    with pytest.raises(ScheduleError, match="outside the tile"):
        Fused([Fusion(steps, ((i, 2),))], {"out": FLOAT}, {})({"X": random(4, 4)})


def test_unit_axes_diagonals_and_broadcast_results(run):
    x, scale = random(6, 6), random(6, 1)
    rows = define(at("t", i, e.ORIGIN), apply("mul", at("X", i, i), at("S", i, e.ORIGIN)))
    steps = [
        rows,
        define(at("out", i, e.ORIGIN, j), at("t", i, e.ORIGIN)),
        define(at("u", j), at("X", j, j)),
    ]
    expected = np.broadcast_to((x.diagonal() * scale[:, 0])[:, None, None], (6, 1, 6))
    np.testing.assert_allclose(run(steps, (), X=x, S=scale)[0], expected, strict=True)


def test_a_gpu_replays_one_graph_for_arguments_that_it_has_met(gpu):
    if gpu is None:
        pytest.skip("only the stand-in counts replays")
    import cupy

    scaled = define(at("t", i), apply("mul", at("X", i), e.Access("c", immediate=True)))
    fusions = [Fusion((scaled,)), Fusion((define(at("out", i), apply("neg", at("t", i))),))]
    x, out = cupy.asarray(random(9)), cupy.empty(9, FLOAT)
    operands = {"X": x, "c": np.float64(1)}
    (pipeline,) = Fused(fusions, {"out": FLOAT}, {}).pipelines(operands)
    launch, scratch = pipeline.compile(0), cupy.empty(pipeline.working_bytes, np.uint8)

    def replays(number, stream=cupy.cuda.Stream.null):
        x[...], before = cupy.asarray(values := random(9) + gpu.replays), gpu.replays
        launch(stream, scratch.data.ptr, x.data.ptr, np.float64(number), out.data.ptr, 0)
        np.testing.assert_array_equal(np.signbit(out.get()), np.signbit(-number * values))
        np.testing.assert_array_equal(out.get(), -number * values)
        return gpu.replays - before

    assert [replays(number) for number in (2.0, 2.0, 0.0, 2.0, -0.0, 0.0)] == [0, 1, 0, 1, 0, 1]
    gpu.capturing.add((stream := cupy.cuda.Stream()).ptr)
    assert not replays(2.0, stream)


def test_a_sparse_operand_beside_a_dense_sum_goes_through_the_planner(run):
    a, u = scipy.sparse.random_array((9, 9), density=0.3, format="csr", rng=0), random(9, 5)
    value = apply("sub", product(at("U", i, k), at("U", j, k), k), at("A", i, j))
    result, _ = run([define(at("out", i, j), value)], (), A=a, U=u)
    np.testing.assert_allclose(result, u @ u.T - a.toarray())
