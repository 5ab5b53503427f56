"""Kernels with their arguments, ready for a target to run."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ust.formats.dtypes import Array

from .kernel.nodes import Kernel

T = TypeVar("T")
PerTask: TypeAlias = T | list[T]  # one for every task, or one for each


class Place(NamedTuple):
    """Where a buffer starts: so many elements into an array, or into the input of that name."""

    memory: Array | str
    offset: int = 0


class Late(NamedTuple):
    """On a CPU, a scalar that each call gives: the input of that name, but at most `limit`."""

    input: str
    limit: int = 2**63 - 1


class Stage(NamedTuple):
    """Tasks that may run in any order, or at once. A stage ends before the next begins."""

    kernel: Kernel
    buffers: Mapping[str, PerTask[Place]]
    scalars: Mapping[str, Any]  # each a `PerTask[int | Late]`
    tasks: int = 1
    threads: int = 1
    grid: tuple[int, ...] = ()  # on a GPU, the iterations of the loops that are spread

    def place(self, name: str, task: int, inputs: Mapping[str, Any]) -> Place:
        """A task's buffer, in the array itself if that is among the inputs."""
        place = self.buffers[name]
        memory, offset = place[task] if isinstance(place, list) else place
        return Place(inputs.get(memory, memory) if isinstance(memory, str) else memory, offset)

    def scalar(self, name: str, task: int, inputs: Mapping[str, Any]) -> int:
        """What a task receives in a call with these inputs."""
        value = self.scalars[name]
        value = value[task] if isinstance(value, list) else value
        return min(inputs[value.input], value.limit) if isinstance(value, Late) else value
