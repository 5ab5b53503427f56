"""Running loops whose output has known slots, through the program that is quickest to get."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from ust.codegen.cuda.launch import gpu
from ust.codegen.target import Cpu, Target, host
from ust.formats.devices import module_of
from ust.formats.dtypes import Array
from ust.formats.storage import Storage
from ust.planner import memory, portable, recycling
from ust.planner.cpu_program import CpuProgram
from ust.planner.formulas import outputs, steps
from ust.planner.gpu_program import GpuProgram
from ust.planner.problem import NO_HINTS, Problem
from ust.planner.strategy import Strategy, choose

from .. import binding
from ..interop import Library, View
from ..interop.numpy_arrays import NUMPY
from ..interop.passing import Passing
from ..interop.pattern import copied
from .operands import Held
from .programs import Programs
from .runner import Explanation, Named, Runner, storage_of

_Bound: TypeAlias = tuple[Callable[..., None], Callable[[], Array], Any]


class Computing(Runner[steps.Compute]):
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
        if not run:
            return None
        shape = (length,) * len(self.step.assignment.output.indices)
        return partial(run, length), partial(recycling.empty, shape, self.step.dtype), None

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
        storages = {name: memory.without_values(storage_of(held[name])) for name in self.reads}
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


def revalued(view: View, val: Array, library: Library) -> View:
    if not isinstance(view, Passing):
        return view.with_values(val, library)
    own = view.storage  # with no later result to share a pattern, plain copies are quicker
    indices = copied(own.indices)
    return View.of(Storage(own.format, own.shape, indices, val, own.inside), library, owned=True)


def in_slots(library: Library, format: Any, shape: tuple[int, ...], view: View, val: Array) -> View:
    if format == view.storage.format and shape == view.storage.shape:
        return revalued(view, val, library)
    indices = outputs.indices_for(format, view.pattern.storage)
    result = View.of(Storage(format, shape, indices, val, view.storage.inside), library, True)
    result.sealed = True
    return result
