"""A sequence of launches as one CUDA graph.

A graph holds its arguments, so there is one for each set of addresses and numbers. Memory pools
hand a loop the same few addresses again and again, which spares copies into fixed buffers.
"""

from collections.abc import Callable, Hashable
from typing import Any

from .launch import cupy

_MOST_KEPT = 32  # sets of arguments


def replaying(launches: Callable[..., None], count: int) -> Callable[..., None]:
    """The same function of a stream and arguments. It records those that it meets a second time."""
    if count < 2:
        return launches
    graphs: dict[Hashable, Any] = {}

    def run(stream: Any, *given: Any) -> None:
        if stream.ptr and stream.is_capturing():  # they become part of the caller's graph
            return launches(stream, *given)
        # By their bits, since -0.0 equals 0.0.
        key = tuple([each if type(each) is int else each.tobytes() for each in given])
        if key not in graphs:
            if len(graphs) >= _MOST_KEPT:
                graphs.clear()
            graphs[key] = None
            return launches(stream, *given)
        if (graph := graphs.get(key)) is None:
            graph = graphs[key] = _recorded(launches, given)
        return graph.launch(stream)

    return run


def _recorded(launches: Callable[..., None], given: tuple[Any, ...]) -> Any:
    """On a stream of its own, since the default one cannot be captured."""
    stream = cupy().cuda.Stream(non_blocking=True)
    stream.begin_capture()
    try:
        launches(stream, *given)
    finally:
        graph = stream.end_capture()
    return graph
