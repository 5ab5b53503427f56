"""Stages to launches on a stream, through CuPy. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ..kernel.nodes import Buffer, Kernel
from ..stages import Place, Stage
from ..target import Gpu
from . import nvrtc, printer

_GRID_LIMITS = (2**31 - 1, 2**16 - 1, 2**16 - 1)  # past them, a block takes several iterations


def cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise ImportError(
            "a GPU needs CuPy 14 or newer: pip install cupy-cuda13x (or cupy-cuda12x)"
        ) from None
    return cupy


@cache
def gpu(device: int) -> Gpu:
    return Gpu(f"sm_{cupy().cuda.Device(device).compute_capability}")


class _External(NamedTuple):
    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


def external_stream(pointer: int) -> Any:
    """Another library's stream as one of CuPy's."""
    return cupy().cuda.Stream.from_external(_External(pointer))


class _Launch(NamedTuple):
    function: Callable[..., None]
    grid: tuple[int, ...]
    block: tuple[int]
    arguments: list[Any]
    # For each argument that is an input: its place, the input's, and an offset in bytes.
    inputs: list[tuple[int, int, int]]


def prepare(stages: Sequence[Stage], inputs: Sequence[str], device: int) -> Callable[..., None]:
    """A function of a stream and the `inputs`: addresses, and NumPy scalars for immediates.

    The caller makes `device` current, and keeps the stages' arrays alive.
    """
    # Plain tuples unpack fastest.
    launches = [(*_launch(stage, inputs, device),) for stage in stages if all(stage.grid)]

    def run(stream: Any, *given: Any) -> None:
        for function, grid, block, template, places in launches:
            arguments = template.copy()
            for place, n, offset in places:
                arguments[place] = given[n] + offset if offset else given[n]
            function(grid, block, arguments, 0, stream)

    return run


def forget() -> None:
    _function.cache_clear()
    _loaded.cache_clear()


def _launch(stage: Stage, inputs: Sequence[str], device: int) -> _Launch:
    arguments: list[Any] = []
    places = []
    for at, parameter in enumerate(stage.kernel.parameters):
        if not isinstance(parameter, Buffer):
            arguments.append(stage.scalars[parameter.name])
            continue
        place = stage.buffers[parameter.name]
        assert isinstance(place, Place)
        offset = place.offset * parameter.dtype.itemsize
        memory: Any = place.memory
        if isinstance(memory, str):
            places.append((at, inputs.index(memory), offset))
        arguments.append(None if isinstance(memory, str) else memory.data.ptr + offset)
    threads = stage.grid[0] * stage.kernel.group
    block = min(threads, max(printer.BLOCK, stage.kernel.group))
    grid = tuple(map(min, (-(-threads // block), *stage.grid[1:]), _GRID_LIMITS))
    return _Launch(_function(stage.kernel, device), grid, (block,), arguments, places)


@lru_cache(maxsize=1024)
def _function(kernel: Kernel, device: int) -> Callable[..., None]:
    module = _loaded(kernel.name, printer.module([kernel]), device)
    return module.get_function(printer.entry(kernel))


@lru_cache(maxsize=1024)
def _loaded(name: str, source: str, device: int) -> Any:
    module = cupy().cuda.Module()
    module.load(nvrtc.cubin(name, source, gpu(device)))
    return module
