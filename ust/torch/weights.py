"""What `layer.weight` is once the weight is sparse: a dense tensor to whoever reads or writes it.

Products run on the stored values. Anything else gets a dense copy, and what it writes goes back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ust.formats.format import as_format
from ust.planner.candidates import Candidate

from . import operators, optimisers, uses
from .layouts import Layout
from .mirrors import Memory, Mirror
from .uses import Part

_ADDRESSES = ("data_ptr", "untyped_storage", "storage", "_typed_storage", "numpy", "__array__")


class Weight:
    """What the modules that share a sparse weight share, besides the parameter with its values."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._shown: Callable[[], SparseWeight | None] = lambda: None
        self.detached = weakref.WeakValueDictionary[int, SparseWeight | Memory]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Weight, (self.layout,)

    def over(self, values: torch.Tensor) -> SparseWeight:
        """The weight as a tensor: the same one, for as long as somebody keeps it."""
        shown = self._shown()
        if shown is None or shown.stored is not values or shown.kind != _kind(values):
            like = torch.empty(self.layout.shape, device="meta")
            shown = SparseWeight(self, values, like, Part(0, len(like)))
            shown._is_param = isinstance(values, torch.nn.Parameter)
            self._shown = weakref.ref(shown)
        return shown

    def adopt(self, values: torch.Tensor, kept: torch.Tensor) -> None:
        """Take a new pattern, and resize `values`, whose contents are then to be set."""
        old = self.layout
        if torch.equal(kept := kept.cpu(), old.kept()):
            return
        try:
            new = Layout.of(kept, Candidate(old.format, old.hints), old.flipped)
        except ValueError:  # such as n:m with too many entries
            new = Layout.of(kept, Candidate(as_format("csr", 2)), old.flipped)
        self.layout, values.grad = new, None
        with torch.inference_mode(False):
            optimisers.follow(values, old, new)
            if new.count != old.count:
                rebind(values, values.new_zeros(new.count))

    def write(self, values: torch.Tensor, dense: torch.Tensor) -> None:
        """Set the weight. The pattern changes only if something lies outside it."""
        inside = self.layout.gather(dense := dense.detach())
        if not dense.is_meta and inside.count_nonzero() < dense.count_nonzero():
            self.adopt(values, dense != 0)
            inside = self.layout.gather(dense)
        with torch.no_grad():
            values.copy_(inside)

    def part_with(self, values: torch.Tensor) -> None:
        """The weight gets other memory, so what was detached from it keeps these values."""
        if views := list(self.detached.values()):
            with torch.inference_mode(False):
                former, kept = Weight(self.layout), values.detach().clone()
            for view in views:
                view.weight, view.stored = former, kept
            self.detached.clear()


class _Gradient(Weight):
    """It has its weight's pattern, whatever is written to it."""

    def adopt(self, values: torch.Tensor, kept: torch.Tensor) -> None:
        pass


def rebind(parameter: torch.Tensor, data: torch.Tensor) -> None:
    """Give a parameter other memory, of any shape."""
    parameter.grad = None
    # Only a change of type makes autograd forget the old shape.
    parameter.data = data.new_empty(0, dtype=torch.complex128)
    parameter.data = data


def _kind(values: torch.Tensor) -> tuple[object, ...]:
    return values.dtype, values.device, values.requires_grad


