"""What a formula is broken into. Each step defines one named tensor from earlier ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ust.codegen.expression import Access, Assignment
from ust.codegen.schedule import Schedule
from ust.formats.axes import Dimension
from ust.formats.dtypes import DType, accumulator_type
from ust.formats.format import TensorFormat

from .estimates import Skew, Sparsity
from .formula import Placement

Followers: TypeAlias = tuple[tuple[str, str], ...]  # operands that have another's slots


class Described(NamedTuple):
    """What a plan may depend on, of one tensor."""

    format: TensorFormat | None  # None for a strided array or a number
    shape: tuple[int, ...]
    dtype: DType
    entries: float = 0  # rounded
    pattern: str = ""  # the first tensor that is known to have the same slots
    regular: bool = True  # every level has the size that the shape gives it
    skews: tuple[Skew, ...] = ()

    def sparsity(self, indices: tuple[Dimension, ...]) -> Sparsity:
        return Sparsity(self.entries, dict(zip(indices, self.skews or [Skew()] * len(indices))))


class Request(NamedTuple):
    """What is wanted of a tensor that steps are to make."""

    indices: tuple[Dimension, ...]
    dtype: DType
    dense: bool
    prunes: bool = False
    placement: Placement | None = None
    format: TensorFormat | None = None  # that it will be converted to, unless it has it
    like: Access | None = None

    @property
    def compute(self) -> DType:
        return accumulator_type(self.dtype)

    @property
    def keeps_slots(self) -> bool:
        return not (self.dense or self.prunes or self.placement)

    @property
    def is_asked_dense(self) -> bool:
        return self.format is not None and self.format.is_strided


@dataclass(frozen=True, eq=False)
class Alias:
    """The same tensor, for a second access in one kernel; or its dimensions in another order."""

    result: Access
    source: Access

    def __str__(self) -> str:
        return f"{self.result} = {self.source}, sharing its memory"


@dataclass(frozen=True, eq=False)
class Constant:
    """An extent, which kernels are given so that other sizes need no others."""

    result: str
    value: int

    def __str__(self) -> str:
        return f"{self.result} = {self.value}"


@dataclass(frozen=True, eq=False)
class Convert:
    result: str
    source: str
    format: TensorFormat
    dtype: DType
    keeps_fill: bool

    def __str__(self) -> str:
        return f"{self.result} = {self.source} converted to {self.format}"


@dataclass(frozen=True, eq=False)
class Unwrap:
    """A sparse tensor's stored values as a dense array."""

    result: str
    source: str

    def __str__(self) -> str:
        return f"{self.result} = the stored values of {self.source}"


@dataclass(frozen=True, eq=False)
class Wrap:
    result: str
    values: str
    pattern: str

    def __str__(self) -> str:
        return f"{self.result} = {self.values} in the slots of {self.pattern}"


@dataclass(frozen=True, eq=False)
class Multiply:
    """A sum of products of two dense arrays."""

    result: Access
    left: Access
    right: Access
    dtype: DType

    def __str__(self) -> str:
        return f"{self.result} = sum({self.left} * {self.right}), by BLAS"


@dataclass(frozen=True, eq=False)
class Compute:
    """Loops that fill a dense array or, with a `format`, the slots of the assignment's pattern."""

    assignment: Assignment
    dtype: DType
    followers: Followers = ()
    format: TensorFormat | None = None


@dataclass(frozen=True, eq=False)
class Append:
    """Loops that discover a sparse result's pattern."""

    assignment: Assignment
    dtype: DType
    followers: Followers
    schedule: Schedule
    format: TensorFormat
    shape: tuple[int, ...]
    extents: Mapping[Dimension, int]
    work: float  # nanoseconds on one core, roughly
    most_entries: float  # a guess that is rarely too low
    prunes: bool = False
    placement: Placement | None = None

    def __str__(self) -> str:
        head = f"{self.assignment}, in {self.assignment.dtype}, appended to {self.format}"
        return f"{head}\n{self.schedule}"


Step: TypeAlias = Alias | Constant | Convert | Unwrap | Wrap | Multiply | Compute | Append
