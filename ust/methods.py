"""The operations that are operators and methods, and other libraries' protocols to reach them."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NoReturn

import numpy as np

import ust

from .interop import is_spmatrix

# NumPy's and SciPy's names for what has another one here.
_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "absolute": "abs",
    "fabs": "abs",
    "conjugate": "conj",
    "expit": "sigmoid",
    "amax": "max",
    "amin": "min",
    "around": "round",
}
_KEYWORDS = {"a_min": "min", "a_max": "max", "newshape": "shape"}
_UNRELATED = ("load", "save", "asarray")  # to NumPy's functions of these names
_TORCH_PRODUCTS = ("matmul", "mm", "mv", "_sparse_mm")
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}
# NumPy's own code for these reads attributes and calls methods, and never makes an array.
_INSPECTING = (np.shape, np.ndim, np.iscomplexobj, np.isrealobj, np.result_type, np.transpose)
# What to write for the members of SciPy's and torch's arrays that a tensor lacks.
_REMEDIES = {
    **{f"to{name}": f'A.convert("{name}")' for name in ("csr", "csc", "coo", "dia")},
    **dict.fromkeys(["tobsr", "asformat"], "A.convert(format)"),
    **dict.fromkeys(["sum_duplicates", "sort_indices", "coalesce"], "A = A.convert(format)"),
    **dict.fromkeys(["tolil", "todok", "setdiag", "argmax", "argmin"], "A.to_scipy() first"),
    **dict.fromkeys(["todense", "numpy"], "A.to_numpy()"),
    "to_dense": "A.to_torch().to_dense()",
    "data": "A.val",
    "indptr": "A.pos(1)",
    "size": "A.nnz for the number of entries, or A.shape",
}


def _method(name: str) -> Callable[..., Any]:
    """`ust`'s function of that name, which cannot be imported before the tensor is defined."""

    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(ust, name)(self, *arguments, **options)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"See `ust.{name}`."
    method.forwards = True  # type: ignore[attr-defined]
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
    return getattr(ust, name) if name in ust.__all__ and name not in _UNRELATED else None


def _lacking(function: str) -> TypeError:
    return TypeError(
        f"ust has no implementation of {function}; pass A.to_numpy() for a dense array, "
        "or use scipy.sparse on A.to_scipy()"
    )


def _dot(a: Any, b: Any, out: Any = None) -> Any:
    """As in NumPy, which pairs every matrix of one batch with every matrix of the other."""
    left, right = np.ndim(a), np.ndim(b)
    if not left or not right:
        return ust.multiply(a, b, out)
    if left < 2 or right < 3:
        return ust.matmul(a, b, out)
    *rows, inner = range(left)
    *batches, column = range(left, left + right - 1)
    return ust.einsum(a, [*rows, inner], b, [*batches, inner, column], out=out)


class Operators:
    """What tensors and traced values have in common."""

    __slots__ = ()

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__ = _operator("multiply")[0]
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

    multiply, maximum, minimum = map(_method, ["multiply", "maximum", "minimum"])
    any, all, round, __round__ = map(_method, ["any", "all", "round", "round"])
    sum, mean, max, min, softmax = map(_method, ["sum", "mean", "max", "min", "softmax"])
    abs, sign, sqrt, rsqrt, square = map(_method, ["abs", "sign", "sqrt", "rsqrt", "square"])
    exp, expm1, log, log1p = map(_method, ["exp", "expm1", "log", "log1p"])
    sin, cos, tan, sinh, cosh, tanh = map(_method, ["sin", "cos", "tan", "sinh", "cosh", "tanh"])
    arcsin, arctan, arcsinh, arctanh = map(_method, ["asin", "atan", "asinh", "atanh"])
    floor, ceil, trunc, rint, clip = map(_method, ["floor", "ceil", "trunc", "rint", "clip"])
    relu, sigmoid, conj, conjugate = map(_method, ["relu", "sigmoid", "conj", "conj"])
    astype, tril, triu = map(_method, ["astype", "tril", "triu"])
    real, imag = property(_method("real")), property(_method("imag"))

    dot = _dot

    def power(self: Any, exponent: Any, *arguments: Any, **options: Any) -> Any:
        """`self ** exponent`, except that absent entries skip a negative power, as in SciPy."""
        if isinstance(exponent, Real) and exponent < 0:
            return ust.functions.of_entries(self, lambda x: x**exponent, *arguments, **options)
        return ust.power(self, exponent, *arguments, **options)

    def __rmul__(self, other: Any) -> Any:
        if is_spmatrix(other):
            raise TypeError(
                f"`*` after a {type(other).__name__} is a matrix product in SciPy, but elementwise "
                "in ust; write `@` or `ust.multiply`"
            )
        return ust.multiply(other, self) if ust.tracing.is_operand(other) else NotImplemented

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"], *_ = options["out"]
        if method == "reduce" and ufunc.__name__ in _REDUCTIONS:
            return _public(_REDUCTIONS[ufunc.__name__])(*inputs, **{"axis": 0} | options)
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if (ours := _public(name)) is None:
            raise _lacking(name)
        return ours(*inputs, **options)

    def __array_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]
    ) -> Any:
        if function in _INSPECTING:
            return function.__wrapped__(*arguments, **options)
        if function is np.where and len(arguments) == 1:
            return ust.nonzero(*arguments)
        name = f"{function.__module__}.{function.__name__}"
        own: dict[Any, Any] = {np.copy: Algebra.copy, np.dot: _dot}
        if (ours := own.get(function) or _public(name.removeprefix("numpy."))) is None:
            raise _lacking(name)
        return ours(*arguments, **{_KEYWORDS.get(key, key): options[key] for key in options})


