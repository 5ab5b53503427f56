"""Stages to one native call."""

import ctypes
import os
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ust.formats.dtypes import Array

from ..kernel.nodes import THREAD, Buffer, Kernel
from ..stages import Late, PerTask, Stage
from ..target import host
from . import jit, runtime
from .printer import ENTRY, kernel_module

_METH_FASTCALL = 0x80
_NO_LIMIT = 2**63 - 1  # the memory of every scalar that is not late
# If set, it takes the place of `prepare`, so that a check runs no native code.
substitute: ContextVar[Callable[..., Any] | None] = ContextVar("substitute", default=None)
# Whether the programs prepared from now on use what `use_parallel_for` was given.
on_host_threads = ContextVar("on_host_threads", default=False)


def prepare(stages: Sequence[Stage], inputs: Sequence[str], brief: bool) -> Callable[..., None]:
    """A function that runs the stages on its `inputs`, each an array, an address or a scalar.

    A `brief` program keeps the GIL: getting it back from a busy thread takes milliseconds.
    """
    if instead := substitute.get():
        return instead(stages, inputs, brief)
    # Memories are numbered from the last argument backwards, since the inputs come last.
    numbers: dict[int | str, int] = {name: n - len(inputs) for n, name in enumerate(inputs)}
    fixed: list[Array | int] = [_NO_LIMIT]

    def number(memory: Array | str) -> int:
        if isinstance(memory, str):
            return numbers[memory]
        if id(memory) not in numbers:
            fixed.append(memory)
            numbers[id(memory)] = -len(inputs) - len(fixed)
        return numbers[id(memory)]

    def split(scalar: int | Late) -> tuple[int, int]:
        if type(scalar) is Late:
            return numbers[scalar.input], scalar.limit
        return -len(inputs) - 1, scalar  # type: ignore[return-value]

    compiled = [_compiled(stage.kernel) for stage in stages]
    flags = runtime.RELEASES_GIL * (not brief) | runtime.ON_HOST_THREADS * on_host_threads.get()
    words = [flags, len(stages)]
    for (entry, buffer_names, scalar_names, _), stage in zip(compiled, stages):
        columns: list[PerTask[int]] = []
        for place in map(stage.buffers.__getitem__, buffer_names):
            if isinstance(place, list):
                columns += [number(each.memory) for each in place], [each.offset for each in place]
            else:
                columns += number(place.memory), place.offset
        for scalar in map(stage.scalars.__getitem__, scalar_names):
            columns += (
                map(list, zip(*map(split, scalar))) if type(scalar) is list else split(scalar)
            )
        words += entry, stage.tasks, max(1, min(stage.threads, stage.tasks)), len(columns)
        for task in range(stage.tasks):
            words += [column[task] if type(column) is list else column for column in columns]  # type: ignore[misc]
    program = partial(_runtime().launch, np.array(words, np.int64), *reversed(fixed))
    vars(program)["compiled"] = compiled  # their code is unloaded with the last reference
    return program


def manner() -> Hashable:
    """What else a prepared program depends on."""
    return substitute.get(), on_host_threads.get()


def use_parallel_for(address: int) -> None:
    """Run on another library's threads, through `f(begin, end, grain, callback, context)`."""
    _runtime().state[0] = address


def forget() -> None:
    _compiled.cache_clear()
    _loaded.cache_clear()


class _Compiled(NamedTuple):
    entry: int
    buffers: list[str]
    scalars: list[str]
    library: jit.Library


@lru_cache(maxsize=1024)
def _compiled(kernel: Kernel) -> _Compiled:
    library = _loaded(kernel.name, kernel_module(kernel))
    buffers = [each.name for each in kernel.parameters if isinstance(each, Buffer)]
    scalars = [each.name for each in kernel.parameters[len(buffers) :] if each != THREAD]
    return _Compiled(library[ENTRY], buffers, scalars, library)


@lru_cache(maxsize=1024)
def _loaded(name: str, source: str) -> jit.Library:
    return jit.load(name, source, [ENTRY], {})


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Runtime:
    def __init__(self) -> None:
        python = ctypes.pythonapi
        imports = {
            name: ctypes.addressof(ctypes.c_char.in_dll(python, name))
            for name in runtime.PYTHON_SYMBOLS
        }
        self.library = jit.load(
            "runtime", runtime.source(host().triple), ["launch", "state"], imports
        )
        self.state = (ctypes.c_int64 * (runtime.STATE_BYTES // runtime.WORD)).from_address(
            self.library["state"]
        )
        self.definition = _MethodDefinition(b"launch", self.library["launch"], _METH_FASTCALL, None)
        signature = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        self.launch = signature(("PyCFunction_NewEx", python))(
            ctypes.addressof(self.definition), None, None
        )
        # A child has none of its parent's threads: ours start anew, and a host's would hang.
        os.register_at_fork(
            after_in_child=partial(ctypes.memset, self.state, 0, runtime.STATE_BYTES)
        )


_started = cache(lambda: jit.immortal(_Runtime()))


def _runtime() -> _Runtime:
    if _started.cache_info().currsize:
        return _started()
    with jit.lock:
        return _started()
