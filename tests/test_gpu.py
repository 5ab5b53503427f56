"""Tensors on a GPU: a real one if there is one, and else the stand-in."""

import copy
import gc
import pickle
import re
import sys
import weakref
from contextlib import contextmanager
from importlib import import_module

import mock_cusparse
import numpy as np
import pytest
import scipy.sparse
from gpu_cases import CASES
from support import assert_same, assert_stores, random_values, scrambled

import ust
from ust.codegen.cuda import lifetimes
from ust.planner.conversions.gpu_jobs import GpuJob

LAYOUTS = ["csr", "csc", "coo", "dia"]
RNG = np.random.default_rng(0)
MATRIX = random_values(RNG, (24, 36), "float32", 0.3)
VECTOR, COLUMNS = (random_values(RNG, shape, "float32") for shape in (36, (36, 8)))


@pytest.fixture
def cupy(gpu):
    return import_module("cupy")


@pytest.fixture
def sparse(gpu):
    return import_module("cupyx.scipy.sparse")


@pytest.fixture
def record(gpu):
    if gpu is None:
        pytest.skip("only the stand-in keeps a record")
    return gpu


@pytest.fixture
def deterministic():
    ust.set_deterministic(True)
    yield
    ust.set_deterministic(False)


@pytest.fixture
def cusparse(gpu, monkeypatch):
    """The mock, with its record of calls, or None for the real library."""
    if gpu is None:
        pytest.importorskip("nvmath.bindings.cusparse")
        return None
    return mock_cusparse.install(monkeypatch)


def on_gpu(dense=MATRIX, format="csr"):
    return ust.asarray(dense, format).to("cuda")


def cupy_matrix(sparse, layout, dense=MATRIX):
    return getattr(sparse, f"{layout}_matrix")(scipy.sparse.coo_matrix(dense).asformat(layout))


def shifted(cupy, array):
    """A copy that starts one element past an aligned address."""
    moved = cupy.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    moved[...] = cupy.asarray(array)
    return moved


@contextmanager
def never_waiting(gpu):
    if gpu is None:
        yield  # on a device, the tests that capture graphs would fail on a wait
        return
    before = gpu.waits
    yield
    assert gpu.waits == before


# Schedules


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


# Views and exports


def test_dense_arrays_are_shared(cupy):
    array = cupy.asarray(MATRIX)[::2, ::-1]
    tensor = ust.asarray(array, copy=False)
    assert tensor.to_cupy().data.ptr == array.data.ptr
    array[0, 0] = 9
    assert_same(tensor.to_numpy(), array.get())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matrices_are_shared_and_never_stale(cupy, sparse, layout):
    matrix, x = cupy_matrix(sparse, layout), cupy.asarray(VECTOR)
    tensor = ust.asarray(matrix, copy=False)
    assert tensor.device == "cuda:0"
    exported = tensor.to_cupy()
    assert (exported.format, exported.data.data.ptr) == (layout, matrix.data.data.ptr)
    assert_same(ust.matmul(matrix, x), MATRIX @ VECTOR)
    assert_same(tensor @ x, MATRIX @ VECTOR)
    matrix.data *= 2
    assert_same(tensor @ x, 2 * MATRIX @ VECTOR)
    matrix.data = 2 * matrix.data
    assert_same(tensor @ x, 4 * MATRIX @ VECTOR)
    assert_same(x @ tensor.T, 4 * MATRIX @ VECTOR)


def test_a_sparse_vector_of_cupy_is_a_row(gpu, cupy, sparse):
    if gpu is None:
        vector = sparse.coo_array(cupy.asarray(MATRIX[0]))
    else:
        vector = sparse.coo_array(cupy.asarray(MATRIX[:1]))
        vector.shape, vector.ndim = (36,), 1
    assert_same(ust.matmul(vector, cupy.asarray(COLUMNS)), MATRIX[0] @ COLUMNS)


def test_a_view_follows_sorting_and_compaction(cupy, sparse):
    arrays = np.float32([1, 0, 2, 4]), np.int32([2, 1, 0, 0]), np.int32([0, 4])
    matrix = sparse.csr_matrix(tuple(map(cupy.asarray, arrays)), shape=(1, 3))
    tensor, x = ust.asarray(matrix), cupy.asarray(np.float32([1, 10, 100]))
    for change in (matrix.sort_indices, matrix.sum_duplicates, matrix.eliminate_zeros):
        change()
        assert (tensor @ x).tolist() == [106]
    assert tensor.nse == 2


