"""What every plan can show, and the check that its operands are those it was made for."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ust.codegen import source
from ust.codegen.cuda.launch import gpu
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.kernel.text import text
from ust.codegen.target import Target, host, named
from ust.formats.devices import Device, device_name
from ust.formats.storage import Storage

from .. import operations
from ..schedules import registry
from ..schedules.recordings import Recording
from ..sums import Sum


class Plan(ABC):
    """Call it like its operation, with operands of the same formats and types, of any size."""

    def __init__(self, operation: Callable[..., Any], device: Device, target: str | None) -> None:
        self._target: Target = (
            named(target) if target else host() if device is None else gpu(device)
        )
        self._runs = target is None
        self._lines = [f"{operation.__name__} on {self._target.name}"]
        self._kernels: list[Kernel] = []
        self._nests = Recording()

    @abstractmethod
    def __call__(self, *operands: Any, **options: Any) -> Any: ...

    def __repr__(self) -> str:
        return "\n".join(self._lines)

    @property
    def source(self) -> str:
        """The generated code: LLVM IR for a CPU, CUDA C++ for a GPU."""
        return source.source(self._kernels, self._target)

    @property
    def assembly(self) -> str:
        """What the source compiles to: machine instructions for a CPU, PTX for a GPU."""
        return source.assembly(self._kernels, self._target)

    @property
    def kernels(self) -> str:
        """The loops in the kernel IR, which is the easiest form to read."""
        return "\n".join(map(text, self._kernels))

    @property
    def schedule(self) -> str:
        """The loops as text to edit. Assign one to check it and use it, as `schedules.use` does."""
        return self._nests.text(self._target)

    @schedule.setter
    def schedule(self, text: str) -> None:
        registry.swap(self._nests, text)
        self._lines[1:] = [self.schedule]
        self._kernels = self._nests.kernels(self._target)

    def _explain(self, operands: Mapping[str, Storage], steps: Sequence[object]) -> None:
        for name, storage in operands.items():
            values = f"{storage.val.size:,} values of {storage.val.dtype}"
            self._lines.append(f"{name}: {storage.format}, shape {storage.shape}, {values}")
        for number, step in enumerate(steps, 1):
            self._lines.append(f"{number}. {textwrap.indent(str(step), '   ').lstrip()}")

    def _check(self, planned: Sequence[Hashable], given: Sequence[Hashable]) -> None:
        if not self._runs:
            raise ValueError(
                f"this plan is for reading {self._target.name}'s code; plan without target= to run"
            )
        if given != planned:
            wanted, found = (" and ".join(map(str, kinds)) for kinds in (planned, given))
            raise TypeError(f"the plan is for {wanted}, not {found}; make another")


def kind_of(storage: Storage, device: Device) -> str:
    format = storage.format.canonical  # and in standard names, which transposing gives it
    layout = "dense" if format.is_strided else format.transposed(range(format.ndim))
    return f"{storage.val.dtype} in {layout} on {device_name(device)}"


def kinds_of(*operands: Any) -> list[Hashable]:
    storages = (operations.current_view(operand).storage for operand in operands)
    return [kind_of(storage, storage.device) for storage in storages]


def parts_of(*operands: Any) -> list[Any]:
    return [part for each in operands for part in (each.parts if isinstance(each, Sum) else [each])]
