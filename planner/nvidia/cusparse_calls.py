"""Calls into cuSPARSE through nvmath-python: handles, descriptors and work buffers."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.cuda.launch import cupy, external_stream
from ust.formats.dtypes import DType

# The manual asks only for an element's size, but SpMM before CUDA 13.1 can go wrong on less.
ALIGNMENT = 16
# CUDA's `cudaDataType` and cuSPARSE's `cusparseIndexType_t`.
VALUE_TYPES = {
    "float32": 0,
    "float64": 1,
    "float16": 2,
    "complex64": 4,
    "complex128": 5,
    "bfloat16": 14,
}
INDEX_TYPES = {"int32": 2, "int64": 3}
# This one pointer means a different stream in each thread.
_PER_THREAD_STREAM = 2


class Sparse(NamedTuple):
    format: str  # "csr", "coo" or "bsr"
    shape: tuple[int, ...]
    block: int
    outer: Any  # the rows' offsets, or each entry's row
    inner: Any
    values: Any


class Dense(NamedTuple):
    rows: int
    columns: int
    leading: int
    row_major: bool
    dtype: DType

    @property
    def span(self) -> int:
        return self.leading * (self.rows if self.row_major else self.columns)


class Call(NamedTuple):
    """`out = alpha * sparse @ x + beta * out`, less the memory of `x` and `out`."""

    sparse: Sparse
    transposed: bool
    x: Dense
    out: Dense
    compute: DType
    factors: tuple[str, ...] = ()
    algorithm: str = "DEFAULT"

    @property
    def routine(self) -> str:
        return "SpMV" if self.x.columns == 1 else "SpMM"


def library() -> Any:
    return import_module("nvmath.bindings.cusparse")


def check_addresses(x: int, out: int) -> None:
    if (x | out) % ALIGNMENT:
        raise ValueError(
            f"cuSPARSE needs {'x' if x % ALIGNMENT else 'out'} aligned to {ALIGNMENT} bytes; "
            'pass a copy, or use backend="generated"'
        )


@cache
def _handle(cusparse: Any, device: int) -> tuple[int, threading.Lock]:
    """One for each device, kept for good: making or destroying a handle can synchronise."""
    with relaxed_capture():
        return cusparse.create(), threading.Lock()


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate while a graph is being captured, as torch's allocator does."""
    driver = import_module("cuda.bindings.driver")
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    _, previous = driver.cuThreadExchangeStreamCaptureMode(relaxed)
    try:
        yield
    finally:
        if previous is not None:
            driver.cuThreadExchangeStreamCaptureMode(previous)


class _Workspace(NamedTuple):
    """What one stream has to itself. cuSPARSE ties a preprocessed buffer to its descriptor."""

    x: int
    out: int
    arguments: tuple[int, ...]
    memory: Any


