"""Products large enough to be shared out, Python threads, and fork."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from processes import script
from support import assert_same, random_values

import ust

PANELS = "(i, j) -> (j / 64: dense, i: dense, j % 64: compressed)"


@pytest.fixture(autouse=True)
def four_threads():
    before = ust.get_num_threads()
    ust.set_num_threads(4)
    yield
    ust.set_num_threads(before)


def random_matrix(shape, count, seed=0):
    rng = np.random.default_rng(seed)
    coords = tuple(rng.integers(size, size=count) for size in shape)
    return sp.csr_array((rng.integers(1, 4, count).astype("f4"), coords), shape=shape)


def operand(*shape):
    return random_values(np.random.default_rng(1), shape, "float32")


def placed(array, offset):
    """A copy that starts `offset` bytes after a 64-byte boundary."""
    room = np.empty(array.nbytes + 128, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % 64 + offset)
    moved[...] = array
    return moved


@pytest.mark.parametrize("format", ["csr", "coo", "dcsr", "bsr(2, 2)"])
@pytest.mark.parametrize("columns", [(), (9,)])
def test_one_huge_row_is_shared_out(format, columns):
    dense = np.zeros((7, 100_001), "f4")
    dense[:, ::5000], dense[3] = 2, 1
    tensor, x = ust.asarray(dense, format), operand(100_001, *columns)
    assert "private sums" in str(ust.plan(ust.matmul, tensor, x))
    assert_same(tensor @ x, dense @ x)
    out = np.ones_like(dense @ x)
    assert_same(ust.matmul(tensor, x, out, 2, 3), 2 * dense @ x + 3)


@pytest.mark.parametrize(
    ("format", "shape", "count", "columns", "path"),
    [
        ("csr", (900, 200), 40_000, 64, "unless they are aligned"),
        ("csr", (900, 200), 40_000, 33, "to align its rows;"),
        ("csc", (200, 900), 40_000, 33, "should not share a vector"),
        ("csc", (200, 900), 40_000, 64, "private sums"),
        ("csc", (9000, 900), 30_000, 48, "skip the entries outside"),
        ("dcsc", (9000, 900), 30_000, 48, "skip the entries outside"),
        ("coo", (900, 200), 40_000, 8, "balanced by entries"),
        ("bsr(4, 3)", (901, 200), 20_000, 17, "balanced by entries"),
        ("dia", (700, 300), 5_000, 5, "own windows"),
        (PANELS, (900, 300), 40_000, 128, "balanced by entries"),
    ],
)
def test_each_way_to_share_a_product(format, shape, count, columns, path):
    matrix = random_matrix(shape, count)
    tensor, x = ust.asarray(matrix, format), operand(shape[1], columns)
    assert path in str(ust.plan(ust.matmul, tensor, x))
    expected = matrix @ x
    for offset in (0, 4, 16, 0):
        assert_same(tensor @ placed(x, offset), expected)
        out = placed(np.full_like(expected, np.nan), offset)
        assert_same(ust.matmul(tensor, placed(x, 16 - offset), out), expected)
    assert_same(tensor @ np.asfortranarray(x), expected)
    assert_same(x.T.copy() @ tensor.T, expected.T)
    assert_same(tensor @ x[:, 0], expected[:, 0])
    assert_same(tensor.T @ expected[:, 0], matrix.T @ expected[:, 0])


@pytest.mark.parametrize("source", ["csr", "csc", "coo"])
def test_large_conversions_and_sums(source):
    matrix, other = (random_matrix((3000, 2000), 900_000, seed) for seed in (0, 1))
    tensor = ust.asarray(matrix.asformat(source))
    pairs = [(tensor.convert(name), matrix.asformat(name)) for name in ("csr", "csc")]
    pairs.append((tensor.convert("bsr(2, 2)"), matrix.tobsr((2, 2)).sorted_indices()))
    for ours, theirs in [*pairs, (ust.add(other, tensor), other + matrix)]:
        np.testing.assert_array_equal(ours.pos(1), theirs.indptr)
        np.testing.assert_array_equal(ours.crd(1), theirs.indices)
        np.testing.assert_array_equal(ours.val, theirs.data)


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("columns", [(), (16,)])
def test_the_same_bits_each_time(format, columns):
    rng = np.random.default_rng(0)
    tensor = ust.asarray(rng.standard_normal((3, 50_000), "f4"), format)
    x = rng.standard_normal((50_000, *columns), "f4")
    assert len({(tensor @ placed(x, 4 * n)).tobytes() for n in range(20)}) == 1


def test_python_threads_share_tensors_and_the_pool():
    matrix = random_matrix((500, 400), 30_000)
    shared = [ust.asarray(matrix), ust.asarray(matrix, "csc")]

    def work(n):
        x = operand(400, 1 + n % 40) + n
        tensor = shared[n % 2] if n % 5 else shared[n % 2].convert("dcsr")
        if n % 50 == 49:
            ust.set_num_threads(2 + n // 50)
        for _ in range(5):
            assert_same(tensor @ x, matrix @ x)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(200)))


def test_set_num_threads():
    matrix, x = random_matrix((900, 200), 40_000), operand(200, 64)
    tensor = ust.asarray(matrix)
    for count, words in ((1, "on the calling thread"), (7, "on 7 threads")):
        ust.set_num_threads(count)
        assert ust.get_num_threads() == count
        assert words in str(ust.plan(ust.matmul, tensor, x))
        assert_same(tensor @ x, matrix @ x)
    for bad in (0, -1, 10**6, 1.5):
        with pytest.raises((ValueError, TypeError)):
            ust.set_num_threads(bad)


def test_the_gil_is_released():
    tensor, x = ust.asarray(random_matrix((2000, 500), 200_000)), operand(500, 33)
    tensor @ x
    gate, seen, interval = threading.Lock(), [], sys.getswitchinterval()
    gate.acquire()
    other = threading.Thread(target=lambda: seen.append(gate.acquire()))
    sys.setswitchinterval(1000)  # so that the other thread runs only if it is let in
    try:
        other.start()
        gate.release()
        assert any((tensor @ x) is not None and seen for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


PRODUCT = """
    import os, signal, sys
    import numpy as np

    def product(format="csr"):
        import ust
        assert ust.get_num_threads() == 3
        dense = np.arange(400 * 300).reshape(400, 300) % 3.0
        ones = sys.modules.get("torch", np).asarray(np.ones((300, 32)))
        result = np.asarray(ust.asarray(dense, format) @ ones)
        assert (result == dense.sum(axis=1, keepdims=True)).all()

    def in_children():
        children = []
        for format in ("csr", "csc"):
            children.append(os.fork())
            if not children[-1]:
                signal.alarm(20)
                product(format)
                os._exit(0)
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
"""
TORCH = "import torch; torch.set_num_threads(3); torch.ones(10**6).exp()"


@pytest.mark.parametrize(
    "steps",
    [
        "product(); in_children(); product(); assert 'torch' not in sys.modules",
        f"product(); {TORCH}; product(); in_children(); product()",
        f"{TORCH}; in_children()",
    ],
    ids=["without torch", "with torch", "imported after the fork"],
)
def test_fork(steps):
    script(PRODUCT, steps, UST_NUM_THREADS=3)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize(("wrap", "started"), [("torch.from_numpy", "0"), ("", "2")])
def test_torch_lends_its_threads_to_its_own_operands(wrap, started):
    count = "len(os.listdir('/proc/self/task'))"
    operands = "m = scipy.sparse.random_array((2000, 2000), density=0.05, format='csr', rng=0)"
    steps = f"{TORCH}; import os, numpy, scipy.sparse, ust; {operands}; before = {count}"
    product = f"ust.asarray(m) @ {wrap}(numpy.ones((2000, 8))); print({count} - before)"
    assert script(PRODUCT, f"{steps}; {product}", UST_NUM_THREADS=3) == started
