"""`ust.plan`: what an operation will do and why, as a value that can be read and called."""

import inspect
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

import ust
from ust.codegen import source
from ust.codegen.cuda.launch import cupy, gpu
from ust.codegen.cuda.tasks import for_each_task
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.kernel.text import text
from ust.codegen.target import Cpu, Target, host, named
from ust.formats.devices import Device, device_name
from ust.formats.format import as_format
from ust.formats.storage import Storage
from ust.planner import memory
from ust.planner.conversions import conversion
from ust.planner.conversions.routes import route_for
from ust.planner.cpu_program import CpuProgram
from ust.planner.gpu_program import GpuProgram
from ust.planner.gpu_schedules import is_repeatable
from ust.planner.strategy import Strategy, choose

from . import calls, evaluation, gpu_products, operations, products
from .interop import Library, View, library_of
from .interop.transfers import common_device
from .schedules import registry
from .schedules.recordings import Recording, recording
from .sums import Sum
from .tensor import Tensor
from .tracing import is_array

Arguments = inspect.BoundArguments

_TRIALS = 5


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


def _kind(storage: Storage, device: Device) -> str:
    format = storage.format.canonical  # and in standard names, which transposing gives it
    layout = "dense" if format.is_strided else format.transposed(range(format.ndim))
    return f"{storage.val.dtype} in {layout} on {device_name(device)}"


def _kinds_of(*operands: Any) -> list[Hashable]:
    storages = (operations.current_view(operand).storage for operand in operands)
    return [_kind(storage, storage.device) for storage in storages]


def _parts_of(*operands: Any) -> list[Any]:
    return [part for each in operands for part in (each.parts if isinstance(each, Sum) else [each])]


class _ProductPlan(Plan):
    def __init__(self, target: str | None, a: Any, b: Any, out: Any, **options: Any) -> None:
        view, on_left, dense = operations.sparse_factor(a, b)
        super().__init__(operations.matmul, operations.current_view(a).storage.device, target)
        self._options, self._plain = options, products.options(out, **options)
        self._kinds, self._backend = _kinds_of(a, b), self._plain[0].backend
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
        self._format, self._strategy = (
            view.storage.format,
            choose(problem, self._target, None, deterministic),
        )
        program = (CpuProgram if isinstance(self._target, Cpu) else GpuProgram)(
            problem, self._strategy, product.inputs
        )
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
            self._check(self._kinds, _kinds_of(a, b))
            scales = dict(zip(("alpha", "beta"), factors))
            return operations.matmul(a, b, out, **self._options | scales | options)
        if self._strategy is None:
            self._check(self._kinds, _kinds_of(a, b))
        return operations.planned_matmul(self, a, b, out, *given)

    def decisions(
        self, product: products.Product, on_left: bool
    ) -> tuple[Strategy | None, str | None]:
        sparse, dense = product.problem.sparse, product.problem.storages["x"]
        kinds = [
            _kind(each, sparse.device) for each in ((sparse, dense) if on_left else (dense, sparse))
        ]
        self._check(self._kinds, kinds)
        # A schedule may count on an order that another tensor in this layout does not have.
        return self._strategy if sparse.format == self._format else None, self._backend


class _SumPlan(Plan):
    """A product with a sum of formats or a tuned tensor, which keeps its own programs."""

    def __init__(self, target: str | None, a: Any, b: Any, out: Any, **options: Any) -> None:
        on_left, self._options = isinstance(a, Sum), options
        parts = (a if on_left else b)._serving(on_left).parts
        super().__init__(operations.matmul, parts[0]._current().storage.device, target)
        self._kinds = _kinds_of(*_parts_of(a, b))
        for n, part in enumerate(parts):
            plan = _ProductPlan(
                target,
                *((part, b) if on_left else (a, part)),
                None,
                **options | {"alpha": 1, "beta": 0},
            )
            self._lines += ["plus"] * (n > 0) + plan._lines[1:]
            self._kernels += plan._kernels

    def __call__(self, a: Any, b: Any, out: Any = None, *factors: Any, **options: Any) -> Any:
        self._check(self._kinds, _kinds_of(*_parts_of(a, b)))
        return operations.matmul(
            a, b, out, **self._options | dict(zip(("alpha", "beta"), factors)) | options
        )


