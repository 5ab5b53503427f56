"""The one autograd function. Its backward pass evaluates formulas too, so it has its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch

from ust.codegen.expression import Access, accesses
from ust.formats.dtypes import DType, accumulator_type
from ust.formats.format import TensorFormat
from ust.planner.formulas.derivation import Measure, Names, gradient
from ust.planner.formulas.formula import Formula

from .. import evaluation
from ..interop import View
from ..interop.torch_dense import as_numpy, library_of
from ..interop.view import Origin
from ..sums import Sum
from ..tensor import Tensor
from ..uncompiled import uncompiled
from .carriers import as_operand, as_torch, carrying


class _Input(NamedTuple):
    """What gets a gradient: a dense operand, or the values of a sparse one."""

    name: str
    dtype: DType
    is_part: bool = False  # of a sum of formats


class _Term(NamedTuple):
    formula: Formula
    measures: tuple[Measure, ...]
    reads: frozenset[str]


class _Derived(NamedTuple):
    names: Names
    terms: tuple[tuple[_Term, ...], ...]  # for each input
    reads: frozenset[str]


@lru_cache(maxsize=4096)
def _derive(formula: Formula, inputs: tuple[_Input, ...], sparse: tuple[str, ...]) -> _Derived:
    names = Names.beside(formula)

    def term(own: Formula, measures: tuple[Measure, ...], is_part: bool) -> _Term:
        if is_part and own.like:
            own = replace(own, like=Access(names.part, own.like.indices))
        return _Term(own, measures, frozenset(each.operand for each in accesses(own.value)))

    terms = tuple(
        tuple(term(*each, is_part) for each in gradient(formula, name, dtype, sparse))
        for name, dtype, is_part in inputs
    )
    return _Derived(names, terms, frozenset().union(*(t.reads for own in terms for t in own)))


class _Split(NamedTuple):
    """An operand or a result as autograd must see it: one torch tensor, and the rest."""

    values: torch.Tensor
    slots: View | None = None  # of a `Tensor`

    def joined(self) -> Any:
        return self.values if self.slots is None else carrying(self.slots, self.values)


def _inputs(operands: Mapping[str, Any]) -> list[tuple[_Input, _Split]]:
    found = []
    for name, operand in operands.items():
        if not getattr(operand, "requires_grad", False):
            continue
        if not isinstance(operand, Tensor):
            found.append((_Input(name, as_numpy(operand.dtype)), _Split(operand)))
            continue
        for part in operand.parts:
            slots = part._current().bare()
            own = _Input(name, part._view.storage.val.dtype, part is not operand)
            found.append((own, _Split(as_torch(part), slots)))
    return found


def _is_sparse(operand: Any) -> bool:
    if not isinstance(operand, Tensor):
        return False
    return isinstance(operand, Sum) or not operand._view.storage.format.is_strided


def _reordered_from(
    formula: Formula, inputs: Sequence[tuple[_Input, _Split]], result: View | None
) -> TensorFormat | None:
    """The operand's format, if the result has just its entries and converting back undoes that."""
    match formula.value, inputs:
        case Access(indices=indices), [(_Input(is_part=False), (_, View() as source))] if result:
            ours, theirs = source.storage, result.storage
        case _:
            return None
    is_copy = indices == formula.indices and formula.like is None
    is_sorted = ours.format.without_widths == ours.format.canonical
    is_plain = not any(each.format.has_fill or each.format.is_coded for each in (ours, theirs))
    is_alike = (ours.val.shape, ours.val.dtype) == (theirs.val.shape, theirs.val.dtype)
    return ours.format if is_copy and is_sorted and is_plain and is_alike else None


