"""Plans for every other operation, which describe what the planner keeps for it anyway."""

import inspect
from collections.abc import Callable
from typing import Any

from ust.codegen.cuda.tasks import for_each_task
from ust.codegen.target import Cpu
from ust.formats.format import as_format
from ust.planner.conversions import conversion
from ust.planner.conversions.routes import route_for

from .. import calls, evaluation, operations, products
from ..interop import library_of
from ..tensor import Tensor
from ..tracing import is_array
from .base import Plan, kind_of, kinds_of, parts_of


class ConversionPlan(Plan):
    """Its route follows from the format in each call."""

    def __init__(self, target: str | None, tensor: Any, format: Any, dtype: Any) -> None:
        view = operations.current_view(tensor)
        super().__init__(Tensor.convert, view.storage.device, target)
        self._options = {"format": format, "dtype": dtype}
        self._kinds = [kind_of(view.storage, view.storage.device)]
        dtype = view.storage.val.dtype if dtype is None else products.as_dtype(dtype)
        with view.library.working():
            source = conversion.to_convert(view.storage, dtype)
        layout = as_format(format, len(source.shape)).parts[-1]
        on_gpu = not isinstance(self._target, Cpu)
        passes = route_for(source, layout.plain, on_gpu)
        self._kernels = [kernel for step in passes for kernel in step.kernels]
        if on_gpu:
            self._kernels = [for_each_task(kernel, frozenset()) for kernel in self._kernels]
        self._explain({"A": source}, passes)

    def __call__(self, tensor: Any, *arguments: Any, **options: Any) -> Any:
        self._check(self._kinds, kinds_of(tensor))
        return tensor.convert(**self._options | dict(zip(self._options, arguments)) | options)


class FormulaPlan(Plan):
    """Any other operation, by the formulas that it evaluates. The planner keeps their steps."""

    def __init__(
        self, operation: Callable[..., Any], target: str | None, given: inspect.BoundArguments
    ) -> None:
        arrays = _arrays(given)
        if not arrays or given.arguments.get("inplace"):
            raise TypeError("a plan needs an array to work on, and must not change it")
        super().__init__(operation, operations.current_view(arrays[0]).storage.device, target)
        self._operation, self._kinds = operation, kinds_of(*parts_of(*arrays))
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
        self._check(self._kinds, kinds_of(*parts_of(*_arrays(given))))
        given.arguments = self._options | given.arguments
        return self._operation(*given.args, **given.kwargs)


def _arrays(given: inspect.BoundArguments) -> list[Any]:
    return _within([each for name, each in given.arguments.items() if name != "out"])


def _within(value: Any) -> list[Any]:
    """The arrays in an argument."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [array for each in items for array in _within(each)]
    return [value] * is_array(value)