class _ConversionPlan(Plan):
    """Its route follows from the format in each call."""

    def __init__(self, target: str | None, tensor: Any, format: Any, dtype: Any) -> None:
        view = operations.current_view(tensor)
        super().__init__(Tensor.convert, view.storage.device, target)
        self._options = {"format": format, "dtype": dtype}
        self._kinds = [_kind(view.storage, view.storage.device)]
        dtype = view.storage.val.dtype if dtype is None else products.as_dtype(dtype)
        with view.library.working():
            source = conversion.to_convert(view.storage, dtype)
        layout, on_gpu = (
            as_format(format, len(source.shape)).parts[-1],
            not isinstance(self._target, Cpu),
        )
        passes = route_for(source, layout.plain, on_gpu)
        self._kernels = [kernel for step in passes for kernel in step.kernels]
        if on_gpu:
            self._kernels = [for_each_task(kernel, frozenset()) for kernel in self._kernels]
        self._explain({"A": source}, passes)

    def __call__(self, tensor: Any, *arguments: Any, **options: Any) -> Any:
        self._check(self._kinds, _kinds_of(tensor))
        return tensor.convert(**self._options | dict(zip(self._options, arguments)) | options)


class _FormulaPlan(Plan):
    """Any other operation, by the formulas that it evaluates. The planner keeps their steps."""

    def __init__(self, operation: Callable[..., Any], target: str | None, given: Arguments) -> None:
        arrays = _arrays(given)
        if not arrays or given.arguments.get("inplace"):
            raise TypeError("a plan needs an array to work on, and must not change it")
        super().__init__(operation, operations.current_view(arrays[0]).storage.device, target)
        self._operation, self._kinds = operation, _kinds_of(*_parts_of(*arrays))
        self._options = {name: each for name, each in given.arguments.items() if not _within(each)}
        if (out := given.arguments.get("out")) is not None:
            given.arguments["out"] = library_of(out).copy(out)
        log: list[Any] = []
        token = calls.recording.set(log)
        try:
            operation(*given.args, **given.kwargs)
        finally:
            calls.recording.reset(token)
        for formula, operands in log:
            lines, kernels = evaluation.explain(formula, operands, self._target)
            views = {
                name: operations.current_view(x) for name, x in operands.items() if is_array(x)
            }
            self._lines.append(str(formula))
            self._explain({name: view.storage for name, view in views.items()}, lines)
            self._kernels += kernels
        if not log:
            self._lines.append("the arrays are copied whole, with no kernel")

    def __call__(self, *operands: Any, **options: Any) -> Any:
        given = inspect.signature(self._operation).bind_partial(*operands, **options)
        self._check(self._kinds, _kinds_of(*_parts_of(*_arrays(given))))
        given.arguments = self._options | given.arguments
        return self._operation(*given.args, **given.kwargs)


def _arrays(given: Arguments) -> list[Any]:
    return _within([each for name, each in given.arguments.items() if name != "out"])


def _within(value: Any) -> list[Any]:
    """The arrays in an argument."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [array for each in items for array in _within(each)]
    return [value] * is_array(value)


def plan(
    operation: Callable[..., Any], *operands: Any, target: str | None = None, **options: Any
) -> Plan:
    """Plan one of `ust`'s operations, or a method of `ust.Tensor`, for these arguments.

    `target` shows the code for another machine: avx512, avx2, sse2, neon, or a GPU such as sm_90.
    On a GPU, a product that cuSPARSE can serve is timed both ways, unless `backend` says which.
    """
    if not callable(operation) or not getattr(operation, "__module__", "").startswith("ust."):
        name = getattr(operation, "__name__", f"a {type(operation).__name__}")
        raise TypeError(
            f"plan takes one of ust's operations first, as in plan(ust.matmul, A, x), not {name}"
        )
    if getattr(operation, "forwards", False):
        operation = getattr(ust, operation.__name__)
    with recording() as nests:
        made = _planned(operation, target, inspect.signature(operation).bind(*operands, **options))
    made._nests = nests
    return made


def _planned(operation: Callable[..., Any], target: str | None, given: Arguments) -> Plan:
    if operation not in (operations.matmul, Tensor.convert):
        return _FormulaPlan(operation, target, given)
    given.apply_defaults()
    named = dict(given.arguments)
    if operation is Tensor.convert:
        return _ConversionPlan(target, *named.values())
    extras = [named.pop(name) for name in ("format", "semiring", "prolog", "epilog")]
    if extras != [None] * 4 or not operations.is_plain(named["a"], named["b"], named["alpha"]):
        return _FormulaPlan(operation, target, given)
    summed = any(isinstance(named[name], Sum) for name in "ab")
    return (_SumPlan if summed else _ProductPlan)(target, **named)