def test_an_export_shares_all_or_nothing(cupy):
    i, j = ust.dimensions("i j")
    format = ust.TensorFormat([i, j], [(i, ust.Dense()), (j, ust.Compressed(crd_bits=8))])
    narrow = on_gpu(format=format)
    for tensor in (narrow, on_gpu(format="bsr(2, 2)"), ust.asarray(MATRIX, "csr")):
        exported = tensor.to_cupy()
        assert_same(exported.toarray(), MATRIX)
        exported.data[...] = 0
        assert_same(tensor.to_numpy(), MATRIX)
    with pytest.raises(TypeError, match="CuPy's sparse arrays"):
        on_gpu(MATRIX.astype(int)).to_cupy()


def test_moving(gpu):
    host = ust.asarray(MATRIX, "bsr(2, 3)")
    moved = host.to("cuda")
    assert (moved.device, moved.format, moved.nbytes) == ("cuda:0", host.format, host.nbytes)
    assert moved.to("cuda:0") is moved
    assert_stores(moved, MATRIX)
    assert_same(moved.to_scipy().toarray(), MATRIX)
    with pytest.raises(ValueError, match="a device is"):
        host.to("gpu")


def test_from_coords_and_levels(cupy):
    coords, values = cupy.asarray([[1, 0, 1], [2, 1, 2]]), cupy.asarray([1.0, 2.0, 4.0])
    built = ust.from_coords(coords, values, (2, 3), "csr")
    assert built.device == "cuda:0"
    assert_stores(built, np.array([[0, 2, 0], [0, 0, 5.0]]))
    shared = ust.from_levels("csr", (2, 3), {1: built.pos(1)}, {1: built.crd(1)}, built.val)
    assert shared.val.data.ptr == built.val.data.ptr
    with pytest.raises(ValueError, match="out of range"):
        ust.from_coords(coords, values, (2, 2))
    with pytest.raises(ValueError, match="must not decrease"):
        ust.from_levels("csr", (2, 3), {1: cupy.asarray([0, 3, 2])}, {1: coords[1]}, values)
    with pytest.raises(ValueError, match="one device"):
        ust.from_coords(coords.get(), values, (2, 3))


def test_pickle_copy_and_repr(gpu):
    tensor = on_gpu()
    assert repr(tensor) == repr(tensor.to("cpu")).replace("on cpu", "on cuda:0")
    restored, copied = pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)
    tensor.val[...] = 0
    assert copied.device == "cuda:0"
    assert_stores(restored, MATRIX)
    assert_stores(copied, MATRIX)


# Conversions and sums


def assert_equal_arrays(tensor, host):
    assert (tensor.device, tensor.format) == ("cuda:0", host.format)
    for ours, theirs in zip(tensor._current().storage.arrays, host._current().storage.arrays):
        assert_same(ours, theirs)


@pytest.fixture(scope="module")
def large():
    """Many tasks' worth, with empty rows that span whole chunks of parents."""
    dense = random_values(np.random.default_rng(1), (1500, 700), "float32", 0.02)
    dense[200:900], dense[1400:], dense[:, 100:400] = 0, 0, 0
    return dense


@pytest.mark.parametrize("source", ["dense", "csr", "coo", "bsr(2, 2)", "scrambled"])
@pytest.mark.parametrize("target", ["csr", "csc", "dcsr", "crow", "bsr(2, 2)", "dense"])
def test_conversion(gpu, large, source, target):
    rng = np.random.default_rng(0)
    host = scrambled(rng, large) if source == "scrambled" else ust.asarray(large, source)
    converted = host.to("cuda").convert(target)
    assert_equal_arrays(converted, host.convert(target))
    assert_same(converted.to_numpy(), large)


def test_finishing_stays_inside_a_level_shorter_than_the_rest(record, interpreted):
    tensor = ust.from_coords([[0], [599], [1]], [1.0], (1, 600, 2)).to("cuda")
    converted = tensor.convert("(i, j, k) -> (i: compressed, j: dense, k: compressed)")
    assert converted.pos(2).tolist() == [0] * 600 + [1]


def test_conversion_spreads_its_work_and_seldom_waits(record, large):
    tensor = on_gpu(large)
    waits = record.waits
    tensor.convert("csc")
    assert record.waits - waits <= 3
    assert max(launch.grid[0] for launch in record.launches) > 1
    assert [launch.name for launch in record.launches[-3:]] == ["finish0"] * 3