class SparseWeight(torch.Tensor):
    """A weight, or a view of one. It has a shape and strides, but no memory of its own."""

    weight: Weight
    stored: torch.Tensor
    part: Part | None  # unless the view is some other one
    tracks: bool  # whether gradients reach the values
    kind: tuple[object, ...]
    _is_param: bool
    _mirror: Mirror  # once somebody has asked for its address

    @staticmethod
    def __new__(
        cls: type[SparseWeight],
        weight: Weight,
        stored: torch.Tensor,
        like: torch.Tensor,
        part: Part | None,
        tracks: bool = True,
    ) -> SparseWeight:
        self: Any = torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=stored.dtype,
            # On a real device, `other.data = weight` would take its null pointer, and crash.
            device=torch.device("meta"),
            dispatch_device=True,
            requires_grad=tracks and stored.requires_grad,
        )
        vars(self).update(
            weight=weight, stored=stored, part=part, tracks=tracks, kind=_kind(stored)
        )
        if not tracks:
            weight.detached[id(self)] = self
        return self

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        name, options = uses.name_of(function), options or {}
        if name in uses.METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options)
        if name == uses.ATTENTION:
            return uses.attention(*arguments, **options)
        product = uses.product_of(name, arguments, options)
        if product is not None and isinstance(self := product.weight, SparseWeight):
            layout, others = self.weight.layout, (type(product.x), type(product.bias))
            if self.part and cls not in others and not product.obstacle(layout.shape, self.part):
                return operators.multiply(layout, self._live(), self.part, product)
        if arguments and isinstance(self := arguments[0], SparseWeight):
            with suppress(_NeedsCopy):
                return self._without_copy(function, name, arguments[1:], options)
        if getattr(function, "__module__", None) == "torch.nn.init":
            with torch.no_grad():  # which they enter only after handing themselves over
                return _on_copies(function, arguments, options)
        return _on_copies(function, arguments, options)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        """Reached only by code that has switched `__torch_function__` off."""
        if function is torch.ops.prim.device.default:
            return arguments[0].kind[1]
        return _on_copies(function, arguments, options or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def _live(self) -> torch.Tensor:
        return self.stored if self.tracks else self.stored.detach()

    def _of(self, dense: torch.Tensor) -> torch.Tensor:
        """This view, of a copy of the whole weight."""
        return dense.as_strided(self.shape, self.stride(), self.storage_offset())

    def _is_placed_as(self, view: torch.Tensor, dense: torch.Tensor) -> bool:
        is_alias = torch._C._is_alias_of(view, dense)  # type: ignore[attr-defined]
        return is_alias and (view.shape, view.stride()) == (self.shape, self.stride())

    def _is_same_view(self, other: torch.Tensor) -> bool:
        shares = isinstance(other, SparseWeight) and other.stored is self.stored
        return shares and self.part is not None and self.part == getattr(other, "part", None)

    def _without_copy(
        self, function: Any, name: str, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        weight, stored, is_whole = self.weight, self.stored, getattr(self, "_is_param", False)
        match name:
            case "data" | "detach":
                return SparseWeight(weight, stored, self, self.part, tracks=False)
            case "data=" if self._is_same_view(arguments[0]):  # as after `weight.data *= 2`
                return None
            case "data=" if is_whole or self is weight._shown():
                if arguments[0].shape != self.shape:
                    raise RuntimeError(f"the weight's shape must stay {tuple(self.shape)}")
                given = arguments[0].clone()
                weight.part_with(stored)
                stored.data = stored.data.to(given)
                return weight.write(stored, given)
            case "grad":
                grad = stored.grad if is_whole else None
                return None if grad is None else _Gradient(weight.layout).over(grad)
            case "grad=" if is_whole:
                stored.grad = None if arguments[0] is None else weight.layout.gather(arguments[0])
                return None
            case "requires_grad_" | "requires_grad=" if is_whole:
                stored.requires_grad_(*arguments, **options)
                return weight.over(stored)
            case "requires_grad_" | "requires_grad=" | "register_hook" | "data=" | "grad=":
                raise RuntimeError(
                    f"`{name}` needs a tensor with memory of its own; apply it to the parameter "
                    "that holds the sparse weight's values, or to `weight.clone()`"
                )
            case _ if name in _ADDRESSES and not (name == "numpy" and self.requires_grad):
                self._mirror = Memory.of(weight, stored).mirror(self)
                return function(self._mirror, *arguments, **options)
            case "to" | "type_as" if _keeps(stored, function, arguments, options):
                return self
        is_matrix = len(weight.layout.shape) == 2
        parts = self.part.viewed(name, *arguments, **options) if self.part and is_matrix else None
        if parts is None:
            raise _NeedsCopy
        whole = torch.empty(weight.layout.shape, device="meta")
        views = [
            SparseWeight(weight, stored, part.of(whole), part, self.tracks)
            for part in (parts if isinstance(parts, list) else [parts])
        ]
        return tuple(views) if isinstance(parts, list) else views[0]


class _NeedsCopy(Exception):
    pass


def _keeps(values: torch.Tensor, cast: Any, arguments: Any, options: Mapping[str, Any]) -> bool:
    probe = values.new_empty(0)
    return "memory_format" not in options and cast(probe, *arguments, **options) is probe


def _on_copies(function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call a function on dense copies, as if they were the weights' own memory."""
    copies: dict[Weight, tuple[SparseWeight, torch.Tensor, int]] = {}
    given: list[tuple[torch.Tensor, SparseWeight]] = []
    records = torch.is_grad_enabled()

    def copied(view: SparseWeight) -> torch.Tensor:
        # An inference tensor would not count the writes to it.
        with torch.inference_mode(False), torch.set_grad_enabled(records):
            if view.weight not in copies:
                dense = operators.dense(view.weight.layout, view.stored)
                copies[view.weight] = view, dense, dense._version
            dense = copies[view.weight][1]
            given.append((view._of(dense if view.tracks else dense.detach()), view))
        return given[-1][0]

    def restored(result: torch.Tensor) -> torch.Tensor:
        """A view of a copy becomes a view of the weight, so that later writes are not lost."""
        for each, view in given:
            if result is each:
                return view
        for view, dense, _ in copies.values():
            if torch._C._is_alias_of(result, dense):  # type: ignore[attr-defined]
                if result.dtype != dense.dtype:
                    return Memory.of(view.weight, view.stored).mirror(result)
                return SparseWeight(view.weight, view.stored, result, None, result.requires_grad)
        return result

    writes_unseen = uses.writes_unseen(function, options)
    arguments, options = tree_map_only(SparseWeight, copied, (arguments, dict(options)))
    result = function(*arguments, **options)
    if not all(view._is_placed_as(each, copies[view.weight][1]) for each, view in given):
        raise RuntimeError(
            f"`{uses.name_of(function)}` would move or reshape a sparse weight; "
            "write to it with `copy_`, or `ust.torch.eject` the model first"
        )
    for view, dense, version in copies.values():
        tracked = (each.requires_grad for each, own in given if own.weight is view.weight)
        if dense._version != version and records and any(tracked):
            raise RuntimeError("to write to a weight that needs a gradient, use `torch.no_grad()`")
        if dense._version != version or writes_unseen:
            view.weight.write(view.stored, dense)
    return tree_map_only(torch.Tensor, restored, result)
