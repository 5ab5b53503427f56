"""Operands on the GPU, the libraries that ust is compared with there, and the clock."""

import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from unittest import mock

import cupy
import cupyx.scipy.sparse
import numpy as np
import peers
from scipy.sparse import csr_array

import ust
from ust.planner.nvidia.cusparse_calls import Binding, Call, Dense, Sparse
from ust.timing import TIMED_SECONDS, WrongAnswer, check_products

CUSPARSE_ALGORITHMS = {"SpMV": (1, 2), "SpMM": (1, 2, 3)}
COPIED_BYTES = 2**30


class Tiled:
    """Copies of a matrix along the diagonal, with a dense operand and an output, on the device.

    Each copy's part of the operand is scaled by a signed power of two. That is exact, so one
    product on the host checks every row, and reading from the wrong copy still shows.
    """

    def __init__(self, tile: csr_array, dense: np.ndarray, entries: int) -> None:
        self.tile, self.dense = tile, dense
        copies = math.ceil(entries / tile.nnz)
        copy = cupy.arange(copies, dtype=np.int32)[:, None]
        columns = cupy.asarray(tile.indices) + copy * tile.shape[1]
        ends = cupy.asarray(tile.indptr[1:]) + copy * tile.nnz
        offsets = cupy.concatenate([cupy.zeros(1, np.int32), ends.ravel()])
        self.matrix = cupyx.scipy.sparse.csr_matrix(
            (cupy.tile(cupy.asarray(tile.data), copies), columns.ravel(), offsets),
            shape=tuple(copies * extent for extent in tile.shape),
        )
        self.matrix.has_canonical_format = True
        scales = np.random.default_rng(5).choice([-4, -2, -1, 1, 2, 4], (copies, 1))
        self.scales = cupy.asarray(scales.astype(dense.dtype))
        self.x = (self.scales * cupy.asarray(dense.ravel())).reshape(-1, *dense.shape[1:])
        self.out = cupy.empty((self.matrix.shape[0], *dense.shape[1:]), dense.dtype)

    @property
    def least_bytes(self) -> int:
        arrays = (self.matrix.data, self.matrix.indices, self.matrix.indptr, self.x, self.out)
        return sum(array.nbytes for array in arrays)

    def check(self, contenders: dict, accumulating: bool = False) -> None:
        """Each contender returns its result. One that overwrites `out` finds NaN there."""
        extremes = {}
        for name, call in contenders.items():
            self.out.fill(0 if accumulating else np.nan)
            copies = call().reshape(len(self.scales), -1) / self.scales
            for bound in (copies.min(axis=0), copies.max(axis=0)):
                extremes[f"{name} (bound {len(extremes) % 2 + 1})"] = partial(
                    np.reshape, cupy.asnumpy(bound), (-1, *self.dense.shape[1:])
                )
        check_products(extremes, self.tile, self.dense)

    def writing(self, function, *arguments, **options):
        """A call that fills `out`, as one that returns it."""

        def call():
            function(*arguments, **options)
            return self.out

        return call

    def ours(self, tensor: ust.Tensor, backend: str | None = "generated", **options):
        plan = ust.plan(ust.matmul, tensor, self.x, out=self.out, backend=backend, **options)
        return self.writing(plan, tensor, self.x, out=self.out)


def release_memory() -> None:
    """CuPy and torch each keep what they free, which would starve the other."""
    cupy.get_default_memory_pool().free_all_blocks()
    peers.load_torch().cuda.empty_cache()


def device_seconds(call, repeats: int = 1) -> float:
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / 1000 / repeats


def take_turn(call) -> float:
    """Seconds a call. The first one warms up and says how many more are worth timing."""
    once = device_seconds(call)
    return once if once > TIMED_SECONDS else device_seconds(call, math.ceil(TIMED_SECONDS / once))


def replayed(calls: Sequence):
    """Calls on torch's stream as one graph, for work so short that Python would set its pace."""
    cuda = peers.load_torch().cuda
    for call in calls:
        call()
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        for call in calls:
            call()
    return graph.replay


