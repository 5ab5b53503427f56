"""A tensor that torch takes for one of its own CSR matrices, but whose products run on ust."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..creation import asarray
from ..gradients.carriers import as_torch
from ..interop import View
from ..interop.torch_dense import torch_type
from ..tensor import Tensor
from ..uncompiled import uncompiled
from .equivalents import EQUIVALENTS, Function, named
from .shortcuts import SHORTCUTS
from .structures import Structure, as_csr, built

Options = Mapping[str, Any] | None

_METADATA = frozenset(
    function
    for name in ("size", "shape", "dim", "ndim", "numel", "dtype", "device", "is_cuda", "is_sparse")
    for function in named(name)
)
_CONSTRUCTOR = torch.ops.aten.sparse_compressed_tensor.comp_plain_value_size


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
    return Wrapped(tensor, matrix if _is_torch_csr(matrix) else None)


def _is_torch_csr(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout == torch.sparse_csr and value.ndim == 2


class Wrapped(torch.Tensor):
    """It has no memory of its own. `tensor` is the `ust.Tensor` that it stands for."""

    tensor: Tensor
    _source: torch.Tensor | None  # if it is torch's own CSR tensor, which can be changed in place

    layout, is_sparse_csr = torch.sparse_csr, True

    def __new__(cls, tensor: Tensor, source: torch.Tensor | None = None) -> Wrapped:
        dtype, device = torch_type(tensor.dtype), torch.device(tensor.device)
        self = cls._make_wrapper_subclass(cls, tensor.shape, dtype=dtype, device=device)
        self.tensor, self._source = tensor, source
        return self

    def _plain(self) -> torch.Tensor:
        return as_csr(self.tensor).to_torch() if self._source is None else self._source

    @uncompiled
    def _indices_of(self, name: str) -> Indices:
        view = as_csr(self.tensor)._current().bare()
        return Indices(getattr(Structure.of(view), name), view)

    def crow_indices(self) -> torch.Tensor:
        return self._indices_of("pos")

    def col_indices(self) -> torch.Tensor:
        return self._indices_of("crd")

    @uncompiled
    def values(self) -> torch.Tensor:
        return as_torch(as_csr(self.tensor))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ust.torch.wrap({self.tensor!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrap, (self.tensor,)

    __deepcopy__ = None  # type: ignore[assignment]

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, function: Function, types: Any, arguments: Sequence[Any] = (), options: Options = None
    ) -> Any:
        options = options or {}
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options)
        if function not in EQUIVALENTS or "out" in options:
            return _by_torch(function, arguments, options)
        arguments, options = _mapped(Wrapped, lambda each: each.tensor, (arguments, options))
        result = EQUIVALENTS[function](*arguments, **options)
        if not isinstance(result, Tensor):
            return result
        return Wrapped(result) if result.ndim == 2 else result.to_torch()

    @classmethod
    @uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Function, types: Any, arguments: Sequence[Any] = (), options: Options = None
    ) -> Any:
        if function is torch.ops.aten.detach.default:  # autograd does this to what it saves
            return Wrapped(arguments[0].tensor.detach())
        return _by_torch(function, arguments, options or {})


def _by_torch(function: Function, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """An operation on ordinary CSR tensors. One that it returns is wrapped in turn."""
    name = getattr(function, "__name__", "")
    writes = name.startswith("__set") or (name.endswith("_") and not name.endswith("__"))
    for target in (options.get("out"), arguments[0] if writes else None):
        if isinstance(target, Wrapped) and target._source is None:
            raise TypeError(
                f"`{name}` would change a copy of the wrapped matrix; "
                "wrap `A.with_values(values)`, and change the values"
            )
    wrappers: dict[int, Wrapped] = {}

    def unwrapped(wrapper: Wrapped) -> torch.Tensor:
        wrappers[id(plain := wrapper._plain())] = wrapper
        return plain

    arguments, options = _mapped(Wrapped, unwrapped, (arguments, options))
    result = function(*arguments, **options)
    if id(result) in wrappers:
        return wrappers[id(result)]
    return wrap(result) if _is_torch_csr(result) else result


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

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, function: Function, types: Any, arguments: Sequence[Any] = (), options: Options = None
    ) -> Any:
        if function in _METADATA:
            return function(arguments[0]._plain, *arguments[1:], **options or {})
        sources = []

        def unwrapped(indices: Indices) -> torch.Tensor:
            sources.append(indices._source)
            return indices._plain

        def followed(tensor: torch.Tensor) -> torch.Tensor:
            is_index = tensor.dtype in (torch.int32, torch.int64) and tensor.layout == torch.strided
            return Indices(tensor, sources[0]) if is_index else tensor

        arguments = _mapped(Indices, unwrapped, arguments)
        options = _mapped(Indices, unwrapped, options) if options else {}
        if function is _CONSTRUCTOR and options["layout"] == torch.sparse_csr:
            if len(arguments[-1]) == 2:
                return Wrapped(built(sources[0], *arguments))
        result = SHORTCUTS[function](*arguments, **options) if function in SHORTCUTS else None
        result = function(*arguments, **options) if result is None else result
        return _mapped(torch.Tensor, followed, result)

    # torch's constructors look for no `__torch_function__`.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def _mapped(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Each `kind` in some arguments or results. torch's `tree_map` would take ten times as long."""
    if type(value) is kind:
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(kind, function, each) for each in value])
    if type(value) is dict:
        return {key: _mapped(kind, function, each) for key, each in value.items()}
    return value
