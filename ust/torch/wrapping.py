"""A tensor that torch takes for one of its own CSR matrices, but whose products run on ust."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ust.formats.format import as_format

from ..creation import asarray
from ..gradients.carriers import as_torch
from ..interop import View
from ..interop.torch_dense import torch_type
from ..operations import matmul
from ..sums import Sum
from ..tensor import Tensor
from .structures import Structure, built

Function = Callable[..., Any]
Options = Mapping[str, Any] | None


def wrap(matrix: Any) -> Wrapped:
    """A torch tensor over any sparse matrix, shared, that PyTorch Geometric takes as an adjacency.

    Its products run on ust. For anything else, it is a CSR tensor.
    """
    if isinstance(matrix, Wrapped):
        return matrix
    tensor = asarray(matrix)
    if tensor.ndim != 2:
        raise ValueError(f"wrap takes a matrix, not a tensor of shape {tensor.shape}")
    if tensor.format.is_strided:
        raise TypeError('wrap takes a sparse matrix; make one with `ust.asarray(matrix, "csr")`')
    return Wrapped(tensor, matrix if _is_csr(matrix) else None)


def _is_csr(value: Any) -> bool:
    return type(value) in _PLAIN and value.layout == torch.sparse_csr and value.values().ndim == 1


class Wrapped(torch.Tensor):
    """It has no memory of its own. `tensor` is the `ust.Tensor` that it stands for."""

    tensor: Tensor
    _source: torch.Tensor | None

    layout, is_sparse_csr = torch.sparse_csr, True

    def __new__(cls, tensor: Tensor, source: torch.Tensor | None = None) -> Wrapped:
        dtype, device = torch_type(tensor.dtype), torch.device(tensor.device)
        self = cls._make_wrapper_subclass(cls, tensor.shape, dtype=dtype, device=device)
        self.tensor, self._source = tensor, source
        return self

    def _csr(self) -> Tensor:
        own = self.tensor
        is_csr = not isinstance(own, Sum) and own.format.canonical == as_format("csr", 2)
        return own if is_csr else own.convert("csr")

    def _plain(self) -> torch.Tensor:
        return self._csr().to_torch() if self._source is None else self._source

    def _indices_of(self, name: str) -> Indices:
        view = self._csr()._current().bare()
        return Indices(getattr(Structure.of(view), name), view)

    def crow_indices(self) -> torch.Tensor:
        return self._indices_of("pos")

    def col_indices(self) -> torch.Tensor:
        return self._indices_of("crd")

    def values(self) -> torch.Tensor:
        return as_torch(self._csr())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ust.torch.wrap({self.tensor!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrap, (self.tensor,)

    __deepcopy__ = None  # type: ignore[assignment]

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, arguments: Sequence[Any] = (), options: Options = None
    ) -> Any:
        options = options or {}
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options)
        if (ours := _OURS.get(function)) is not None and options.get("out") is None:
            return ours(*arguments, **options)
        return _by_torch(function, arguments, options)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Function, types: Any, arguments: Sequence[Any] = (), options: Options = None
    ) -> Any:
        if function is torch.ops.aten.detach.default:  # autograd does this to what it saves
            return Wrapped(arguments[0].tensor.detach())
        return _by_torch(function, arguments, options or {})


def _by_torch(function: Function, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """An operation on ordinary CSR tensors. Those that it returns are wrapped in turn."""
    name = getattr(function, "__name__", "")
    writes = name.startswith("__set") or (name.endswith("_") and not name.endswith("__"))
    for target in (options.get("out"), arguments[0] if writes else None):
        if isinstance(target, Wrapped) and target._source is None:
            raise TypeError(
                f"`{name}` would change a copy of the wrapped matrix; change its `values()`, or "
                "wrap `A.with_values(values)`"
            )
    wrappers: dict[int, Wrapped] = {}

    def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, Wrapped):
            return tensor
        wrappers[id(plain := tensor._plain())] = tensor
        return plain

    arguments, options = _mapped(unwrapped, (arguments, options))
    result = function(*arguments, **options)
    if id(result) in wrappers:
        return wrappers[id(result)]
    return wrap(result) if _is_csr(result) else result


def _product(input: Any, other: Any) -> Any:
    a, b = (each.tensor if isinstance(each, Wrapped) else each for each in (input, other))
    result = matmul(a, b)
    if not isinstance(result, Tensor):
        return result
    return Wrapped(result) if result.ndim == 2 else result.to_torch()


def _reduced(a: Any, b: Any, reduce: str = "sum") -> Any:
    """`torch.sparse.mm`. A row without entries gives zeros."""
    if reduce == "sum":
        return _product(a, b)
    if reduce not in ("mean", "max", "min", "amax", "amin"):
        raise ValueError(f'reduce is "sum", "mean", "amax" or "amin", not {reduce!r}')
    csr = wrap(a)._csr()
    lengths = Structure.of(csr._current()).lengths[:, None]
    if reduce == "mean":
        return _product(a, b) / lengths.clamp(min=1)
    return matmul(csr, b, semiring=f"{reduce[-3:]}_times").masked_fill(lengths == 0, 0)


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _product(mat1, mat2)
    product = product if alpha == 1 else product * alpha
    return torch.add(product, input, alpha=beta) if beta else product


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = _product(input, weight.t())
    return product if bias is None else product + bias


def _transposed(input: Wrapped, dim0: int = 0, dim1: int = 1) -> Wrapped:
    return input if range(2)[dim0] == range(2)[dim1] else Wrapped(input.tensor.T)


def _named(name: str) -> list[Function]:
    """torch's function, method or getter of that name."""
    found = [vars(owner).get(name) for owner in (torch, torch._C.TensorBase)]
    return [each if callable(each) else each.__get__ for each in found if each is not None]


