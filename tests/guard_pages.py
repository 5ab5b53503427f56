"""Runs compiled kernels on memory that borders on a page which cannot be touched.

`pytest -o usefixtures=guarded` does so for any test. A stray access then ends the process.
"""

import ctypes
import mmap

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ust.codegen.cpu.launch import prepare, substitute
from ust.codegen.kernel.nodes import Buffer

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(size, at_end=True):
    """Bytes that end just before a guard page, or else start just after one."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    room = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for guard in (0, page + inner):
        assert _protect(room.ctypes.data + guard, page, 0) == 0
    start = page + (inner - size) * at_end
    return np.ndarray(size, np.uint8, room, start)


def guarding(stages, inputs, brief):
    """A stand-in for `launch.prepare`. Each call runs twice, once against either guard."""
    if substitute.get():  # nothing native will run
        return prepare(stages, inputs, brief)

    def run(*given):
        arrays = [each for each in (*given, *_fixed(stages)) if isinstance(each, np.ndarray)]
        named = dict(zip(inputs, given))
        written = _written(stages, named)
        has_address = any(isinstance(named.get(name), int) for name in _named(stages))
        for at_end in (False, True):
            copies = [(span, fenced(len(span), at_end)) for span in _spans(arrays)]
            for span, copy in copies:
                copy[:] = _bytes(span)

            def moved(memory, copies=copies):
                if not isinstance(memory, np.ndarray):  # a name, or torch's bare address
                    return memory
                span, copy = next(each for each in copies if _covers(each[0], memory))
                address = copy.ctypes.data + memory.ctypes.data - span.start
                return _bytes(range(address, address))

            # Memory behind a bare address stays where it is, so it must be written only once.
            if at_end or not has_address:
                program = [_relocated(stage, moved) for stage in stages]
                prepare(program, inputs, brief)(*map(moved, given))
        for span, copy in copies:
            if (changed := copy != _bytes(span)).any():
                assert any(_covers(span, each) for each in written), "a kernel changed an input"
                _bytes(span)[changed] = copy[changed]

    return run


def _places(stage, name):
    place = stage.buffers[name]
    return place if isinstance(place, list) else [place]


def _memories(stages):
    kernels = ((stage, each) for stage in stages for each in stage.kernel.parameters)
    buffers = ((stage, each.name) for stage, each in kernels if isinstance(each, Buffer))
    return [place.memory for buffer in buffers for place in _places(*buffer)]


def _named(stages):
    return [memory for memory in _memories(stages) if isinstance(memory, str)]


def _fixed(stages):
    places = (place for stage in stages for name in stage.buffers for place in _places(stage, name))
    return [place.memory for place in places if isinstance(place.memory, np.ndarray)]


def _written(stages, given):
    memories = (
        given[place.memory] if isinstance(place.memory, str) else place.memory
        for stage in stages
        for each in stage.kernel.parameters
        if isinstance(each, Buffer) and each.writable
        for place in _places(stage, each.name)
    )
    return [each for each in memories if isinstance(each, np.ndarray)]


def _relocated(stage, moved):
    def place(old):
        return (
            list(map(place, old))
            if isinstance(old, list)
            else old._replace(memory=moved(old.memory))
        )

    return stage._replace(buffers={name: place(old) for name, old in stage.buffers.items()})


def _bounds(array):
    return byte_bounds(array) if array.size else (array.ctypes.data,) * 2


def _covers(span, array):
    low, high = _bounds(array)
    return span.start <= low and high <= span.stop


def _spans(arrays):
    """The ranges of addresses that the arrays cover. Those that overlap move as one."""
    spans = []
    for low, high in sorted(map(_bounds, arrays)):
        if spans and low < spans[-1].stop:
            low, high = spans[-1].start, max(high, spans.pop().stop)
        spans.append(range(low, high))
    return spans


def _bytes(span):
    return np.frombuffer((ctypes.c_char * len(span)).from_address(span.start), np.uint8)
