"""Memory that notices stray accesses, reads of what nothing wrote, and races between tasks."""

from typing import Any, Self

import numpy as np

from ust.formats.dtypes import Array, double_type
from ust.planner import memory

from .refusals import Fault


class Memory:
    """`cells` has every element between an array's ends. Its element 0 is at `origin`."""

    def __init__(self, name: str, cells: Array, origin: int = 0, is_set: bool = True) -> None:
        self.name, self.cells, self.origin = name, cells, origin
        self.size = len(cells)
        self.is_set = None if is_set else np.zeros(self.size, bool)
        self.is_shared = True  # by the tasks of a stage; else each finds it unset
        self.may_collide = False  # whatever is stored in it is the same
        # While a stage may write it: what this task has read and written, and what those before.
        self._now: Array | None = None
        self._before = np.zeros((2, 0), bool)

    @classmethod
    def over(cls, array: Array, name: str) -> Self:
        """The array's own memory."""
        reach = memory.reach(array)
        origin, count = -reach.start // array.itemsize, len(reach) // array.itemsize
        first = array[..., *(slice(None, None, -1 if n < 0 else 1) for n in array.strides)]  # type: ignore[arg-type]
        return cls(name, np.lib.stride_tricks.as_strided(first, [count], [array.itemsize]), origin)

    @classmethod
    def like(cls, array: Array, name: str, is_set: bool) -> tuple[Self, Array]:
        """Wide zeros in the layout of an array, and their view in its shape."""
        cells = np.zeros(len(memory.reach(array)) // array.itemsize, double_type(array.dtype))
        strides = [stride // array.itemsize * cells.itemsize for stride in array.strides]
        view = np.lib.stride_tricks.as_strided(cells, array.shape, strides)
        return cls(name, cells, 0, is_set), view

    def element(self, place: int) -> Any:
        if not 0 <= place < self.size:
            raise self._stray("reads")
        if self.is_set is not None or self._now is not None:
            self._note_read(place)
        return self.cells[place]

    def run(self, start: int, count: int) -> Array:
        if not 0 <= start <= self.size - count:
            raise self._stray("reads")
        if self.is_set is None and self._now is None:
            return self.cells[start : start + count]
        self._note_read(slice(start, start + count))
        return self.cells[start : start + count].copy()

    def gather(self, places: Array) -> Array:
        self._check(places, "reads")
        self._note_read(places)
        return self.cells[places]

    def store(self, places: Array, values: Array, atomic: bool) -> None:
        self._check(places, "writes")
        if atomic:
            self._require_set(places)
            np.add.at(self.cells, places, values)
            return
        self.cells[places] = values
        if self.may_collide:
            return
        if len(set(places.tolist())) < len(places):
            raise Fault("race", f"two lanes store to one element of {self.name}")
        if self.is_set is not None:
            self.is_set[places] = True
        if self._now is not None:
            self._now[1, places] = True

    def start_stage(self) -> Self:
        self._now, self._before = np.zeros((2, 2, self.size), bool)
        return self

    def end_stage(self) -> None:
        self._now = None

    def end_task(self) -> None:
        if self._now is None:
            return
        if not self.is_shared and self.is_set is not None:
            self.is_set[:] = False
            return
        if (self._now[1] & self._before[1]).any():
            raise Fault("race", f"two tasks write one element of {self.name}", "tasks")
        if (self._now & self._before[::-1]).any():
            reason = f"a task reads what another writes in {self.name}, with no barrier between"
            raise Fault("barrier", reason, "tasks")
        self._before |= self._now
        self._now[:] = False

    def _check(self, places: Array, verb: str) -> None:
        if np.count_nonzero(places.view(np.uint64) >= self.size):
            raise self._stray(verb)

    def _stray(self, verb: str) -> Fault:
        return Fault("bounds", f"the kernel {verb} outside {self.name}")

    def _require_set(self, places: Any) -> None:
        if self.is_set is not None and not self.is_set[places].all():
            reason = f"the kernel reads a part of {self.name} that nothing has written"
            raise Fault("bounds", reason)

    def _note_read(self, places: Any) -> None:
        self._require_set(places)
        if self._now is not None:
            self._now[0, places] = True
