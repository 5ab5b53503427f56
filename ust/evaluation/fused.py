"""A list of fusions as a function of users' operands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.cuda.launch import cupy, gpu
from ust.codegen.expression import Assignment, Literal, Reduce, accesses, nodes, substitute
from ust.codegen.schedule import ScheduleError
from ust.codegen.support import EVERYWHERE, support
from ust.codegen.target import Target, host
from ust.formats.dtypes import DType
from ust.formats.format import as_format
from ust.formats.storage import Storage
from ust.formats.validation import readable
from ust.planner import memory
from ust.planner.conversions import conversion
from ust.planner.formulas.formula import Formula
from ust.planner.pipelines.fusion import Fusion, without_unit_axes
from ust.planner.pipelines.pipeline import Pipeline

from .. import tensor
from ..interop import Library, View, is_sparse, leading, library_of, view_of
from ..interop.numpy_arrays import NUMPY
from . import evaluate
from .computing import in_slots
from .programs import Programs

Operands = Mapping[str, Any]


class Fused:
    """Call it with operands by name; it gives the results by name, and whether an alarm was raised.

    `sparse` names the sparse operands. An assignment that joins several patterns runs by itself,
    through the planner. All the fusions between such assignments are one native call.
    """

    def __init__(
        self,
        fusions: Sequence[Fusion],
        results: Mapping[str, DType],
        sparse: Mapping[str, str],
    ) -> None:
        """`sparse` gives for each sparse operand the first one that has the same slots."""
        self.results, self.segments = dict(results), list[_Native | Planned]()
        patterns = dict(sparse)
        runs = [(joins, list(run)) for joins, run in groupby(fusions, partial(_joins, patterns))]
        for n, (joins, run) in enumerate(runs):
            later = {e.operand for _, rest in runs[n + 1 :] for e in _reads(rest)} | set(results)
            made = {a.output.operand: a.dtype for fusion in run for a in fusion.assignments}
            types = {name: results.get(name, dtype) for name, dtype in made.items()}
            if joins:
                self.segments += (
                    Planned(a, types[a.output.operand]) for f in run for a in f.assignments
                )
            else:
                self.segments.append(
                    _Native(run, {k: v for k, v in types.items() if k in later}, patterns)
                )

    def __call__(
        self, operands: Operands, out: Operands | None = None
    ) -> tuple[dict[str, Any], bool]:
        """`out` may give arrays for dense results, in C order."""
        if len(self.segments) == 1:
            return self.segments[0](operands, out or {})
        known, alarm = dict(operands), False
        for segment in self.segments:
            made, raised = segment(known, out or {})
            known, alarm = known | made, alarm or raised
        return {name: known[name] for name in self.results}, alarm

    def pipelines(self, operands: Operands, target: Target | None = None) -> list[Pipeline]:
        """Those of the native calls, for reading. Earlier segments run, for what they pass on."""
        known, found = dict(operands), []
        for segment in self.segments:
            if isinstance(segment, _Native):
                found.append(segment.pipeline(*_held(segment.reads, known), target))
            if segment is not self.segments[-1]:
                known |= segment(known, {})[0]
        return found


def _reads(fusions: Sequence[Fusion]) -> list[Any]:
    return [each for fusion in fusions for a in fusion.assignments for each in a.accesses[:-1]]


def _joins(patterns: dict[str, str], fusion: Fusion) -> bool:
    """Whether one nest with one driver cannot do. It notes the patterns of the fusion's outputs."""
    joins = False
    for assignment in fusion.assignments:
        read = [each for each in assignment.accesses[:-1] if each.operand in patterns]
        stored = {patterns[each.operand] for each in read}
        orders = {e.indices for e in read if patterns[e.operand] == e.operand}
        terms = [node.value for node in nodes(assignment.value) if isinstance(node, Reduce)]
        outside = assignment.pattern is None and any(
            set(accesses(part)) & set(read) and support(part, patterns) == EVERYWHERE
            for part in terms or [assignment.value]
        )
        beside = substitute(assignment.value, dict.fromkeys(assignment.reductions, Literal(0)))
        joins |= (
            len(stored) > 1
            or len(orders) > 1
            or outside
            or not (assignment.pattern or set(read).isdisjoint(accesses(beside)))
        )
        if assignment.pattern:
            patterns[assignment.output.operand] = patterns[assignment.pattern.operand]
    return joins


class Planned:
    """An assignment that the planner takes by itself."""

    def __init__(self, assignment: Assignment, dtype: DType) -> None:
        output, like = assignment.output, assignment.pattern
        self.name, self.watch = output.operand, assignment.watch
        format = None if like else as_format("dense", len(output.indices))
        self.formula = Formula(assignment.value, output.indices, dtype, format, like)

    def __call__(self, operands: Operands, out: Operands) -> tuple[dict[str, Any], bool]:
        result = evaluate(self.formula, operands, out.get(self.name))
        values = result.val if isinstance(result, tensor.Tensor) else result
        with np.errstate(all="ignore"):  # a sum is the cheapest way to see every element
            return {self.name: result}, self.watch and not np.isfinite(complex(values.sum()))


