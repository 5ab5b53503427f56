"""Build CUDA source with g++ and run its kernels on the CPU."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions"]
_FLAGS += ["-shared", "-fPIC", "-pipe", "-w", f"-I{_HERE}"]
_KERNEL = re.compile(r"__global__\s+(?:void\s+|__launch_bounds__\((\d+)[^)]*\)\s*)+(\w+)")


class KernelError(RuntimeError):
    """A kernel or a launch did something that a device would refuse or leave undefined."""


def _build(source, *flags):
    key = repr((source, _FLAGS, flags, (_HERE / "device.h").read_text()))
    folder = Path(tempfile.gettempdir(), f"ust-stand-in-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    library = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            output = Path(scratch, "built.so")
            command = ["g++", *_FLAGS, "-x", "c++", "-", "-x", "none", *flags, "-o", output]
            built = subprocess.run(command, input=source, text=True, capture_output=True)
            if built.returncode:
                raise KernelError(f"g++ rejects the source:\n{built.stderr}")
            output.replace(library)
    # PyDLL keeps the GIL, which guards the scheduler's global state.
    return ctypes.PyDLL(str(library))


@functools.cache
def _scheduler():
    library = _build((_HERE / "scheduler.cpp").read_text(), "-O2")
    library.launch.restype = ctypes.c_char_p
    return library


class Program:
    """The kernels of one CUDA source text."""

    def __init__(self, source):
        self.most_threads = {name: int(bound or 1024) for bound, name in _KERNEL.findall(source)}
        exports = "".join(f"STAND_IN_EXPORT({name})\n" for name in self.most_threads)
        text = f'#include "device.h"\n#line 1 "kernel.cu"\n{source}\n{exports}'
        # -nostdlib leaves out the sanitizer's own library: the scheduler handles its reports.
        linked = ["-nostdlib", _scheduler()._name, "-lgcc", "-lm"]
        self._library = _build(text, "-fsanitize=alignment,null", *linked)

    def run(self, name, grid, block, arguments, seed):
        """Run a kernel on arguments given as bytes; `seed` orders the blocks and threads."""
        thread, spoil, sizes = (self._library[f"{name}_{x}"] for x in ("thread", "spoil", "sizes"))
        sizes.restype = ctypes.c_char_p
        given = [len(argument) for argument in arguments]
        if given != list(sizes()):
            raise KernelError(f"{name} takes arguments of {list(sizes())} bytes, not {given}")
        if block[0] > self.most_threads[name] or grid[0] >= 2**31 or max(grid[1:]) > 65535:
            raise KernelError(f"{name} cannot run on a grid of {grid} with blocks of {block}")
        if block[1:] != (1, 1):
            raise NotImplementedError("the stand-in has 1-D blocks only")
        packed = b"".join(arguments)
        if error := _scheduler().launch(thread, spoil, packed, *grid, block[0], seed):
            raise KernelError(f"{name}: {error.decode()}")