class Binding:
    """A call that is ready to run, on any thread and stream of the sparse operand's device.

    A captured graph uses the work buffer of the stream that it was captured on. So the binding
    must outlive the graph, and graphs captured on one stream must not be replayed concurrently.
    """

    def __init__(self, call: Call, preprocess: bool) -> None:
        self._call, self._preprocesses = call, preprocess
        self._cuda = cupy().cuda
        self._cusparse = cusparse = library()
        self._handle, self._lock = _handle(cusparse, call.sparse.values.device.id)
        operation = cusparse.Operation["TRANSPOSE" if call.transposed else "NON_TRANSPOSE"]
        if call.routine == "SpMV":
            name, self._operations = "sp_mv", [operation]
            self._point = cusparse.dn_vec_set_values
        else:
            name, self._operations = "sp_mm", [operation, cusparse.Operation.NON_TRANSPOSE]
            self._point = cusparse.dn_mat_set_values
        self._multiply, self._buffer_size, self._preprocess = (
            getattr(cusparse, name + suffix) for suffix in ("", "_buffer_size", "_preprocess")
        )
        self._algorithm = getattr(cusparse, f"{call.routine}Alg")[call.algorithm]
        # cuSPARSE reads alpha and beta from the host before it returns, so one pair is enough.
        self._scalars = np.array([1, 0], call.compute)
        self._slots = [("alpha", "beta").index(factor) for factor in call.factors]
        self._workspaces: dict[Hashable, _Workspace] = {}

    def run(self, stream: int, x: int, out: int, *factors: np.generic) -> None:
        check_addresses(x, out)
        key = (threading.get_ident(),) if stream == _PER_THREAD_STREAM else stream
        # The lock covers only the enqueueing: streams still overlap on the device.
        with self._lock:
            self._cusparse.set_stream(self._handle, stream)
            for slot, factor in zip(self._slots, factors, strict=True):
                self._scalars[slot] = factor
            workspace = self._workspaces.get(key) or self._workspace(key, stream, x, out)
            self._point(workspace.x, x)
            self._point(workspace.out, out)
            self._multiply(*workspace.arguments)

    def _workspace(self, key: Hashable, stream: int, x: int, out: int) -> _Workspace:
        preprocess = self._preprocesses
        if preprocess and self._cuda.runtime.streamIsCapturing(stream):
            # Preprocessing would be recorded and not run, leaving later calls an unfilled buffer.
            key, preprocess = (key, "captured"), False
        if key not in self._workspaces:
            self._workspaces[key] = self._prepare(stream, x, out, preprocess)
        return self._workspaces[key]

    def _prepare(self, stream: int, x: int, out: int, preprocess: bool) -> _Workspace:
        call = self._call
        sparse = self._describe_sparse(call.sparse)
        x, out = self._describe_dense(call.x, x), self._describe_dense(call.out, out)
        alpha = self._scalars.ctypes.data
        operands = (alpha, sparse, x, alpha + self._scalars.itemsize, out)
        compute = VALUE_TYPES[call.compute.name]
        arguments = (self._handle, *self._operations, *operands, compute, self._algorithm)
        # CuPy's pool reuses memory in the order of the stream that is current when it is taken.
        with relaxed_capture(), external_stream(stream):
            memory = self._cuda.alloc(self._buffer_size(*arguments))
        if preprocess:
            self._preprocess(*arguments, memory.ptr)
        return _Workspace(x, out, (*arguments, memory.ptr), memory)

    def _describe_sparse(self, sparse: Sparse) -> int:
        cusparse, block = self._cusparse, sparse.block
        sizes = (*(extent // block for extent in sparse.shape), sparse.inner.size)
        arrays = [array.data.ptr for array in (sparse.outer, sparse.inner, sparse.values)]
        index = INDEX_TYPES[sparse.inner.dtype.name]
        types = (index, cusparse.IndexBase.ZERO, VALUE_TYPES[sparse.values.dtype.name])
        if sparse.format == "coo":
            descriptor = cusparse.create_coo(*sizes, *arrays, *types)
        elif sparse.format == "csr":
            descriptor = cusparse.create_csr(*sizes, *arrays, index, *types)
        else:
            order = cusparse.Order.ROW
            descriptor = cusparse.create_bsr(*sizes, block, block, *arrays, index, *types, order)
        return self._own(descriptor, cusparse.destroy_sp_mat)

    def _describe_dense(self, dense: Dense, address: int) -> int:
        cusparse, dtype = self._cusparse, VALUE_TYPES[dense.dtype.name]
        if self._call.routine == "SpMV":
            descriptor = cusparse.create_dn_vec(dense.rows, address, dtype)
            return self._own(descriptor, cusparse.destroy_dn_vec)
        order = cusparse.Order["ROW" if dense.row_major else "COL"]
        sizes = (dense.rows, dense.columns, dense.leading)
        descriptor = cusparse.create_dn_mat(*sizes, address, dtype, order)
        return self._own(descriptor, cusparse.destroy_dn_mat)

    def _own(self, descriptor: int, destroy: Callable[[int], None]) -> int:
        # Descriptors are host memory, so work in flight does not need them.
        weakref.finalize(self, destroy, descriptor).atexit = False
        return descriptor