_PLAIN = torch.Tensor, torch.nn.Parameter
_METADATA = frozenset(
    function
    for name in ("size", "shape", "dim", "ndim", "numel", "dtype", "device", "is_cuda", "is_sparse")
    for function in _named(name)
)
_BY_NAME: dict[str, Function] = {
    "matmul": _product,
    "mm": lambda input, mat2: _product(input, mat2),
    "mv": lambda input, vec: _product(input, vec),
    "addmm": _addmm,
    "t": _transposed,
    "T": _transposed,
    "mT": _transposed,
    "transpose": _transposed,
    "requires_grad": lambda input: input.tensor.requires_grad,
}
_OURS: dict[Function, Function] = {
    **{function: ours for name, ours in _BY_NAME.items() for function in _named(name)},
    torch._C._sparse._sparse_addmm: _addmm,  # type: ignore[attr-defined]
    torch._C._sparse._sparse_mm: _reduced,  # type: ignore[attr-defined]
    torch.nn.functional.linear: _linear,
}


class Indices(torch.Tensor):
    """A wrapped matrix's indices, or integers computed from them.

    Graph libraries normalise an adjacency by computing with its indices and then calling
    `torch.sparse_csr_tensor`, which gives a wrapped matrix when it is handed these.
    """

    _plain: torch.Tensor
    _source: View

    def __new__(cls, plain: torch.Tensor, source: View) -> Indices:
        self = cls._make_subclass(cls, plain)
        self._plain, self._source = plain, source
        return self

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, arguments: Sequence[Any] = (), options: Options = None
    ) -> Any:
        sources = []

        def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, Indices):
                return tensor
            sources.append(tensor._source)
            return tensor._plain

        def followed(tensor: torch.Tensor) -> torch.Tensor:
            is_index = tensor.dtype in _INDEX_TYPES and tensor.layout == torch.strided
            return Indices(tensor, sources[0]) if is_index else tensor

        arguments, named = _mapped(unwrapped, arguments), _mapped(unwrapped, options or {})
        if function is _CONSTRUCTOR and named["layout"] == torch.sparse_csr:
            if len(arguments[-1]) == 2:
                return Wrapped(built(sources[0], *arguments))
        return _mapped(followed, function(*arguments, **named))

    # torch's constructors look for no `__torch_function__`.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


_INDEX_TYPES = torch.int32, torch.int64
_CONSTRUCTOR = torch.ops.aten.sparse_compressed_tensor.comp_plain_value_size


def _mapped(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Each tensor in some arguments or results. torch's `tree_map` would take ten times as long."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    return value
