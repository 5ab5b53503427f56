"""Running each kind of step. A runner keeps the programs that it has bound."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from ust.codegen.cuda.launch import gpu
from ust.codegen.cuda.tasks import for_each_task
from ust.codegen.expression import ORIGIN, Access, accesses
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.target import Cpu, Target, host
from ust.formats.devices import module_of
from ust.formats.dtypes import Array, accumulator_type
from ust.formats.storage import Storage
from ust.planner import memory, overrides, portable, recycling
from ust.planner.conversions import conversion
from ust.planner.conversions.routes import route_for
from ust.planner.cpu_program import CpuProgram
from ust.planner.formulas import outputs, steps
from ust.planner.formulas.appenders import Appender, CpuAppender, GpuAppender
from ust.planner.gpu_program import GpuProgram
from ust.planner.problem import NO_HINTS, Problem
from ust.planner.strategy import Strategy, choose

from .. import binding
from ..interop import Library, View
from ..interop.numpy_arrays import NUMPY
from ..interop.passing import Passing
from ..interop.pattern import copied
from .operands import Held, Programs

S = TypeVar("S")
Named: TypeAlias = Mapping[str, Any]  # each is `Held`
_Bound: TypeAlias = tuple[Callable[..., None], Callable[[], Array], Any]
Explanation: TypeAlias = tuple[list[str], list[Kernel]]


def _storage(held: Held) -> Storage:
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


class _Alias(Runner[steps.Alias]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result.operand, [self.step.source.operand]

    def run(self, held: Named) -> Held:
        old, new = self.step.source.indices, self.step.result.indices
        source = held[self.step.source.operand]
        if old == new:
            return source
        if isinstance(source, View):
            return source.transposed([old.index(index) for index in new])
        array, names = (
            source[(..., *(0 if d == ORIGIN else slice(None) for d in old))],
            [d for d in old if d != ORIGIN],
        )
        while twice := next((index for index in names if names.count(index) > 1), None):
            first, second = [n for n, index in enumerate(names) if index == twice][:2]
            array = array.diagonal(0, first, second)
            names = [*(d for n, d in enumerate(names) if n not in (first, second)), twice]
        array = array.transpose([names.index(index) for index in new if index != ORIGIN])
        return array[(..., *(None if index == ORIGIN else slice(None) for index in new))]


class _Convert(Runner[steps.Convert]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result, [self.step.source]

    def run(self, held: Named) -> Held:
        step, source = self.step, _storage(held[self.step.source])
        result = conversion.convert(source, step.format, step.dtype, step.keeps_fill)
        return result.strided if step.format.is_strided else View.of(result, self.library, True)

    def explain(self, held: Named, target: Target) -> Explanation:
        step, on_gpu = self.step, not isinstance(target, Cpu)
        source = conversion.to_convert(_storage(held[step.source]), step.dtype)
        passes = route_for(source, step.format.plain, on_gpu, step.keeps_fill)
        kernels = [kernel for each in passes for kernel in each.kernels]
        return [str(step)], [for_each_task(k, frozenset()) if on_gpu else k for k in kernels]


class _Unwrap(Runner[steps.Unwrap]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result, [self.step.source]

    def run(self, held: Named) -> Held:
        return held[self.step.source].storage.val


class _Wrap(Runner[steps.Wrap]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result, [self.step.values, self.step.pattern]

    def run(self, held: Named) -> Held:
        return _revalued(held[self.step.pattern], held[self.step.values], self.library)


class _Multiply(Runner[steps.Multiply]):
    def _names(self) -> tuple[str, list[str]]:
        return self.step.result.operand, [self.step.left.operand, self.step.right.operand]

    def run(self, held: Named) -> Held:
        result, left, right, dtype = (
            self.step.result,
            self.step.left,
            self.step.right,
            self.step.dtype,
        )
        extents = {d: n for e in (left, right) for d, n in zip(e.indices, held[e.operand].shape)}
        shared = [index for index in left.indices if index in right.indices]
        batch = [index for index in shared if index in result.indices]
        summed = [index for index in shared if index not in batch]
        rows, columns = ([d for d in each.indices if d not in shared] for each in (left, right))

        def matrices(access: Access, *groups: list[Any]) -> Array:
            order = [access.indices.index(index) for group in groups for index in group]
            shape = [math.prod(extents[index] for index in group) for group in groups]
            array = held[access.operand].astype(accumulator_type(dtype), copy=False)
            return array.transpose(order).reshape(shape)

        with np.errstate(all="ignore"):
            product = matrices(left, batch, rows, summed) @ matrices(right, batch, summed, columns)
            found = [*batch, *rows, *columns]
            product = product.reshape([extents[index] for index in found]).astype(dtype, copy=False)
        return product.transpose([found.index(index) for index in result.indices])


class _Compute(Runner[steps.Compute]):
    @cached_property
    def _by_length(self) -> Programs:
        return Programs()

    def _names(self) -> tuple[str, list[str]]:
        *read, output = self.step.assignment.accesses
        return output.operand, list(dict.fromkeys(each.operand for each in read))

    def run(self, held: Named) -> Held:
        arrays, views, layouts = [], [], []
        for name in self.reads:
            if isinstance(each := held[name], View):
                views.append(each)
                each = each.storage.val
            arrays.append(each)
            layouts.append((each.shape, each.strides))
        key = tuple(layouts)
        run, allocate, wrap = self.programs.get(key, views) or self._bound_for(held, key, views)
        run(*arrays, val := allocate())
        return wrap(views[0], val) if wrap else val

    def _bound_for(self, held: Named, key: tuple[Any, ...], views: list[View]) -> _Bound:
        """The program that is quickest to get."""
        strategy = None
        if len(views) == 1:
            view, indices = views[0], views[0].storage.arrays[:-1]
            others = self, *(each for each, name in zip(key, self.reads) if held[name] is not view)
            if found := binding.portable_for(view, others, partial(self._portable, held)):
                program, allocate, wrap = found
                if binding.is_first_use(view, others):
                    return partial(program.run, *indices), partial(allocate, view.storage), wrap
                strategy = program.strategy
        bound = None if views or self.library.device is not None else self._shortened(held)
        return self.programs.add(key, views, bound or self._bind(held, strategy))

    def _shortened(self, held: Named) -> _Bound | None:
        """For vectors such as a tensor's values, whose length is seldom the same twice."""
        vectors = {name: held[name] for name in self.reads if held[name].ndim}
        subscripts = {each.indices for each in self.step.assignment.accesses} - {()}
        if len(subscripts) != 1 or any(x.strides != (x.itemsize,) for x in vectors.values()):
            return None
        length = len(next(iter(vectors.values())))
        if (run := self._by_length.get(longer := portable.rounded_up(length), ())) is None:
            layouts = {name: memory.layout([longer], x.dtype, [0]) for name, x in vectors.items()}
            program = self._program({**held, **layouts}, host())
            assert isinstance(program, CpuProgram)
            run = portable.can_shorten(program) and portable.shortened(program)
            self._by_length.add(longer, (), run)
        shape = (length,) * len(self.step.assignment.output.indices)
        return (
            (partial(run, length), partial(recycling.empty, shape, self.step.dtype), None)
            if run
            else None
        )

    def _portable(self, held: Named, stand_in: Storage, passing: bool) -> tuple[Any, ...] | None:
        problem = self._problem(held, stand_in)
        if (program := portable.planned(problem, [*self.reads, self.result], passing)) is None:
            return None
        output = problem.storages[self.result]
        allocate, wrap = self._outputs(problem)
        if not output.format.is_sparse:
            return program, lambda _: allocate(), wrap
        block, dtype = output.val.shape[1:], output.val.dtype
        return program, lambda source: recycling.empty((len(source.val), *block), dtype), wrap

    def _problem(self, held: Named, stand_in: Storage | None = None) -> Problem:
        storages = {name: memory.without_values(_storage(held[name])) for name in self.reads}
        views = {name: held[name] for name in self.reads if isinstance(held[name], View)}
        storages |= dict.fromkeys(views, stand_in) if stand_in else {}
        storages[self.result] = outputs.storage_for(self.step, storages, self.library.row_major)
        hints = next((view.hints for view in views.values()), NO_HINTS)
        return Problem(self.step.assignment, storages, hints, self.step.followers)

    def _program(
        self, held: Named, target: Target, strategy: Strategy | None = None
    ) -> CpuProgram | GpuProgram:
        problem, kind = self._problem(held), CpuProgram if isinstance(target, Cpu) else GpuProgram
        strategy = strategy or choose(problem, target, None, self.deterministic)
        return kind(problem, strategy, [*self.reads, self.result])

    def _outputs(self, problem: Problem) -> tuple[Callable[[], Array], Any]:
        """Functions that allocate the result's values, and that make a tensor of them."""
        output = problem.storages[self.result]
        allocate = NUMPY.on(self.library.device).allocator(output.val)
        if not (pattern := self.step.assignment.pattern):
            return allocate, None
        source = problem.storages[pattern.operand]
        if source.format.is_coded or source.type.overhanging:
            allocate = partial(_zeroed, allocate)
        return allocate, partial(in_slots, self.library, output.format, output.shape)

    def _bind(self, held: Named, strategy: Strategy | None) -> _Bound:
        device = self.library.device
        program = self._program(held, host() if device is None else gpu(device), strategy)
        allocate, wrap = self._outputs(program.problem)
        if isinstance(program, CpuProgram):
            return program.compile(), allocate, wrap
        launch, nbytes = program.compile(device or 0), program.scratch_bytes
        cupy = module_of(allocate())

        def run(*arrays: Array) -> None:
            given = [*arrays, cupy.empty(nbytes, np.uint8)]
            launch(cupy.cuda.get_current_stream(), *map(memory.argument, given))

        return run, allocate, wrap

    def explain(self, held: Named, target: Target) -> Explanation:
        found = self._program(held, target).steps
        return list(map(str, found)), [each.stage.kernel for each in found]