@pytest.mark.parametrize("target", ["diai", "diaj"])
def test_long_diagonals_are_filled_by_many_threads(gpu, monkeypatch, target):
    values = np.random.default_rng(0).random((3, 2000))
    host = ust.asarray(scipy.sparse.dia_array((values, [-7, 0, 1]), (2000, 2000)).tocsr())
    lengths, tabulate = [], GpuJob._tabulate

    def measured(job, names, start, cuts, stop):
        lengths.extend(np.diff([start, *cuts.tolist(), stop]))
        tabulate(job, names, start, cuts, stop)

    monkeypatch.setattr(GpuJob, "_tabulate", measured)
    assert_equal_arrays(host.to("cuda").convert(target), host.convert(target))
    assert max(lengths) < 100


@pytest.mark.parametrize("format", ["csr", "coo", "dcsr"])
def test_sums(gpu, large, format):
    left, right = ust.asarray(large, format), ust.asarray(large[::-1], "csc")
    difference = left.to("cuda") - right.to("cuda")
    assert_equal_arrays(difference, left - right)
    assert_same(difference.to_numpy(), large - large[::-1])


def test_batch_levels(cupy):
    format = "(b, i, j) -> (b: batch, i: dense, j: compressed)"
    dense = np.stack([MATRIX, MATRIX[::-1]])
    tensor = ust.asarray(cupy.asarray(dense), format)
    assert_equal_arrays(tensor, ust.asarray(dense, format))
    assert_same(tensor @ cupy.asarray(COLUMNS), dense @ COLUMNS)
    assert_same(tensor.mT @ cupy.asarray(VECTOR[:24]), dense.mT @ VECTOR[:24])
    assert_stores(tensor.convert("coo"), dense)


# Devices, streams and lifetimes


def test_operands_on_different_devices(cupy):
    tensor, x = on_gpu(), cupy.asarray(VECTOR)
    for call in (
        lambda: tensor @ VECTOR,
        lambda: tensor.to("cpu") @ x,
        lambda: ust.matmul(tensor, x, np.empty(24, np.float32)),
        lambda: tensor + tensor.to("cpu"),
        lambda: ust.matmul(MATRIX, x),
        lambda: ust.plan(ust.matmul, tensor, VECTOR),
    ):
        with pytest.raises(ValueError, match=r"one device.*\.to\(device\)"):
            call()


