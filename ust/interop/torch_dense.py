"""torch's dense tensors, on the host or on a GPU."""

import ctypes
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ust.codegen.cuda.launch import cupy
from ust.formats.devices import Device, device_name
from ust.formats.dtypes import Array, DType, is_bfloat16, value_type

from . import cupy_arrays
from .library import Library
from .threads import TorchThreads


@cache
def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def library_of(tensor: torch.Tensor) -> "Torch":
    if tensor.is_cpu:
        return library(None)
    if not tensor.is_cuda:
        raise ValueError(f"the tensor is on {tensor.device}; move it with `.cpu()` or `.cuda()`")
    return library(tensor.get_device())


@cache
def library(device: Device) -> "Torch":
    return Torch() if device is None else TorchOnGpu(device)


def check_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "ust does not run under the transforms of `torch.func`; use `torch.autograd.grad` or "
            "`torch.autograd.functional` for derivatives, and a batch axis for `vmap`"
        )


def check_gradient(tensor: torch.Tensor) -> None:
    check_transforms()
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "the tensor requires a gradient, which this call does not record; "
            "pass `tensor.detach()`, or call under `torch.no_grad()`"
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise NotImplementedError("ust has no forward mode; use `torch.autograd.functional.jvp`")


def parallel_for() -> int:
    """The address of `torch_parallel_for`, from torch's stable C interface; 0 if it has none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", 0)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def as_numpy(dtype: torch.dtype) -> DType:
    try:
        return value_type(str(dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"values of type {dtype} are not supported; cast them to float32") from None


def _byte_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(f"a {type(tensor).__name__} without memory of its own cannot be read")
    size = tensor.element_size()
    return tuple([stride * size for stride in tensor.stride()])


class _Memory:
    """A tensor's bytes for NumPy. `Tensor.numpy()` would stop its owner from ever resizing it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "strides": _byte_strides(tensor),
            "data": (tensor.data_ptr(), False),
            "typestr": f"|V{tensor.element_size()}",
            "shape": tuple(tensor.shape),
        }


class Torch:
    device: Device = None
    row_major = True

    def native(self, value: torch.Tensor) -> torch.Tensor:
        check_gradient(value)
        return value.resolve_conj().resolve_neg() if value.is_conj() or value.is_neg() else value

    def layout(self, native: torch.Tensor) -> Hashable:
        return native.dtype, native.shape, native.stride()

    def memory(self, native: torch.Tensor) -> int:
        return native.data_ptr()

    def array(self, native: torch.Tensor) -> Array:
        if not native.numel():
            return np.empty(native.shape, as_numpy(native.dtype))
        return np.asarray(_Memory(native)).view(as_numpy(native.dtype))

    def pin(self, native: torch.Tensor) -> None:
        """Stop the tensor's memory from being resized, as `Tensor.numpy()` does."""
        dtype = torch.int16 if native.dtype == torch.bfloat16 else native.dtype
        native.detach().view(dtype).numpy()

    def adopt(self, array: Array) -> torch.Tensor:
        if is_bfloat16(array.dtype):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        plain = as_numpy(torch_type(array.dtype))  # NumPy has two equal types for some integers
        return torch.from_numpy(array.view(plain))

    def allocator(self, layout: Array) -> Callable[[], torch.Tensor]:
        place = torch.device(device_name(self.device))
        return partial(torch.empty, layout.shape, dtype=torch_type(layout.dtype), device=place)

    def promote(self, left: DType, right: DType | complex) -> DType:
        like = partial(torch.empty, 1, device="cpu")
        other = like(dtype=torch_type(right)) if isinstance(right, np.dtype) else right
        promoted = torch.result_type(like(dtype=torch_type(left)), other)
        return as_numpy(torch.complex64 if promoted == torch.complex32 else promoted)

    def writable(self, out: torch.Tensor) -> bool:
        if out.layout != torch.strided:
            raise TypeError(f"out must be dense, not {out.layout}")
        return self.native(out) is out

    def written(self, out: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(out)

    def copy(self, value: torch.Tensor) -> torch.Tensor:
        return self.native(value).clone()

    def stream(self) -> Any:
        return None

    def working(self) -> AbstractContextManager[object]:
        return TorchThreads()

    def on(self, device: Device) -> Library:
        if device is None or torch.cuda.is_available():
            return library(device)
        return cupy_arrays.library(device)


class TorchOnGpu(Torch):
    def __init__(self, device: int) -> None:
        self.device: int = device

    def array(self, native: torch.Tensor) -> Array:
        cuda, strides = cupy().cuda, _byte_strides(native)
        reach = sum((size - 1) * stride for size, stride in zip(native.shape, strides))
        nbytes = reach + native.element_size() if native.numel() else 0
        memory = cuda.UnownedMemory(native.data_ptr(), nbytes, native, self.device)
        start = cuda.MemoryPointer(memory, 0)
        return cupy().ndarray(tuple(native.shape), as_numpy(native.dtype), start, strides)

    def pin(self, native: torch.Tensor) -> None:
        """torch has no such switch for a GPU's memory."""

    def adopt(self, array: Array) -> torch.Tensor:
        return torch.from_dlpack(array) if array.size else self.allocator(array)()  # type: ignore[attr-defined]

    def stream(self) -> Any:
        # The public call takes several microseconds to wrap the same pointer.
        pointer = torch._C._cuda_getCurrentRawStream(self.device)
        return cupy_arrays.borrowed_stream(self.device, pointer)

    def working(self) -> AbstractContextManager[object]:
        return cupy_arrays.on_stream(self.device, self.stream())
