"""`cupy`: arrays that compute with NumPy but keep apart from it, as arrays on a device do."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np

from . import cuda

_FUNCTIONS = """abs absolute add all any arange argsort array_equal ascontiguousarray bincount
    broadcast_to concatenate conj conjugate copyto count_nonzero cumsum diff divide empty_like equal
    flatnonzero floor_divide full greater greater_equal isfinite isnan less less_equal lexsort
    logical_and logical_not logical_or matmul max maximum may_share_memory min minimum moveaxis
    multiply negative nonzero not_equal ones ones_like ravel remainder repeat reshape searchsorted
    sort stack subtract sum take tile transpose unique where zeros zeros_like"""
_METHODS = """all any argmax argsort astype conj copy cumsum fill flatten max mean min nonzero ravel
    repeat reshape sort squeeze sum swapaxes take transpose view __abs__ __invert__ __neg__
    diagonal"""
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_TYPES = """bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 intp float16 float32 float64
    complex64 complex128 dtype result_type"""
# The size of these results depends on the values, so the host has to read them.
_WAITING = {"bincount", "flatnonzero", "nonzero", "unique"}


def _on_host(value, seen):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list | tuple):
        return type(value)(_on_host(item, seen) for item in value)
    if isinstance(value, ndarray):
        seen.append(value)
        return value._host
    return value


def _copy_of(host, order="K"):
    order = order if order in ("C", "F") else "F" if host.flags.fnc else "C"
    result = ndarray(host.shape, host.dtype.newbyteorder("="), order=order)
    result._host[...] = host
    return result


def _on_device(host, operands):
    if isinstance(host, tuple):
        return tuple(_on_device(item, operands) for item in host)
    if not isinstance(host, np.ndarray | np.generic):
        return host
    for operand in operands:
        if host is operand._host:
            return operand
        if host.base is not None and np.may_share_memory(host, operand._host):
            memory = operand.data.mem
            start = cuda.MemoryPointer(memory, host.ctypes.data - memory.ptr)
            view = ndarray(host.shape, host.dtype, start, host.strides)
            view.base = operand if operand.base is None else operand.base
            return view
    if any(operand.device != cuda.Device() for operand in operands):
        raise ValueError("The device where the array resides is different from the current device")
    return _copy_of(np.asarray(host))


def _check_call(name, args, kwargs):
    """Refuse what NumPy accepts and CuPy does not, and count waits."""
    first, second, *_ = *args, None, None
    if name in ("lexsort", "searchsorted", "sort", "argsort") and not isinstance(first, ndarray):
        raise TypeError(f"{name} takes a CuPy array, not {type(first)}")
    if name == "searchsorted" and not isinstance(second, ndarray | int | float | complex):
        raise NotImplementedError("Only python scalars or ndarrays are supported for v")
    if kwargs.keys() & {"initial", "where", "stable", "like", "device"}:
        raise TypeError(f"CuPy's {name} does not take all of {list(kwargs)}")
    repeats = name == "repeat" and isinstance(kwargs.get("repeats", second), ndarray)
    cuda.activity.waits += name in _WAITING or repeats or (name == "where" and len(args) == 1)


def _delegate(name, function):
    def call(*args, **kwargs):
        _check_call(name, args, kwargs)
        operands = []
        keywords = {key: _on_host(value, operands) for key, value in kwargs.items()}
        with np.errstate(all="ignore"):
            return _on_device(function(*_on_host(args, operands), **keywords), operands)

    return call


def _index(key):
    parts = key if isinstance(key, tuple) else (key,)
    parts = [asarray(part) if isinstance(part, np.ndarray | list) else part for part in parts]
    cuda.activity.waits += any(isinstance(x, ndarray) and x.dtype == bool for x in parts)
    parts = [part._host if isinstance(part, ndarray) else part for part in parts]
    # With an ellipsis NumPy gives a 0-d view, as CuPy does, instead of a scalar.
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape, dtype = tuple(shape) if np.iterable(shape) else (shape,), np.dtype(dtype)
        if dtype.char not in "?bhilqBHILQefdFD" and dtype.name != "bfloat16":
            raise ValueError(f"Unsupported dtype {dtype}")
        low, high = 0, math.prod(shape) * dtype.itemsize
        if strides is not None and high:
            reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
            low = sum(min(reach, 0) for reach in reaches)
            high = sum(max(reach, 0) for reach in reaches) + dtype.itemsize
        self.base, self.data = None, memptr or cuda.alloc(high)
        span = (ctypes.c_char * (high - low)).from_address(self.data.ptr + low)
        self._host = np.ndarray(shape, dtype, span if high else None, -low, strides, order)

    @property
    def device(self):
        return self.data.device

    @property
    def flags(self):
        flags = {name: getattr(self._host.flags, name) for name in ("c_contiguous", "f_contiguous")}
        return SimpleNamespace(**flags, forc=self._host.flags.forc, owndata=self.base is None)

    @property
    def __cuda_array_interface__(self):
        stream = cuda.get_current_stream().ptr or 1
        start = self.data.ptr if self.size else 0
        return {**self._host.__array_interface__, "data": (start, False), "stream": stream}

    def __dlpack_device__(self):
        return 2, self.device.id

    def get(self, stream=None, order="C"):
        cuda.activity.waits += 1
        return self._host.copy(order)

    def set(self, arr, stream=None):
        if (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise ValueError("Shape or dtype mismatch")
        cuda.activity.waits += 1
        self._host[...] = arr

    def __len__(self):
        return len(self._host)

    def __getitem__(self, key):
        return _on_device(self._host[_index(key)], [self])

    def __setitem__(self, key, value):
        self._host[_index(key)] = _on_host(value, [])

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_function__(self, function, types, args, kwargs):
        name = function.__name__
        if name not in namespace or any(map(_is_foreign, args)):
            return NotImplemented
        return namespace[name](*args, **kwargs)

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if method != "__call__":
            return NotImplemented
        return self.__array_function__(ufunc, (), inputs, kwargs)


def _is_foreign(value):
    return hasattr(type(value), "__array_ufunc__") and not isinstance(value, ndarray | np.ndarray)


def _operator(name):
    """CuPy leaves an operand of another library to that library."""
    call = _delegate(name, getattr(np.ndarray, name))
    return lambda *args: NotImplemented if any(map(_is_foreign, args)) else call(*args)


def _add_members():
    operators = [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")]
    for name in (*operators, "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
        setattr(ndarray, name, _operator(name))
    for name in _METHODS.split():
        setattr(ndarray, name, _delegate(name, getattr(np.ndarray, name)))
    for name in ("shape", "strides", "dtype", "itemsize", "size", "ndim", "nbytes"):
        setattr(ndarray, name, property(lambda self, name=name: getattr(self._host, name)))
    for name in ("T", "mT", "real", "imag"):
        setattr(ndarray, name, property(_delegate(name, getattr(np.ndarray, name).__get__)))
    for name in ("item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__repr__"):
        setattr(ndarray, name, lambda self, name=name: getattr(self.get(), name)())


def array(obj, dtype=None, copy=True, order="K"):
    if isinstance(obj, list | tuple) and obj and all(isinstance(x, ndarray) for x in obj):
        obj = namespace["stack"](obj)
    if not isinstance(obj, ndarray):
        cuda.activity.waits += 1
        return _copy_of(np.asarray(obj, dtype), order)
    host = np.asarray(obj._host, dtype, order)
    if not copy and np.may_share_memory(host, obj._host) and obj.device == cuda.Device():
        return obj
    return _copy_of(host, order)


def asarray(a, dtype=None, order=None, *, copy=None):
    return array(a, dtype, copy, order)


def asnumpy(a, stream=None, order="C"):
    return a.get(order=order) if isinstance(a, ndarray) else np.asarray(a, order=order)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


_add_members()
namespace = {name: _delegate(name, getattr(np, name)) for name in _FUNCTIONS.split()}
namespace |= {name: getattr(np, name) for name in _TYPES.split()}
namespace |= {member.__name__: member for member in (ndarray, array, asarray, asnumpy, empty)}
