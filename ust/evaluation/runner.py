"""What every kind of step has in common when it runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeAlias, TypeVar

from ust.codegen.kernel.nodes import Kernel
from ust.codegen.target import Target
from ust.formats.storage import Storage

from ..interop import Library, View
from .operands import Held
from .programs import Programs

S = TypeVar("S")
Named: TypeAlias = Mapping[str, Any]  # each is `Held`
Explanation: TypeAlias = tuple[list[str], list[Kernel]]


def storage_of(held: Held) -> Storage:
    return held.storage if isinstance(held, View) else Storage.dense(held)


class Runner(ABC, Generic[S]):
    result: str
    reads: list[str]

    def __init__(self, step: S, library: Library, deterministic: bool) -> None:
        self.step, self.library, self.deterministic = step, library, deterministic
        self.programs = Programs()
        self.result, self.reads = self._names()

    @abstractmethod
    def _names(self) -> tuple[str, list[str]]: ...

    @abstractmethod
    def run(self, held: Named) -> Held: ...

    def explain(self, held: Named, target: Target) -> Explanation:
        return [str(self.step)], []
