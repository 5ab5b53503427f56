"""Dispatch of 2:4 products to cuSPARSELt: the real library on a GPU, and else a mock of it."""

import gc
import re
import sys

import mock_cusparse
import mock_cusparselt
import numpy as np
import pytest
from support import assert_same, dense_product, random_values

import ust
from ust.codegen.cuda import launch, lifetimes
from ust.codegen.target import Gpu
from ust.planner.nvidia import cusparselt


@pytest.fixture(autouse=True)
def library(gpu, monkeypatch):
    """The mock, or None for the real library."""
    if gpu is None:
        pytest.importorskip("nvmath.bindings.cusparseLt")
        return None
    mock_cusparse.install(monkeypatch)
    return mock_cusparselt.install(monkeypatch)


@pytest.fixture
def mock(library):
    return library or pytest.skip("only the mock keeps a record")


def numbers(shape, dtype="float16", seed=0):
    return random_values(np.random.default_rng(seed), shape, dtype)


def two_of_four(shape=(32, 48), dtype="float16"):
    """A dense array, in which some groups are short, and its tensor."""
    dense = numbers(shape, dtype, 1)
    groups = dense.reshape(-1, 4)
    groups[np.random.default_rng(2).random(groups.shape).argsort() >= 2] = 0
    return dense, ust.asarray(dense, "structured(2, 4)").to("cuda")


def laid_out(cupy, array, order, padding=8):
    whole = cupy.full([size + padding for size in array.shape], 7, array.dtype, order)
    part = whole[tuple(map(slice, array.shape))]
    part[...] = cupy.asarray(array)
    return part, whole


def steps(mock):
    return [step for step, _ in mock.calls]


@pytest.mark.parametrize("factors", [(1, 0), (2, 0), (1, -1), (2, 3)])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_types_layouts_and_factors(gpu, cupy, library, dtype, orders, factors):
    (dense, tensor), x = two_of_four(dtype=dtype), numbers((48, 24), dtype)
    before = numbers((32, 24), dtype, 3)
    (operand, _), (out, whole) = (laid_out(cupy, *each) for each in zip((x, before), orders))
    waits = gpu and gpu.waits
    ust.matmul(tensor, operand, out, *factors, backend="cusparse")
    assert gpu is None or (gpu.waits == waits and steps(library) == ["compress", "multiply"])
    expected = factors[0] * dense_product(dense, x, int) + factors[1] * before.astype(int)
    assert_same(out, expected.astype(dtype))
    assert (whole.get()[32:] == 7).all() and (whole.get()[:, 24:] == 7).all()


def test_a_linear_layer(cupy):
    (dense, tensor), x = two_of_four(), numbers((8, 48))
    assert_same(ust.matmul(cupy.asarray(x), tensor.T, backend="cusparse"), x @ dense.T)


def test_values_are_read_live(cupy):
    (dense, tensor), x = two_of_four(), numbers((48, 8))
    plan = ust.plan(ust.matmul, tensor, cupy.asarray(x), backend="cusparse")
    assert "cuSPARSELt 2:4" in str(plan)
    assert_same(plan(tensor, cupy.asarray(x)), dense @ x)
    tensor.val[...] *= 2
    assert_same(plan(tensor, cupy.asarray(x)), 2 * dense @ x)