class _Bound(NamedTuple):
    run: Callable[..., None]
    allocators: list[Callable[[], Any]]
    wraps: list[Callable[[list[Any], Any], Any] | None]


class _Native:
    def __init__(
        self, fusions: Sequence[Fusion], results: Mapping[str, DType], patterns: Mapping[str, str]
    ) -> None:
        self.fusions, self.units = without_unit_axes(fusions)
        self.results, self.patterns = results, patterns
        made = {each.output.operand for fusion in fusions for each in fusion.assignments}
        read = {
            each.operand: each.immediate for each in _reads(fusions) if each.operand not in made
        }
        self.reads = read | {patterns[name]: False for name in read if name in patterns}
        self.watches = any(each.watch for fusion in fusions for each in fusion.assignments)
        self.programs = Programs()

    def __call__(self, operands: Operands, out: Operands) -> tuple[dict[str, Any], bool]:
        held, library = _held(self.reads, operands)
        views, layouts, memories = [], [library], []
        for each in held:
            if type(each) is View:
                views.append(each)
                each = each.storage.val
            own = library_of(each)
            layouts.append(own.layout(each))  # type: ignore[arg-type]
            memories.append(own.memory(each))
        key: Any = tuple(layouts)
        bound = self.programs.get(key, views) or self.programs.add(
            key, views, self._bind(held, library)
        )
        made = [
            out[name] if name in out else allocate()
            for name, allocate in zip(self.results, bound.allocators)
        ]
        alarm = bound.run(*memories, *[library_of(each).memory(each) for each in made])
        results = [wrap(held, each) if wrap else each for wrap, each in zip(bound.wraps, made)]
        return dict(zip(self.results, results)), bool(alarm)

    def pipeline(self, held: list[Any], library: Library, target: Target | None) -> Pipeline:
        storages = {
            name: memory.without_values(
                each.storage
                if isinstance(each, View)
                else Storage.dense(library_of(each).array(each))
            )
            for name, each in zip(self.reads, held)
        }
        target = target or (host() if library.device is None else gpu(library.device))
        patterns = {name: self.patterns[name] for name in storages if name in self.patterns}
        return Pipeline(self.fusions, storages, self.results, target, patterns)

    def _bind(self, held: list[Any], library: Library) -> _Bound:
        with library.working():
            pipeline = self.pipeline(held, library, None)
            launch, nbytes = pipeline.compile(library.device), pipeline.working_bytes
        allocators, wraps = [], list[Any]()
        for name in self.results:
            storage = pipeline.storages[name]
            sparse = name in pipeline.slots
            if sparse and self.units[name]:
                raise ScheduleError("a sparse result cannot have an axis that no index runs along")
            layout = np.expand_dims(storage.val, self.units[name])
            allocate = (NUMPY.on(library.device) if sparse else library).allocator(layout)
            allocators.append(allocate)
            place = list(self.reads).index(self.patterns[name]) if sparse else 0
            wraps.append(partial(_sparse_result, library, storage, place) if sparse else None)

        def on_cpu(*memories: Any) -> Any:
            alarm = np.zeros(1, np.uint8)
            launch(memory.scratch(nbytes), *memories, alarm)
            return alarm[0]

        def on_gpu(*memories: Any) -> Any:
            with library.working():
                scratch, alarm = cupy().empty(nbytes, np.uint8), cupy().zeros(1, np.uint8)
                given = (each[()] if isinstance(each, np.ndarray) else each for each in memories)
                launch(library.stream(), scratch.data.ptr, *given, alarm.data.ptr)
                return self.watches and alarm.item()  # which waits

        return _Bound(on_cpu if library.device is None else on_gpu, allocators, wraps)


def _sparse_result(library: Library, like: Storage, place: int, held: list[Any], val: Any) -> Any:
    return tensor.Tensor(in_slots(library, like.format, like.shape, held[place], val))


def _held(reads: Mapping[str, bool], operands: Operands) -> tuple[list[Any], Library]:
    """Views with sorted and unique entries, and arrays that kernels can read; and their library."""
    held, libraries = [], []
    for name, is_number in reads.items():
        operand = operands[name]
        if is_number:
            held.append(np.asarray(operand))
            continue
        if isinstance(operand, tensor.Tensor) or is_sparse(operand):
            view = operand._current() if isinstance(operand, tensor.Tensor) else view_of(operand)
            own, is_array, operand = view.library, False, _canonical(view)
        else:
            own, is_array = library_of(operand), True
            operand = readable(own.native(operand)) if own is NUMPY else own.native(operand)
        held.append(operand)
        libraries.append((own, is_array))
    return held, leading(libraries)


def _canonical(view: View) -> Any:
    storage, format = view.storage, view.storage.format
    if format.is_strided:
        return storage.strided
    if format.without_widths == format.canonical:
        return view
    made = view.derive(
        lambda each: conversion.convert(each, format.canonical, each.val.dtype, True)
    )
    return replace(made, sealed=True)
