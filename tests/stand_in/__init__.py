"""A stand-in for CuPy 14 and a GPU, so that emitted CUDA source can be tested on a CPU."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from . import arrays, cuda, sparse
from .compiler import KernelError

__all__ = ["KernelError", "installed"]

_CUDA = """Device Event ExternalStream Function MemoryPointer Module Stream UnownedMemory alloc
    get_current_stream get_elapsed_time runtime"""


def _packages(contents):
    modules = {}
    for name, members in contents.items():
        modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(modules[name]).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, modules[name])
    return modules


arrays.ndarray.__module__ = "cupy"
_MODULES = _packages(
    {
        "cupy": {**arrays.namespace, "__version__": "14.2.0"},
        "cupy.cuda": {name: getattr(cuda, name) for name in _CUDA.split()},
        "cupyx": {},
        "cupyx.scipy": {},
        "cupyx.scipy.sparse": sparse.namespace,
    }
)


@contextlib.contextmanager
def installed():
    """Make `import cupy` give the stand-in, and yield a record of what the device is asked to do.

    The record's `waits` counts the calls that would make the host wait, and `launches` lists
    every `cuda.Launch`; `replays` counts the graphs launched. While a test sets `busy`, no event
    completes; the streams whose pointers it puts in `capturing` say that they are being captured.
    """
    before = {name: sys.modules[name] for name in _MODULES if name in sys.modules}
    cuda.activity.waits, cuda.activity.launches, cuda.activity.replays = 0, [], 0
    cuda.activity.busy, cuda.activity.capturing = False, set()
    sys.modules.update(_MODULES)
    try:
        yield cuda.activity
    finally:
        for name in _MODULES:
            sys.modules.pop(name, None)
        sys.modules.update(before)
