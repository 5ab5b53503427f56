"""Products on a GPU: a real one if there is one, and else the stand-in."""

import re
import sys

import numpy as np
import pytest
from gpu_cases import CASES
from gpu_support import COLUMNS, LAYOUTS, MATRIX, VECTOR, never_waiting, on_gpu, shifted
from support import assert_same, random_values

import ust


@pytest.fixture
def deterministic():
    ust.set_deterministic(True)
    yield
    ust.set_deterministic(False)


@pytest.mark.parametrize("name", CASES)
def test_schedules(gpu, cupy, name):
    case = CASES[name]
    arguments = case.arguments(cupy.asarray, "cuda")
    with never_waiting(gpu):
        result = ust.matmul(*arguments, backend="generated")
    assert_same(result, case.expected())
    plan = ust.plan(ust.matmul, *arguments, backend="generated")
    assert re.search(case.plan, re.sub(r"\n +", "\n", str(plan)))


@pytest.mark.parametrize("shape", [(35, 131), (3, 9, 70)], ids=str)
@pytest.mark.parametrize(
    "format", ["packed_delta(1)", "structured(2, 4)", "var_jagged", "ell", "sell(4, 8)", "bitmap"]
)
def test_idle_lanes_of_a_cursor_add_nothing(cupy, format, shape):
    """Against infinity, a lane that should be off would give NaN."""
    rng = np.random.default_rng(0)
    dense = random_values(rng, shape, "float32", 0.7)
    dense[..., ::2] = dense[..., 5, :] = 0
    tensor = ust.asarray(dense, format)
    x, y = (random_values(rng, size, "float32") for size in (shape[-1], shape[-2]))
    x[0] = y[0] = np.inf
    moved = tensor.to("cuda")
    assert_same(moved @ cupy.asarray(x), tensor @ x)
    assert_same(cupy.asarray(y) @ moved, y @ tensor)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.columns])
def test_schedules_on_misaligned_arrays(cupy, name):
    arguments = CASES[name].arguments(lambda array: shifted(cupy, array), "cuda")
    assert_same(ust.matmul(*arguments), CASES[name].expected())


@pytest.mark.parametrize("name", CASES)
def test_schedules_stay_in_bounds(record, cupy, request, name):
    arguments = CASES[name].arguments(cupy.asarray, "cuda")
    request.getfixturevalue("interpreted")
    assert_same(ust.matmul(*arguments), CASES[name].expected())


def test_a_grid_too_large_to_launch_is_walked(cupy, monkeypatch):
    monkeypatch.setattr("ust.codegen.cuda.launch._GRID_LIMITS", (1, 1, 1))
    for name in ("csr, a thread", "csr, a block", "csr, a batch", "csr, skewed", "tiles, ragged"):
        arguments = CASES[name].arguments(cupy.asarray, "cuda")
        assert_same(ust.matmul(*arguments), CASES[name].expected())


@pytest.mark.parametrize("format", ["csr", "dcsr"])
@pytest.mark.parametrize("columns", [(), (8,)])
def test_shares_cross_stretches_of_empty_rows(cupy, format, columns):
    rng = np.random.default_rng(0)
    matrix = random_values(rng, (2000, 1500), "float32", 0.0005)
    matrix[:100], matrix[300:1700], matrix[1900:], matrix[[299, 1700]] = 0, 0, 0, 1
    tensor, x = on_gpu(matrix, format), random_values(rng, (1500, *columns), "float32")
    plan = ust.plan(ust.matmul, tensor, cupy.asarray(x), backend="generated")
    assert_same(plan(tensor, cupy.asarray(x)), matrix @ x)
    share = int(re.search(r"shares of (\d+)", str(plan))[1])
    groups = int(re.findall(r"grid of \((\d+)", str(plan))[-1])
    assert share * groups >= tensor.nse + len(matrix) * (format == "csr")


def test_a_plan_serves_other_sizes_and_patterns(cupy):
    plan = ust.plan(ust.matmul, *CASES["csr, skewed"].arguments(cupy.asarray, "cuda"))
    for matrix in (MATRIX, 0 * MATRIX, MATRIX[:0]):
        out = cupy.full(len(matrix), np.nan, np.float32)
        assert plan(on_gpu(matrix), cupy.asarray(VECTOR), out=out) is out
        assert_same(out, matrix @ VECTOR)


def test_the_output_may_be_the_operand(cupy):
    x = cupy.asarray(VECTOR[:24])
    ust.matmul(on_gpu(MATRIX[:, :24]), x, x)
    assert_same(x, MATRIX[:, :24] @ VECTOR[:24])


def test_dense_times_dense(cupy):
    tensor, out = ust.asarray(cupy.asarray(MATRIX)), cupy.ones((24, 8), np.float32)
    assert_same(tensor @ cupy.asarray(VECTOR), MATRIX @ VECTOR)
    ust.matmul(tensor, cupy.asarray(COLUMNS), out, 2, 3)
    assert_same(out, 2 * MATRIX @ COLUMNS + 3)


