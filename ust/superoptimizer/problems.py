"""Formulas and example operands, as the search takes them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from ust.codegen.expression import ORIGIN, Access, Apply, Reduce, accesses, nodes
from ust.codegen.support import EVERYWHERE, support
from ust.codegen.tracing.symbols import as_number
from ust.formats.axes import Dimension, standard_dimensions
from ust.formats.format import TensorFormat, as_format
from ust.formats.storage import ArrayType
from ust.planner.formulas.formula import Formula
from ust.superopt.costs import Sizes
from ust.superopt.program import Program, domain_of, size_of
from ust.superopt.search import Example

from .. import tracing
from ..creation import asarray
from ..interop import library_of
from ..sums import Sum
from ..tensor import Tensor
from .narrowing import narrowed

_CONVERSION = 3.0  # nanoseconds for each entry
_BYTE = 2e-10  # seconds for each byte of an intermediate


def kind_of(operand: Any) -> Any:
    """What a trace and the choice of a plan depend on, of a tensor, a dense array or a number."""
    if isinstance(operand, Tensor):
        views = [part._current() for part in operand.parts]
        first, formats = views[0].storage, [view.storage.format for view in views]
        how = isinstance(operand, Sum) and (operand._has_hidden_fill(),), views[0].library
        return first.shape, first.val.dtype, first.val.size.bit_length(), how, *formats
    if isinstance(operand, int | float | complex):
        return type(operand)
    return operand.shape, operand.dtype, library_of(operand)


def by_rows(order: Sequence[int]) -> TensorFormat:
    """Dense levels and then a compressed one, along these axes."""
    names = list(map(str, standard_dimensions(len(order))))
    kinds = ["dense"] * (len(order) > 1) + ["compressed"] * len(order)
    levels = ", ".join(f"{names[axis]}: {kind}" for axis, kind in zip(order, kinds))
    return TensorFormat(f"({', '.join(names)}) -> ({levels})")


def axis_order(format: TensorFormat) -> list[int]:
    """The dimensions, in the order that the levels first mention them."""
    part = format.parts[0]
    mentioned = (d for axis in part.axes for d in part.dimensions if d in axis.dimensions)
    return [part.dimensions.index(each) for each in dict.fromkeys(mentioned)]


class Problem:
    """`formats` are those that some sparse operands are converted to in each call."""

    def __init__(
        self,
        formulas: Sequence[Formula],
        operands: Mapping[str, Any],
        formats: Mapping[str, TensorFormat] | None = None,
    ) -> None:
        self.formulas = formulas
        self._take(operands)
        self.formats = {
            name: by_rows(axis_order(each.format))
            for name, each in self.tensors.items()
            if not _is_walkable(each)
        } | dict(formats or {})
        searched = {n: self._searchable(formula) for n, formula in enumerate(formulas)}
        self.searched = {n: formula for n, formula in searched.items() if formula}
        layouts = {name: _outermost(self.format(name)) for name in self.tensors}
        self.program = Program.of(list(self.searched.values()), layouts)
        self._measure()

    def _take(self, operands: Mapping[str, Any]) -> None:
        self.given, self.library = operands, tracing.library_for(operands.values())
        arrays = {name: each for name, each in operands.items() if as_number(each) is None}
        self.described = {name: tracing.describe(each) for name, each in arrays.items()}
        self.tensors = {k: asarray(arrays[k]) for k, v in self.described.items() if v.sparse}

    def _measure(self) -> None:
        self.extents = self.program.extents({k: v.shape for k, v in self.described.items()})
        self.sizes = {size_of(domain).operand: extent for domain, extent in self.extents.items()}

    def with_operands(self, operands: Mapping[str, Any]) -> "Problem":
        """The same program, at other sizes."""
        problem = copy(self)
        problem._take(operands)
        problem._measure()
        return problem

    def release(self) -> None:
        """Let go of the examples. A plan needs only their sizes to run."""
        self.given, self.tensors = {}, {}

    def format(self, name: str) -> TensorFormat:
        return self.formats.get(name) or self.tensors[name].format

    def as_written(self) -> tuple[float, float]:
        """The bytes of the largest dense intermediate, and a low estimate of the seconds."""
        sizes, volumes = Sizes.of(*self.example), [0.0]
        for result in self.program.results:
            parts = [each for each in nodes(result.value) if isinstance(each, Apply | Reduce)]
            terms = {each.value for each in parts if isinstance(each, Reduce)}
            dense = (x for x in parts if x not in terms and support(x, self.tensors) == EVERYWHERE)
            volumes += (sizes.volume(map(domain_of, x.free)) * result.dtype.itemsize for x in dense)
        return max(volumes), _BYTE * sum(volumes)

    def has_nan(self) -> bool:
        parts = (part for name in self.described for part in asarray(self.given[name]).parts)
        with self.library.working():
            values = (part._current().storage.val for part in parts)
            return any((each != each).any() for each in values)

    def layout(self, name: str) -> Hashable:
        return ArrayType.of(asarray(self.given[name]).parts[0]._current().storage.val).contiguous

    @property
    def conversion_nanoseconds(self) -> float:
        return _CONVERSION * sum(self.tensors[name].nse for name in self.formats)

    @property
    def example(self) -> Example:
        tensors = {name: self.tensors[name] for name in self.program.sparse}
        shares = {k: max(v.nse, 1) / max(math.prod(v.shape), 1) for k, v in tensors.items()}
        return Example(self.extents, shares)

    def prepared(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        """The operands of the program, as its plans read them."""
        found: dict[str, Any] = self.sizes | {
            name: operands[name] for name in self.program.operands if name in operands
        }
        for name in self.program.sparse:
            tensor = found[name] if isinstance(found[name], Tensor) else asarray(found[name])
            if name in self.formats:
                found[name] = tensor.convert(self.formats[name])
            else:  # a sparse result takes its operand's format
                is_shown = any(result.pattern for result in self.program.results)
                found[name] = tensor.parts[0] if is_shown else narrowed(tensor.parts[0])
        return found

    def alternatives(self) -> list["Problem"]:
        """With the matrices that are stored by columns stored by rows instead."""
        matrices = (name for name in self.program.sparse if self.tensors[name].ndim == 2)
        turned = {name: by_rows([0, 1]) for name in matrices if self.program.sparse[name] != 0}
        return [Problem(self.formulas, self.given, turned)] if turned else []

    def _searchable(self, formula: Formula) -> Formula | None:
        """A result that is dense, or that has one operand's slots. Others are the planner's."""
        reads = [each for each in accesses(formula.value) if each.indices]
        if not reads or formula.placement or formula.like:
            return None
        if not all(math.prod(self.described[each.operand].shape) for each in reads):
            return None
        if formula.format is not None:
            return formula if formula.format == as_format("dense", len(formula.indices)) else None
        found = support(formula.value, self.tensors)
        if found == EVERYWHERE or not formula.indices:
            return formula
        like, *others = (source for sources in found for source in sources)
        if others or formula.prunes or not isinstance(like, Access) or ORIGIN in like.indices:
            return None
        tensor = self.tensors[like.operand]
        if like.operand in self.formats or isinstance(tensor, Sum):
            return None
        is_plain = tensor.format.is_flat and tensor.format == tensor.format.sorted
        return replace(formula, like=like) if is_plain and like.indices == formula.indices else None


def _is_walkable(tensor: Tensor) -> bool:
    """Whether one chain of levels holds its entries, and nothing else."""
    hides_fill = isinstance(tensor, Sum) and tensor._has_hidden_fill()
    return len(tensor.parts) == 1 and tensor.format.is_sparse and not hides_fill


def _outermost(format: TensorFormat) -> int | None:
    root = format.axes[0]
    return format.dimensions.index(root) if isinstance(root, Dimension) else None
