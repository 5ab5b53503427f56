"""Calls into cuSPARSELt through nvmath-python: its handle, descriptors and plans."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from ust.codegen.cuda.launch import cupy

from .cusparse_calls import ALIGNMENT, VALUE_TYPES, Dense, relaxed_capture

# cuSPARSE's `cusparseOrder_t` and `cusparseOperation_t`, which cuSPARSELt shares.
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_NON_TRANSPOSE = 0


def library() -> Any:
    return import_module("nvmath.bindings.cusparseLt")


@cache
def _handle(lt: Any, device: int) -> tuple[int, threading.Lock]:
    """One for each device, kept for good."""
    return lt.init(), threading.Lock()


class Multiplier:
    """The library's plan for `out = alpha * sparse @ x + beta * out`. It holds no operand.

    `sizes` are the bytes of the compressed matrix, of compression's buffer and of the workspace.
    """

    def __init__(self, lt: Any, device: int, x: Dense, out: Dense) -> None:
        self._lt = lt
        with cupy().cuda.Device(device), relaxed_capture(), ExitStack() as owned:
            self._handle, self._lock = _handle(lt, device)
            with self._lock:
                self._plan = self._make_plan(x, out, owned)
                self.sizes: tuple[int, ...] = (
                    *lt.sp_mma_compressed_size(self._handle, self._plan),
                    lt.matmul_get_workspace(self._handle, self._plan),
                )
            weakref.finalize(self, owned.pop_all().close).atexit = False

    def _make_plan(self, x: Dense, out: Dense, owned: ExitStack) -> int:
        lt, dtype = self._lt, VALUE_TYPES[x.dtype.name]

        def make(init: Callable[..., int], destroy: Callable[[int], None], *arguments: int) -> int:
            owned.callback(destroy, made := init(self._handle, *arguments))
            return made

        def describe(init: Callable[..., int], matrix: Dense, *sparsity: int) -> int:
            sizes = matrix.rows, matrix.columns, matrix.leading
            order = _ROW_MAJOR if matrix.row_major else _COLUMN_MAJOR
            return make(init, lt.mat_descriptor_destroy, *sizes, ALIGNMENT, dtype, order, *sparsity)

        expanded = Dense(out.rows, x.rows, x.rows, True, x.dtype)
        a = describe(lt.structured_descriptor_init, expanded, lt.Sparsity.SPARSITY_50_PERCENT)
        b, c = (describe(lt.dense_descriptor_init, each) for each in (x, out))
        operands = _NON_TRANSPOSE, _NON_TRANSPOSE, a, b, c, c, lt.ComputeType.COMPUTE_32F
        product = make(lt.matmul_descriptor_init, lt.matmul_descriptor_destroy, *operands)
        choice = product, lt.MatmulAlg.DEFAULT
        algorithm = make(lt.matmul_alg_selection_init, lt.matmul_alg_selection_destroy, *choice)
        return make(lt.matmul_plan_init, lt.matmul_plan_destroy, product, algorithm)

    def run(
        self, stream: int, x: int, out: int, alpha: Any, beta: Any, memory: Sequence[int]
    ) -> None:
        """`memory` has the address of the expanded matrix, and then one for each of `sizes`."""
        expanded, compressed, buffer, workspace = memory
        # The library reads these from the host before it returns.
        scalars, streams = np.array([alpha, beta], np.float32), ctypes.c_void_p(stream)
        first, plan = scalars.ctypes.data, (self._handle, self._plan)
        operands = first, compressed, x, first + scalars.itemsize, out, out
        with self._lock:
            # The compressed layout depends on the algorithm, so it comes from the plan.
            self._lt.sp_mma_compress(*plan, expanded, compressed, buffer, stream)
            self._lt.matmul(*plan, *operands, workspace, ctypes.addressof(streams), 1)
