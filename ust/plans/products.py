"""Plans for a product of sparse and dense, which fix its loops and its backend."""

from typing import Any

import numpy as np

from ust.codegen.cuda.launch import cupy
from ust.codegen.target import Cpu
from ust.planner import memory
from ust.planner.cpu_program import CpuProgram
from ust.planner.gpu_program import GpuProgram
from ust.planner.gpu_schedules import is_repeatable
from ust.planner.strategy import Strategy, choose

from .. import gpu_products, operations, products
from ..interop import Library, View, library_of
from ..interop.transfers import common_device
from ..sums import Sum
from .base import Plan, kind_of, kinds_of, parts_of

_TRIALS = 5


class ProductPlan(Plan):
    def __init__(self, target: str | None, a: Any, b: Any, out: Any, **options: Any) -> None:
        view, on_left, dense = operations.sparse_factor(a, b)
        super().__init__(operations.matmul, operations.current_view(a).storage.device, target)
        self._options, self._plain = options, products.options(out, **options)
        self._kinds, self._backend = kinds_of(a, b), self._plain[0].backend
        self._strategy: Strategy | None = None
        if view is None:
            self._explain({}, ["both operands are dense, so BLAS multiplies them"])
            return
        library = library_of(dense)
        common_device(
            **{"the sparse operand": view.storage.device, "the dense one": library.device}
        )
        dense, given = library.native(dense), None if out is None else library_of(out).array(out)
        product = products.product(
            view.storage, on_left, library, library.array(dense), given, self._plain[0], view.hints
        )
        problem, deterministic = product.problem, gpu_products.is_deterministic()
        self._format = view.storage.format
        self._strategy = choose(problem, self._target, None, deterministic)
        kind = CpuProgram if isinstance(self._target, Cpu) else GpuProgram
        program = kind(problem, self._strategy, product.inputs)
        self._kernels = [step.stage.kernel for step in program.steps]
        steps: list[object] = list(program.steps)
        if deterministic and not is_repeatable(problem, self._strategy.schedule):
            steps = ["so that sums repeat exactly, each call first sorts the entries by output row"]
        if library.device is not None and self._runs:
            steps = self._choose_backend(view, product, library, dense) or steps
        self._explain({"A": view.storage}, steps)

    def _choose_backend(
        self, view: View, product: products.Product, library: Library, dense: Any
    ) -> list[object]:
        """cuSPARSE's routine, if that is to run."""
        routine = gpu_products.routine_for(product.problem, self._backend, "cusparse")
        if isinstance(routine, str):
            self._backend = "generated"
            self._lines.append(f"generated kernels: {routine}")
        elif self._backend is None:
            times = {
                name: self._time(view, product, library, dense, name)
                for name in ("generated", "cusparse")
            }
            self._backend = min(times, key=times.__getitem__)
            self._lines.append(
                "timed: "
                + ", ".join(f"{name} {1000 * time:.1f} us" for name, time in times.items())
            )
        return [routine] * (self._backend == "cusparse")

    def _time(
        self, view: View, product: products.Product, library: Library, dense: Any, backend: str
    ) -> float:
        """Milliseconds on the device, into an output of its own."""
        cuda, problem = cupy().cuda, product.problem
        run = gpu_products.bind(view, product, library, self._strategy, None, backend)
        factors = [np.array(factor, problem.assignment.dtype) for factor in self._plain[1]]
        with library.working():
            reach = memory.reach(problem.storages["out"].val)
            out = cupy().zeros(len(reach) + 1, np.uint8)
            events = [cuda.Event() for _ in range(_TRIALS + 1)]
            for event in events:
                run(library.memory(dense), out.data.ptr - reach.start, *factors)
                event.record(library.stream())
            events[-1].synchronize()
            return min(map(cuda.get_elapsed_time, events, events[1:]))

    def __call__(self, a: Any, b: Any, out: Any = None, *factors: Any, **options: Any) -> Any:
        given = self._plain
        if out is None and not (factors or options) and given[0] == products.PLAIN:
            if (result := operations.quick_product(a, b, self)) is not None:
                return result
        if factors or options or (out is None and given[0].beta):
            given = products.options(
                out, **self._options | dict(zip(("alpha", "beta"), factors)) | options
            )
        if isinstance(a, Sum) or isinstance(b, Sum):  # which keeps programs of its own
            self._check(self._kinds, ["a sum of formats or a tuned tensor"])
        if not operations.is_plain(a, b, None):  # two sparse operands, or a gradient to record
            self._check(self._kinds, kinds_of(a, b))
            scales = dict(zip(("alpha", "beta"), factors))
            return operations.matmul(a, b, out, **self._options | scales | options)
        if self._strategy is None:
            self._check(self._kinds, kinds_of(a, b))
        return operations.planned_matmul(self, a, b, out, *given)

    def decisions(
        self, product: products.Product, on_left: bool
    ) -> tuple[Strategy | None, str | None]:
        sparse, dense = product.problem.sparse, product.problem.storages["x"]
        kinds = [
            kind_of(each, sparse.device)
            for each in ((sparse, dense) if on_left else (dense, sparse))
        ]
        self._check(self._kinds, kinds)
        # A schedule may count on an order that another tensor in this layout does not have.
        return self._strategy if sparse.format == self._format else None, self._backend


class SumPlan(Plan):
    """A product with a sum of formats or a tuned tensor, which keeps its own programs."""

    def __init__(self, target: str | None, a: Any, b: Any, out: Any, **options: Any) -> None:
        on_left, self._options = isinstance(a, Sum), options
        parts = (a if on_left else b)._serving(on_left).parts
        super().__init__(operations.matmul, parts[0]._current().storage.device, target)
        self._kinds = kinds_of(*parts_of(a, b))
        for n, part in enumerate(parts):
            factors = (part, b) if on_left else (a, part)
            plan = ProductPlan(target, *factors, None, **options | {"alpha": 1, "beta": 0})
            self._lines += ["plus"] * (n > 0) + plan._lines[1:]
            self._kernels += plan._kernels

    def __call__(self, a: Any, b: Any, out: Any = None, *factors: Any, **options: Any) -> Any:
        self._check(self._kinds, kinds_of(*parts_of(a, b)))
        return operations.matmul(
            a, b, out, **self._options | dict(zip(("alpha", "beta"), factors)) | options
        )