class _Record:
    """What the backward pass needs, less the torch tensors, which autograd keeps and frees."""

    def __init__(
        self,
        formula: Formula,
        operands: Mapping[str, Any],
        inputs: Sequence[tuple[_Input, _Split]],
        result: _Split,
    ) -> None:
        sparse = tuple([name for name, each in operands.items() if _is_sparse(each)])
        self.derived = derived = _derive(formula, tuple([each for each, _ in inputs]), sparse)
        self.shapes = {name: getattr(each, "shape", ()) for name, each in operands.items()}
        self.inputs = [(slots, values.shape, values.dtype) for _, (values, slots) in inputs]
        self.result = result.slots
        self.reordered_from = _reordered_from(formula, inputs, result.slots)
        split = {name: each for (name, _, is_part), each in inputs if not is_part}
        split[derived.names.result] = result
        self.kept: dict[str, Any] = {}
        self.saved: dict[str, View | None] = {}
        saved, watched = [], []
        for name in derived.reads:
            operand = operands.get(name)
            if name in split or isinstance(operand, torch.Tensor):
                values, self.saved[name] = split.get(name) or (operand, None)
                saved.append(values)
            elif operand is not None:
                self.kept[name] = operand
                origin = operand._view.origin if isinstance(operand, Tensor) else None
                if origin is not None and not origin.tensor.is_inference():
                    watched.append(origin.tensor)  # only so that autograd notices a write
        self.tensors: list[Any] = saved + watched

    def gradients(
        self, cotangent: torch.Tensor, tensors: Sequence[torch.Tensor], needed: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        operands = self.kept | {
            name: _Split(values, slots).joined()
            for (name, slots), values in zip(self.saved.items(), tensors)
        }
        if self.result is not None:
            cotangent = cotangent.to_dense().contiguous()
        operands[self.derived.names.cotangent] = as_operand(_Split(cotangent, self.result).joined())
        if self.reordered_from:  # sorting back is several times as fast as finding each entry
            return [as_torch(operands[self.derived.names.cotangent].convert(self.reordered_from))]
        gradients: list[torch.Tensor | None] = [None] * len(needed)
        for n, (slots, shape, dtype) in enumerate(self.inputs):
            if needed[n]:
                terms = [
                    self._evaluated(term, operands, slots, cotangent.device)
                    for term in self.derived.terms[n]
                ] or [torch.zeros((), dtype=dtype, device=cotangent.device)]
                total = reduce(torch.add, terms)
                gradients[n] = total if total.shape == shape else total.expand(shape)
        return gradients

    def _evaluated(
        self, term: _Term, operands: Mapping[str, Any], slots: View | None, device: torch.device
    ) -> torch.Tensor:
        given = {name: operands.get(name) for name in term.reads}
        for access, operand, axis in term.measures:
            size = self.shapes[operand][axis]
            given[access.operand] = size if access.immediate else torch.arange(size, device=device)
        if term.formula.like and slots and term.formula.like.operand not in given:
            given[term.formula.like.operand] = Tensor(slots)
        return as_torch(evaluation.evaluate(term.formula, given))


class Evaluation(torch.autograd.Function):
    """The result has been computed. It comes in a tuple, or autograd would take it for an input."""

    @staticmethod
    def forward(ctx: Any, record: _Record, result: _Split, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.record = record
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*vars(record).pop("tensors"))
        return result.values

    @staticmethod
    @uncompiled
    def backward(ctx: Any, cotangent: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        if torch._C._functorch.is_legacy_batchedtensor(cotangent):
            raise NotImplementedError("ust has no batched gradients; pass `vectorize=False`")
        needed = ctx.needs_input_grad[2:]
        return None, None, *ctx.record.gradients(cotangent, ctx.saved_tensors, needed)


def evaluate(
    formula: Formula, operands: Mapping[str, Any], compute: Callable[[], Any] | None
) -> Any:
    distinct = {id(each): as_operand(each) for each in operands.values()}
    operands = {name: distinct[id(each)] for name, each in operands.items()}
    with torch.no_grad():
        computed = evaluation.evaluate(formula, operands) if compute is None else compute()
    if accumulator_type(formula.dtype).kind not in "fc":
        return computed
    view = computed._current() if isinstance(computed, Tensor) else None
    if view is not None:
        view.sealed = True  # nobody else has seen it, so its pattern needs no copy
    inputs, result = _inputs(operands), _Split(as_torch(computed), view and view.bare())
    record = _Record(formula, operands, inputs, result)
    values = Evaluation.apply(record, result, *[each.values for _, each in inputs])  # type: ignore[no-untyped-call]
    if view is None:
        return values
    tracked = view.with_values(view.storage.val, library_of(values))
    tracked.origin = Origin(values)
    return Tensor(tracked)