@pytest.mark.parametrize("name", ["csr, skewed", "dcsr", "coo", "coo, columns", "csc, a batch"])
def test_deterministic_mode(cupy, deterministic, name):
    case = CASES[name]
    tensor, x = case.arguments(cupy.asarray, "cuda")
    assert_same(tensor @ x, case.expected())
    plan = str(ust.plan(ust.matmul, tensor, x, backend="generated"))
    assert "equal shares" not in plan
    assert ("sorts the entries" in plan) == (case.format in ("coo", "csc"))
    # The stand-in runs threads in another order each time.
    rng = np.random.default_rng(0)
    tensor.val[...] = cupy.asarray(rng.standard_normal(tensor.val.shape, np.float32))
    assert len({(tensor @ x).get().tobytes() for _ in range(5)}) == 1


def test_torch_switches_determinism_for_plans_made_before(cupy):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    tensor = on_gpu(rng.standard_normal(MATRIX.shape, np.float32), "csc")
    x = cupy.asarray(VECTOR)
    plan = ust.plan(ust.matmul, tensor, x, backend="generated")
    plan(tensor, x)
    torch.use_deterministic_algorithms(True)
    try:
        assert len({plan(tensor, x).get().tobytes() for _ in range(5)}) == 1
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("x", [VECTOR, COLUMNS], ids=["vector", "columns"])
def test_cusparse_can_be_forced(gpu, cupy, cusparse, format, x):
    tensor, out = on_gpu(format=format), cupy.ones((MATRIX @ x).shape, np.float32)
    ust.matmul(tensor, cupy.asarray(x), out, 2, 3, backend="cusparse")
    assert_same(out, 2 * MATRIX @ x + 3)
    assert gpu is None or (cusparse.calls[-1][0] == "multiply" and not gpu.launches)


def test_a_plan_times_both_backends_and_runs_the_faster(cupy, cusparse):
    tensor, x = on_gpu(), cupy.asarray(COLUMNS)
    plan = ust.plan(ust.matmul, tensor, x)
    generated, called = map(float, re.findall(r"([\d.]+) us", str(plan)))
    chosen = "cuSPARSE SpMM" in str(plan)
    assert generated == called or chosen == (called < generated)
    calls = cusparse and len(cusparse.calls)
    assert_same(plan(tensor, x), MATRIX @ COLUMNS)
    assert cusparse is None or (len(cusparse.calls) > calls) == chosen


def test_misaligned_operands_fall_back(gpu, cupy, cusparse, monkeypatch):
    monkeypatch.setattr("ust.gpu_products._WORTH_CUSPARSE", 0)
    tensor = on_gpu()
    assert_same(tensor @ cupy.asarray(VECTOR), MATRIX @ VECTOR)
    assert gpu is None or not gpu.launches
    assert_same(tensor @ shifted(cupy, VECTOR), MATRIX @ VECTOR)
    assert gpu is None or gpu.launches
    with pytest.raises(ValueError, match="aligned"):
        ust.matmul(tensor, shifted(cupy, VECTOR), backend="cusparse")


def test_cusparse_says_why_it_cannot_serve(cupy, cusparse):
    with pytest.raises(ValueError, match="cuSPARSE takes CSR"):
        ust.matmul(on_gpu(format="dia"), cupy.asarray(VECTOR), backend="cusparse")


def test_without_nvmath_generated_kernels_serve(cupy, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvmath.bindings.cusparse", None)
    monkeypatch.setattr("ust.gpu_products._WORTH_CUSPARSE", 0)
    tensor, x = on_gpu(), cupy.asarray(VECTOR)
    assert_same(tensor @ x, MATRIX @ VECTOR)
    assert "needs nvmath-python" in str(ust.plan(ust.matmul, tensor, x))
    with pytest.raises(ValueError, match="pip install nvmath-python"):
        ust.matmul(tensor, x, backend="cusparse")


def test_duplicates_add_up(cupy):
    pos, crd, val = map(cupy.asarray, ([0, 3], [0, 0, 0], [1.0, 2.0, 4.0]))
    tensor = ust.from_levels("csr", (1, 2), {1: pos}, {1: crd}, val)
    assert (tensor @ cupy.asarray([10.0, 1.0])).tolist() == [70]


@pytest.mark.parametrize("format", LAYOUTS)
def test_strided_and_empty_operands(cupy, format):
    x = cupy.asarray([[1.0, 2.0], [3.0, 4.0]]).T
    assert (on_gpu(np.diag([1.0, 2.0]), format) @ x).tolist() == [[1, 3], [4, 8]]
    for rows, inner in [(4, 5), (0, 3), (2, 0)]:
        cupy.full((rows, 2), np.nan)  # its memory goes back to the pool
        tensor = on_gpu(np.zeros((rows, inner), np.float32), format)
        assert_same(tensor @ cupy.ones((inner, 2), np.float32), np.zeros((rows, 2), np.float32))


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_nan_against_an_absent_entry(cupy, format):
    assert (on_gpu(np.array([[0, 2.0]]), format) @ cupy.asarray([np.nan, 3])).tolist() == [6]


@pytest.mark.parametrize("format", ["csr", "coo"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_sum_in_float32(cupy, format, dtype):
    ones = np.ones((1, 4096), dtype)
    assert_same(on_gpu(ones, format) @ cupy.asarray(ones[0]), np.array([4096], dtype))