class Algebra(Operators):
    """What only a tensor can do."""

    __slots__ = ()

    eliminate_zeros, count_nonzero = map(_method, ["eliminate_zeros", "count_nonzero"])
    nonzero, trace = map(_method, ["nonzero", "trace"])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """After a TypeError, torch's operators go on to try the reflections of ours."""
        if function.__name__ in _TORCH_PRODUCTS and len(args) == 2 and not kwargs:
            return ust.matmul(*args)
        raise TypeError(
            f"torch's {function.__name__} does not take a ust.Tensor; use operators and ust's "
            "functions, or pass ust.torch.wrap(A) or A.to_torch()"
        )

    @property
    def _data(self) -> NoReturn:
        """`numpy.ma` asks for this before it takes a tensor for one element of an object array."""
        raise TypeError(
            "a masked array cannot be combined with a tensor; pass `array.filled(0)`, "
            "or `A.to_numpy()`"
        )

    def __dir__(self) -> list[str]:
        """Without the members that only raise."""
        return [name for name in super().__dir__() if name not in (*_REMEDIES, "_data")]

    def __getitem__(self: Any, key: Any) -> Any:
        """A copy, by NumPy's rules. Single entries, and those at listed points, come back dense."""
        return ust.indexing.index(self, key)

    def __bool__(self: Any) -> bool:
        if any(extent != 1 for extent in self.shape):
            raise ValueError(
                f"the truth of a tensor of shape {self.shape} is ambiguous; "
                "test `A.any()`, or `(A != B).any()` to compare two. For SciPy's own functions, "
                "pass `A.to_scipy()`"
            )
        return bool(self.to_numpy())

    @property
    def nnz(self: Any) -> int:
        """The number of entries, as in SciPy: stored zeros count, and padding does not."""
        return ust.structure.count_entries(self)

    def copy(self: Any) -> Any:
        """A tensor in the same format, which no change to this one reaches."""
        return ust.astype(self, self.dtype)

    def toarray(self: Any) -> Any:
        """SciPy's name for `to_numpy`."""
        return self.to_numpy()

    def diagonal(self, k: int = 0) -> Any:
        """See `ust.diagonal`."""
        return ust.diagonal(self, k)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """See `ust.reshape`."""
        return ust.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def map(
        self: Any,
        function: Callable[..., Any],
        *,
        coordinates: bool = False,
        inplace: bool = False,
        format: Any = None,
    ) -> Any:
        """`function(value)` for each entry, or with `coordinates`, `function(value, i, j, ...)`.

        The function is traced and compiled, so it uses operators and `ust`'s functions.
        """
        return ust.structure.map_values(self, function, coordinates, inplace, format)

    # With these, `scipy.sparse.linalg` takes a tensor as a linear operator.

    def matvec(self, x: Any) -> Any:
        """`self @ x`."""
        return self @ x

    def rmatvec(self: Any, x: Any) -> Any:
        """The conjugate transpose times `x`."""
        return (self.T @ x.conj()).conj() if self.dtype.kind == "c" else self.T @ x

    matmat, rmatmat = matvec, rmatvec


def _missing(name: str) -> property:
    """Not a `__getattr__`, which would slow down the reading of every other attribute."""

    def refuse(self: Any) -> NoReturn:
        raise AttributeError(f"a ust.Tensor has no {name}; write {_REMEDIES[name]}")

    return property(refuse)


for _name in _REMEDIES:
    setattr(Algebra, _name, _missing(_name))
