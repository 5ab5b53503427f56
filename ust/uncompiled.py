"""Keeping `torch.compile` out of ust's own code, at no cost to an ordinary call.

`torch.compiler.disable` would wrap each function, and takes a second to import. Dynamo also obeys
two marks: one on a function breaks the graph at its calls, and one on its code stops the tracing of
it and of all that it calls. Only torch can set the second, so that waits until Dynamo is imported.
"""

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, TypeVar

T = TypeVar("T")

_DYNAMO = "torch._dynamo"
_waiting: list[CodeType] = []


def uncompiled(target: T) -> T:
    """Under `torch.compile`, a function or the methods of a family of classes run as they are."""
    for function in _functions(target):
        vars(function)["_torchdynamo_disable"] = True
        _waiting.append(function.__code__)
    if _DYNAMO in sys.modules:
        _mark_waiting()
    return target


def _functions(target: Any) -> Iterator[FunctionType]:
    if isinstance(target, FunctionType):
        yield target
    elif isinstance(target, property):
        yield from _functions(target.fget)
    elif isinstance(target, type):
        for kind in (*target.__mro__, *_descendants(target)):
            for member in vars(kind).values() if kind.__module__.startswith("ust") else ():
                yield from () if isinstance(member, type) else _functions(member)


def _descendants(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [each for child in children for each in (child, *_descendants(child))]


def _mark_waiting() -> None:
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    while _waiting:
        frames.set_code_exec_strategy(_waiting.pop(), strategy)


class _ImportWatcher:
    """A finder that finds nothing."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == _DYNAMO:
            _mark_waiting()


sys.meta_path.insert(0, _ImportWatcher())
