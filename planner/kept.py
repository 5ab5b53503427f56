"""Programs that are kept between calls, until something that they were planned for changes."""

from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")

on_forget: list[Callable[[], None]] = []


def forget() -> None:
    """After a change of thread count or of schedules, or for a cleared cache."""
    for callback in on_forget:
        callback()


class Kept(dict[Hashable, T]):
    """For the life of a module. It starts over when it is full, so a look-up is a plain one."""

    MOST = 2048

    def __init__(self) -> None:
        on_forget.append(self.clear)

    def add(self, key: Hashable, program: T) -> T:
        if len(self) >= self.MOST:
            self.clear()
        self[key] = program
        return program