def test_the_second_device(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x = cupy.asarray(VECTOR)
    tensor = on_gpu().to("cuda:1").convert("csc")
    y = ust.matmul(tensor + tensor, x, alpha=2)
    assert (tensor.device, y.device.id, cupy.cuda.runtime.getDevice()) == ("cuda:1", 1, 0)
    assert_same(y, 4 * MATRIX @ VECTOR)
    assert_same(tensor.to_numpy(), MATRIX)
    assert "cuda:1" in repr(tensor)
    with pytest.raises(ValueError, match="one device"):
        on_gpu() @ x


def test_work_goes_to_the_current_stream(gpu, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        tensor, x = on_gpu().convert("csc"), cupy.asarray(COLUMNS)
        with never_waiting(gpu):
            y, z = tensor @ x, x[:, :3].T @ tensor.T
        assert_same(y, MATRIX @ COLUMNS)
        assert_same(z, COLUMNS[:, :3].T @ MATRIX.T)
    assert gpu is None or {launch.stream for launch in gpu.launches} == {stream.ptr}


def used_tensor(cupy):
    """A tensor that a product has read, and a weak reference to its storage."""
    tensor = on_gpu()
    tensor @ cupy.asarray(VECTOR)
    return tensor, weakref.ref(tensor._current().storage)


def test_buffers_live_until_their_kernels_have_run(record, cupy):
    record.busy = True
    tensor, storage = used_tensor(cupy)
    del tensor
    gc.collect()
    assert storage()
    record.busy = False
    used_tensor(cupy)
    assert not storage()


def test_buffers_go_without_a_collection(record, cupy):
    gc.disable()
    try:
        assert not used_tensor(cupy)[1]()
    finally:
        gc.enable()


def test_no_event_is_touched_during_a_capture(record, cupy, monkeypatch):
    monkeypatch.setattr(lifetimes, "_captured", [])
    tensor, storage = used_tensor(cupy)
    with cupy.cuda.Stream() as stream:
        record.capturing.add(stream.ptr)
        del tensor
        gc.collect()
        record.capturing.clear()
    assert storage()


# Deterministic mode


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


# cuSPARSE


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


# Where other libraries have gone wrong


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


@pytest.mark.parametrize("extent", [2**31 + 6, 2**56])
def test_wide_coordinates_survive_conversion(cupy, extent):
    coords = cupy.asarray([[extent - 1, 0], [1, extent - 1]])
    tensor = ust.from_coords(coords, cupy.asarray([1.0, 2.0]), (extent, extent), "dcsc")
    assert (tensor.crd(0).tolist(), tensor.crd(1).tolist()) == ([1, extent - 1], [extent - 1, 0])


# Only on a real device


@pytest.fixture
def device(gpu, cupy):
    if gpu is not None:
        pytest.skip("needs a GPU")
    return cupy


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return torch


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_layouts(torch, layout, dtype):
    dense, x = (torch.tensor(each).to("cuda", getattr(torch, dtype)) for each in (MATRIX, COLUMNS))
    block = {"blocksize": (2, 2)} if layout.startswith("b") else {}
    source = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **block)
    tensor = ust.asarray(source, copy=False)
    assert torch.equal(tensor @ x, dense @ x)
    assert torch.equal(x.T @ tensor.T, (dense @ x).T)
    exported = tensor.to_torch()
    assert exported.layout == source.layout
    assert exported.values().data_ptr() == source.values().data_ptr()
    assert torch.equal(tensor.convert("dense").to_torch(), dense)
    source.values().mul_(2)
    assert torch.equal(tensor @ x, 2 * dense @ x)


def test_torch_side_streams(torch):
    tensor, x = on_gpu(), torch.zeros(36, device="cuda")
    values = torch.tensor(VECTOR, device="cuda")
    tensor @ x
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # on any other stream, the product would overtake the copy
        x.copy_(values)
        y = tensor @ x
        assert not torch.cuda.current_stream().query()
        del tensor
        assert_same(y.cpu().numpy(), MATRIX @ VECTOR)


@pytest.mark.parametrize("backend", ["generated", "cusparse"])
@pytest.mark.parametrize("format", ["csr", "csc"])
def test_cupy_graphs(device, request, backend, format):
    if backend == "cusparse":
        request.getfixturevalue("cusparse")
    with device.cuda.Stream(non_blocking=True) as stream:
        tensor, x = on_gpu(format=format), device.zeros(COLUMNS.shape, np.float32)
        out = device.empty((24, 8), np.float32)
        stream.begin_capture()
        ust.matmul(tensor, x, out, 2, backend=backend)
        graph = stream.end_capture()
        x.set(COLUMNS)
        graph.launch(stream)
        assert_same(out, 2 * MATRIX @ COLUMNS)


@pytest.mark.parametrize("backend", ["generated", "cusparse"])
@pytest.mark.parametrize("format", ["csr", "csc"])
def test_torch_graphs(torch, request, backend, format):
    if backend == "cusparse":
        request.getfixturevalue("cusparse")
    tensor, x = on_gpu(format=format), torch.zeros(COLUMNS.shape, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ust.matmul(tensor, x, alpha=2, backend=backend)
    x.copy_(torch.tensor(COLUMNS))
    graph.replay()
    assert_same(y.cpu().numpy(), 2 * MATRIX @ COLUMNS)


# torch without a device: to the stand-in, the host's memory is as good as a GPU's


@pytest.fixture
def pretending_torch(record, monkeypatch):
    torch = pytest.importorskip("torch")
    from ust.interop import torch_dense, torch_tensors

    library = torch_dense.TorchOnGpu(0)
    monkeypatch.setattr(lifetimes, "_current_streams", set())
    for module in (torch_dense, torch_tensors):
        monkeypatch.setattr(module, "library_of", lambda tensor: library)
    monkeypatch.setattr(torch_dense, "device_name", lambda device: "cpu")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0x70, raising=False)
    return torch


@pytest.mark.parametrize("layout", ["coo", "csr", "bsc"])
def test_torch_tensors_run_on_torchs_stream(record, pretending_torch, layout):
    torch, block = pretending_torch, {"blocksize": (2, 2)} if layout == "bsc" else {}
    source = torch.tensor(MATRIX).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **block)
    tensor, x = ust.asarray(source), torch.tensor(COLUMNS.T.copy()).T
    assert tensor.device == "cuda:0"
    with never_waiting(record):
        y = ust.matmul(tensor, x, alpha=2)
    assert_same(y.numpy(), 2 * MATRIX @ COLUMNS)
    assert_stores(tensor.convert("csc"), MATRIX)
    assert {launch.stream for launch in record.launches} == {0x70}
