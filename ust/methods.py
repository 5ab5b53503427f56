"""The operations that are operators and methods, and NumPy's protocols for reaching them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import ust

# NumPy's and SciPy's names for what has another one here.
_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "absolute": "abs",
    "fabs": "abs",
    "conjugate": "conj",
    "expit": "sigmoid",
    "amax": "max",
    "amin": "min",
}
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}
# NumPy's own code for these reads attributes and calls methods, and never makes an array.
_INSPECTING = (np.shape, np.ndim, np.iscomplexobj, np.isrealobj, np.result_type, np.transpose)


def _method(name: str) -> Callable[..., Any]:
    """`ust`'s function of that name, which cannot be imported before the tensor is defined."""

    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(ust, name)(self, *arguments, **options)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"See `ust.{name}`."
    return method


def _operator(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """With its reflection. Each leaves to the other operand what is no array and no number."""

    def forward(self: Any, other: Any) -> Any:
        return getattr(ust, name)(self, other) if ust.tracing.is_operand(other) else NotImplemented

    def reflected(self: Any, other: Any) -> Any:
        return getattr(ust, name)(other, self) if ust.tracing.is_operand(other) else NotImplemented

    return forward, reflected


def _public(name: str) -> Any:
    name = _ALIASES.get(name, name)
    return getattr(ust, name) if name in ust.__all__ and name not in ("load", "save") else None


class Operators:
    """What tensors and traced values have in common."""

    __slots__ = ()

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __matmul__, __rmatmul__ = _operator("matmul")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __pow__, __rpow__ = _operator("power")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less")
    __le__, __ge__ = _operator("less_equal")
    __eq__, __ne__ = _operator("equal")[0], _operator("not_equal")[0]
    __hash__ = object.__hash__  # by identity, as in torch
    __neg__, __pos__, __abs__, __invert__ = map(_method, ["negative", "positive", "abs", "invert"])

    multiply, power, maximum, minimum = map(_method, ["multiply", "power", "maximum", "minimum"])
    sum, mean, max, min, softmax = map(_method, ["sum", "mean", "max", "min", "softmax"])
    abs, sign, sqrt, rsqrt, square = map(_method, ["abs", "sign", "sqrt", "rsqrt", "square"])
    exp, expm1, log, log1p = map(_method, ["exp", "expm1", "log", "log1p"])
    sin, cos, tan, sinh, cosh, tanh = map(_method, ["sin", "cos", "tan", "sinh", "cosh", "tanh"])
    arcsin, arctan, arcsinh, arctanh = map(_method, ["asin", "atan", "asinh", "atanh"])
    floor, ceil, trunc, rint, clip = map(_method, ["floor", "ceil", "trunc", "rint", "clip"])
    relu, sigmoid, conj, conjugate = map(_method, ["relu", "sigmoid", "conj", "conj"])
    astype, tril, triu = map(_method, ["astype", "tril", "triu"])
    real, imag = property(_method("real")), property(_method("imag"))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"], *_ = options["out"]
        if method == "reduce" and ufunc.__name__ in _REDUCTIONS:
            return _public(_REDUCTIONS[ufunc.__name__])(*inputs, **{"axis": 0} | options)
        function = _public(ufunc.__name__) if method == "__call__" else None
        return NotImplemented if function is None else function(*inputs, **options)

    def __array_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]
    ) -> Any:
        if function in _INSPECTING:
            return function.__wrapped__(*arguments, **options)
        ours = _public(function.__name__) if function.__module__ == "numpy" else None
        return NotImplemented if ours is None else ours(*arguments, **options)


class Algebra(Operators):
    """What only a tensor can do."""

    __slots__ = ()
    __array_ufunc__ = None  # type: ignore[assignment]