def _zeroed(allocate: Callable[[], Array]) -> Array:
    array = allocate()
    array.fill(0)
    return array


def _revalued(view: View, val: Array, library: Library) -> View:
    if not isinstance(view, Passing):
        return view.with_values(val, library)
    own = view.storage  # with no later result to share a pattern, plain copies are quicker
    indices = copied(own.indices)
    return View.of(Storage(own.format, own.shape, indices, val, own.inside), library, owned=True)


def in_slots(library: Library, format: Any, shape: tuple[int, ...], view: View, val: Array) -> View:
    if format == view.storage.format and shape == view.storage.shape:
        return _revalued(view, val, library)
    indices = outputs.indices_for(format, view.pattern.storage)
    result = View.of(Storage(format, shape, indices, val, view.storage.inside), library, True)
    result.sealed = True
    return result


class _Append(Runner[steps.Append]):
    def _names(self) -> tuple[str, list[str]]:
        step = self.step
        names = [each.operand for each in step.assignment.accesses[:-1]]
        for coordinate in step.placement.coordinates if step.placement else ():
            names += (each.operand for each in accesses(coordinate))
        return step.assignment.output.operand, list(dict.fromkeys(names))

    def run(self, held: Named) -> Held:
        storages, arrays = {}, []
        for name in self.reads:
            if isinstance(each := held[name], View):
                storages[name] = each.storage
                arrays += each.storage.arrays
            else:
                arrays.append(each)
        key = tuple([(array.dtype, array.strides) for array in arrays])
        if (appender := self.programs.get(key, ())) is None:
            described = {name: _storage(held[name]) for name in self.reads}
            appender = self.programs.add(
                key, (), self._bind(described, self.library.device is None)
            )
        return View.of(appender(storages, arrays), self.library, owned=True)

    def _bind(self, storages: Mapping[str, Storage], on_cpu: bool) -> Appender:
        return (CpuAppender if on_cpu else GpuAppender)(self.step, storages)

    def explain(self, held: Named, target: Target) -> Explanation:
        storages = {name: _storage(held[name]) for name in self.reads}
        return [str(self.step)], self._bind(storages, isinstance(target, Cpu)).kernels


_RUNNERS: dict[type, type[Runner[Any]]] = {
    steps.Alias: _Alias,
    steps.Convert: _Convert,
    steps.Unwrap: _Unwrap,
    steps.Wrap: _Wrap,
    steps.Multiply: _Multiply,
    steps.Compute: _Compute,
    steps.Append: _Append,
}


def runner_for(step: steps.Step, library: Library, deterministic: bool) -> Runner[Any]:
    overrides.adviser.mention(step)
    return _RUNNERS[type(step)](step, library, deterministic)
