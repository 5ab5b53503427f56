"""Devices, streams, graphs and the lifetimes of buffers, with CuPy and with torch."""

import gc
import weakref

import numpy as np
import pytest
from gpu_support import COLUMNS, MATRIX, VECTOR, never_waiting, on_gpu
from support import assert_same, assert_stores

import ust
from ust.codegen.cuda import lifetimes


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