def copy_bandwidth() -> float:
    """Bytes read and written in a second."""
    source, target = (cupy.ones(COPIED_BYTES, np.uint8) for _ in range(2))
    copy = partial(target.data.copy_from_device_async, source.data, COPIED_BYTES)
    return 2 * COPIED_BYTES / min(take_turn(copy) for _ in range(5))


def cusparse_products(case: Tiled) -> dict:
    """Every CSR algorithm, preprocessed in the first call."""
    matrix, dtype = case.matrix, case.x.dtype
    sparse = Sparse("csr", matrix.shape, 1, matrix.indptr, matrix.indices, matrix.data)
    columns = case.x.size // len(case.x)
    x, out = (Dense(len(array), columns, columns, True, dtype) for array in (case.x, case.out))
    call, products = Call(sparse, False, x, out, dtype), {}
    addresses = (cupy.cuda.get_current_stream().ptr, case.x.data.ptr, case.out.data.ptr)
    for number in CUSPARSE_ALGORITHMS[call.routine]:
        binding = Binding(call._replace(algorithm=f"CSR_ALG{number}"), preprocess=True)
        products[f"cuSPARSE {number}"] = case.writing(binding.run, *addresses)
    return products


def cupy_products(case: Tiled) -> dict:
    # CuPy would otherwise copy the operand to this order in every call.
    return {"CuPy": peers.product(case.matrix, cupy.asfortranarray(case.x))}


def torch_products(case: Tiled) -> dict:
    torch, matrix = peers.load_torch(), case.matrix
    arrays = (matrix.indptr, matrix.indices, matrix.data, case.x, case.out)
    *parts, x, out = map(torch.from_dlpack, arrays)
    left = torch.sparse_csr_tensor(*parts, matrix.shape)
    multiply = torch.addmv if x.ndim == 1 else torch.addmm
    return {"torch": case.writing(multiply, out, left, x, beta=0, out=out)}


def nvmath_tensor(tensor: ust.Tensor, name: str):
    """The same arrays as nvmath's tensor. Its own conversion would take minutes at this size."""
    from nvmath.internal.tensor_wrapper import wrap_operand
    from nvmath.sparse._internal.common_utils import wrap_sparse_operand
    from nvmath.sparse.ust import NamedFormats, Tensor

    format = getattr(NamedFormats, name)
    theirs = Tensor(tensor.shape, tensor_format=format, dtype=tensor.dtype.name)
    for k, level in enumerate(tensor.format.levels):
        for kind in level.arrays:
            indices = getattr(tensor, kind)(k).astype(np.int32)
            getattr(theirs, f"_{kind}")[k] = wrap_operand(indices)
    theirs._val = wrap_operand(tensor.val.ravel())
    theirs._wrapped_operand = wrap_sparse_operand(theirs)
    return theirs


def nvmath_product(case: Tiled, theirs, schedule: int):
    """A generated kernel, which adds to `out`. Schedule 0 is the default."""
    from nvmath.sparse import Matmul
    from nvmath.sparse.ust import Tensor

    x, out = map(Tensor.from_package, (case.x, case.out))
    product = Matmul(theirs, x, out, beta=1.0, options={"codegen": True})
    with mock.patch.dict(os.environ, UST_CODEGEN_KERNEL=str(schedule)):
        product.plan()
    return case.writing(product.execute)


def nvmath_trials(case: Tiled, theirs, deadline: float) -> Iterator[tuple[float, int]]:
    """The time and the number of each of nvmath's schedules that gives the right answer."""
    for schedule in itertools.count():
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {schedule} of nvmath's schedules were tried in time")
        try:
            call = nvmath_product(case, theirs, schedule)
        except AssertionError:  # how nvmath says that the last one has been passed
            return
        try:
            case.check({"nvmath": call}, accumulating=True)
        except WrongAnswer:
            continue
        yield device_seconds(call), schedule