@pytest.mark.parametrize("factors", [(1, 0), (2, 3)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_only_stored_slots_meet_nan_and_infinity(cupy, value, order, factors):
    (_, tensor), x, before = two_of_four(), numbers((48, 16)), numbers((32, 16))
    x[0, 1] = x[47, 15] = value
    expected = ust.matmul(tensor.to("cpu"), x, before.copy(), *factors)
    (operand, _), (out, _) = (laid_out(cupy, each, order) for each in (x, before))
    ust.matmul(tensor, operand, out, *factors, backend="cusparse")
    np.testing.assert_array_equal(out.get(), expected)
    assert 0 < np.isfinite(expected[:, 15]).sum() < 32


def test_finite_products_are_not_redone(cupy, mock):
    mock.matmul = lambda *arguments: None
    out = cupy.full((32, 8), 7, np.float16)
    ust.matmul(two_of_four()[1], cupy.asarray(numbers((48, 8))), out, backend="cusparse")
    assert (out.get() == 7).all()


def test_calls_go_to_the_current_stream(cupy, mock):
    (_, tensor), x = two_of_four(), cupy.asarray(numbers((48, 8)))
    ust.matmul(tensor, x, backend="cusparse")
    with cupy.cuda.Stream() as stream:
        ust.matmul(tensor, x, backend="cusparse")
    assert [pointer for _, pointer in mock.calls] == [0, 0, stream.ptr, stream.ptr]
    assert len(mock.handles) == 1 and len(mock.objects) == 6


def test_it_is_the_default_only_where_compressing_pays(cupy, mock, monkeypatch):
    (dense, tensor), x = two_of_four(), numbers((48, 64))
    monkeypatch.setattr("ust.gpu_products._WORTH_CUSPARSE", 0)
    assert_same(tensor @ cupy.asarray(x), dense @ x)
    monkeypatch.setattr(cusparselt, "_WORTH_CALLING", 0)
    tensor = two_of_four()[1]
    assert_same(tensor @ cupy.asarray(x[:, :56].copy()), dense @ x[:, :56])
    assert not mock.handles
    assert_same(tensor @ cupy.asarray(x), dense @ x)
    assert steps(mock) == ["compress", "multiply"]
    shifted = cupy.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    shifted[...] = cupy.asarray(x)
    assert_same(tensor @ shifted, dense @ x)
    with pytest.raises(ValueError, match="x aligned"):
        ust.matmul(tensor, shifted, backend="cusparse")
    assert len(mock.calls) == 2


def test_a_plan_times_both_backends(cupy):
    (dense, tensor), x = two_of_four(), numbers((48, 8))
    plan = ust.plan(ust.matmul, tensor, cupy.asarray(x))
    generated, called = map(float, re.findall(r"([\d.]+) us", str(plan)))
    assert generated == called or ("cuSPARSELt" in str(plan)) == (called < generated)
    assert_same(plan(tensor, cupy.asarray(x)), dense @ x)


def refusal(*operands, **options):
    assert "generated kernels: " in str(ust.plan(ust.matmul, *operands, **options))
    with pytest.raises(ValueError, match="cannot serve") as caught:
        ust.matmul(*operands, **options, backend="cusparse")
    return str(caught.value)


def test_doubtful_operands_are_refused(cupy):
    tensor, x = two_of_four()[1], cupy.asarray(numbers((48, 16)))
    assert "summed axis" in refusal(tensor.T, x[:32])
    assert "not 24, 48 and 16" in refusal(two_of_four((24, 48))[1], x)
    assert "not 32, 40 and 16" in refusal(two_of_four((32, 40))[1], x[:40])
    assert "not 32, 48 and 12" in refusal(tensor, x[:, :12])
    assert "not 32, 48 and 1" in refusal(tensor, x[:, 0].copy())
    assert "empty" in refusal(tensor, x[:, :0])
    assert "strides" in refusal(tensor, x[:, ::2])
    assert "16 bytes" in refusal(tensor, laid_out(cupy, x.get(), "C", 3)[0])
    assert "batches" in refusal(tensor, cupy.stack([x, x]))
    assert "for float32 times" in refusal(two_of_four(dtype="float32")[1], x.astype("f4"))
    assert "into float32" in refusal(tensor, x, cupy.zeros((32, 16), "f4"))
    assert "computed in float64" in refusal(tensor, x, compute_dtype="float64")
    ust.set_deterministic(True)
    try:
        assert "same bits" in refusal(tensor, x)
    finally:
        ust.set_deterministic(False)


def test_a_library_that_cannot_serve_is_a_reason(cupy, mock, monkeypatch):
    operands = two_of_four()[1], cupy.asarray(numbers((48, 8)))
    mock.supports = False
    assert "NOT_SUPPORTED" in refusal(*operands) and not mock.objects
    mock.version = (0, 7, 1)
    assert "cuSPARSELt 0.8.0 or newer, not 0.7.1" in refusal(*operands)
    monkeypatch.setitem(sys.modules, "nvmath.bindings.cusparseLt", None)
    assert "pip install nvmath-python nvidia-cusparselt" in refusal(*operands)
    monkeypatch.setattr(launch, "gpu", lambda device: Gpu("sm_75"))
    assert "sm_75 has no sparse tensor cores" in refusal(*operands)


def test_descriptors_live_as_long_as_their_users(cupy, mock):
    (dense, tensor), x = two_of_four(), numbers((48, 8))
    for _ in range(2):
        assert_same(ust.matmul(tensor, cupy.asarray(x), backend="cusparse"), dense @ x)
        cusparselt._multiplier.cache_clear()
        gc.collect()
        assert len(mock.objects) == 6
    del tensor
    for _ in range(2):
        gc.collect()
        lifetimes._release()
    assert not mock.objects
