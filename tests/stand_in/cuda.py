"""`cupy.cuda`: two pretended devices, on which all work is done by the time a call returns."""

import itertools
import operator
import time
import warnings
import weakref
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from .compiler import KernelError, Program

activity = SimpleNamespace(waits=0, launches=[], replays=0, busy=False, capturing=set())
allocations = weakref.WeakValueDictionary()  # those that are alive, by address
_devices = [0]
_recordings = {}  # by stream
_stream_pointers = itertools.count(0x1000, 0x10)


class Launch(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    stream: int
    device: int


def _wait(*_):
    activity.waits += 1


runtime = SimpleNamespace(
    getDevice=lambda: _devices[-1],
    getDeviceCount=lambda: 2,
    deviceSynchronize=_wait,
    streamIsCapturing=lambda pointer: pointer in activity.capturing,
)


class Device:
    compute_capability = "90"
    synchronize = _wait

    def __init__(self, device=None):
        self.id = _devices[-1] if device is None else int(device)

    @property
    def attributes(self):
        return {"MultiProcessorCount": 132, "L2CacheSize": 50 << 20, "WarpSize": 32}

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        if self.id not in (0, 1):
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        _devices.append(self.id)
        return self

    def __exit__(self, *_):
        _devices.pop()


class Stream:
    done = True
    synchronize = _wait

    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(_stream_pointers), _devices[-1])

    @classmethod
    def from_external(cls, obj):
        stream = Stream(null=True)
        _, stream.ptr = obj.__cuda_stream__()
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        if self.device_id not in (-1, _devices[-1]):
            raise RuntimeError("The stream's device does not match the current device")
        _streams[_devices[-1]].append(self)
        return self

    def __exit__(self, *_):
        _streams[_devices[-1]].pop()

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def is_capturing(self):
        return runtime.streamIsCapturing(self.ptr)

    def begin_capture(self, mode=None):
        if not self.ptr or self.is_capturing():
            raise RuntimeError("cannot capture on the default stream, or on one being captured")
        activity.capturing.add(self.ptr)
        _recordings[self.ptr] = []

    def end_capture(self):
        activity.capturing.remove(self.ptr)
        return Graph(_recordings.pop(self.ptr))


class Graph:
    """Launches that were captured and not run, with the arguments that they had then."""

    def __init__(self, launches):
        self._launches = launches

    def launch(self, stream=None):
        activity.replays += 1
        for each in self._launches:
            each(get_current_stream() if stream is None else stream)


class ExternalStream(Stream):
    def __init__(self, ptr, device_id=-1):
        warnings.warn("ExternalStream is deprecated", DeprecationWarning, stacklevel=2)
        self.ptr, self.device_id = ptr, device_id


Stream.null = Stream(null=True)
_streams = [[Stream.null], [Stream.null]]


def get_current_stream(device_id=-1):
    return _streams[_devices[-1] if device_id == -1 else device_id][-1]


class Event:
    synchronize = _wait

    @property
    def done(self):
        if activity.capturing:
            raise RuntimeError("cudaErrorStreamCaptureUnsupported: an event was queried")
        return not activity.busy

    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._timed = not disable_timing

    def record(self, stream=None):
        self._time = time.perf_counter() if self._timed else None


def get_elapsed_time(start_event, end_event):
    return 1e3 * (end_event._time - start_event._time)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        if device_id < 0 and not ptr:
            raise RuntimeError("UnownedMemory requires explicit device ID for a null pointer.")
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = _devices[-1] if device_id < 0 else device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset
        self.device_id, self.device = mem.device_id, Device(mem.device_id)


def alloc(size):
    """Memory aligned to 256 bytes, which reads as NaN or -1. No bytes give a null pointer."""
    owner = np.full(size + 256, 0xFF, np.uint8)
    start = -(-owner.ctypes.data // 256) * 256 if size else 0
    allocations[start] = memory = UnownedMemory(start, size, owner, _devices[-1])
    return MemoryPointer(memory, 0)


def _pack(argument):
    if hasattr(argument, "__cuda_array_interface__"):
        argument = argument.data
    if isinstance(argument, MemoryPointer):
        if argument.device_id != _devices[-1]:
            raise KernelError(f"an argument is on device {argument.device_id}, not the current one")
        argument = argument.ptr
    by_value = isinstance(argument, np.generic | np.ndarray) and argument.size == 1
    if not (by_value or type(argument) in (bool, int, float, complex, type(None))):
        raise TypeError(f"Unsupported type {type(argument)}")
    return np.asarray(0 if argument is None else argument).tobytes()


class Module:
    def load(self, cubin):
        """Take CUDA source where CuPy takes a compiled image."""
        self._program, self._device = Program(bytes.decode(cubin)), _devices[-1]

    def get_function(self, name):
        return Function(self, name)


class Function:
    def __init__(self, module, funcname):
        if funcname not in module._program.most_threads:
            raise KernelError(f"CUDA_ERROR_NOT_FOUND: {funcname}")
        self.module, self._name = module, funcname

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        if type(grid) is not tuple or type(block) is not tuple:
            raise TypeError("grid and block must be tuples")
        # As in CuPy, an empty grid runs one block.
        grid, block = (
            tuple(max(1, operator.index(n)) for n in (*x, 1, 1)[:3]) for x in (grid, block)
        )
        stream = get_current_stream() if stream is None else stream
        if stream.ptr in _recordings:
            _recordings[stream.ptr].append(partial(self._run, grid, block, list(args)))
        else:
            self._run(grid, block, args, stream)

    def _run(self, grid, block, args, stream):
        device = _devices[-1]
        if self.module._device != device or getattr(stream, "device_id", -1) not in (-1, device):
            raise KernelError("the module or the stream does not belong to the current device")
        activity.launches.append(Launch(self._name, grid, block, stream.ptr, device))
        packed = [_pack(argument) for argument in args]
        self.module._program.run(self._name, grid, block, packed, len(activity.launches))
