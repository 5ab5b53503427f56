"""CUDA C++ to machine code. It needs neither a GPU nor a driver."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

from .. import cache as disk
from ..target import Gpu

_OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # fusing is the schedule's business
    "--diag-suppress=177,550",  # unused variables
    "--ptxas-options=--verbose",
)


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # with each kernel's registers, shared memory and spills


def cubin(name: str, source: str, gpu: Gpu) -> bytes:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    key = repr((major.value, minor.value, gpu.name, _OPTIONS, source))
    return disk.fetch(name, key, lambda: compile(source, gpu).cubin)


def compile(source: str, gpu: Gpu) -> Compiled:
    nvrtc, program = _library(), ctypes.c_void_p()
    options = [option.encode() for option in (f"--gpu-architecture={gpu.name}", *_OPTIONS)]

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"ust.cu", 0, None, None)
    try:
        array = (ctypes.c_char_p * len(options))(*options)
        status = nvrtc.nvrtcCompileProgram(program, len(options), array)
        log = output("ProgramLog").decode().rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC failed with status {status} for {gpu.name}:\n{log}")
        return Compiled(output("CUBIN"), output("PTX").decode().rstrip("\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def _library() -> Any:
    remedy = "compiling for a GPU needs NVRTC; run pip install cuda-pathfinder nvidia-cuda-nvrtc"
    try:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    except ImportError:
        raise ImportError(remedy) from None
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except DynamicLibNotFoundError as error:
        raise ImportError(remedy) from error
