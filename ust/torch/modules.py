"""Modules with sparse weights.

Such a module keeps its identity, and gains a subclass of its own class. A weight's values are the
parameter `weight_values`, and `weight` is a property. State dicts are as they were before.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from . import operators
from .masks import Mask
from .mirrors import Marks, Memory, Original
from .traced import TracedWeight
from .uses import Part
from .weights import SparseWeight, Weight

SUFFIX = "_values"
# Kept since they are slow to make, and apart from the modules so that no copy includes them.
_last_shown: weakref.WeakKeyDictionary[nn.Module, dict[str, SparseWeight]]
_last_shown = weakref.WeakKeyDictionary()


class Held(NamedTuple):
    weight: Weight
    mask: Mask | None = None  # that the pattern has replaced


class Injected(nn.Module):
    _sparse_weights: dict[str, Held]

    def __reduce_ex__(self, protocol: Any) -> Any:
        base, names = type(self).__bases__[1], frozenset(self._sparse_weights)
        return _blank, (base, names), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setattr__(self, name: str, value: Any) -> None:
        """Another sparse weight is tied to, and anything else takes the place of this one."""
        if name not in vars(self).get("_sparse_weights", ()):
            super().__setattr__(name, value)
        elif isinstance(value, SparseWeight) and isinstance(value, nn.Parameter):
            self._sparse_weights[name] = self._sparse_weights[name]._replace(weight=value.weight)
            setattr(self, name + SUFFIX, value.stored)
        elif isinstance(value, nn.Parameter):
            remove(self, name, value)
        else:
            raise TypeError(f"`{name}` is a parameter, so it cannot be a {type(value).__name__}")

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """`torch.nn.utils.prune` starts with this, and would fail half way."""
        if name.endswith("_orig") and name.removesuffix("_orig") in held_by(self):
            raise TypeError(
                f"`{name.removesuffix('_orig')}` is sparse, so torch cannot put a hook on it; "
                "use `ust.torch.prune`, or `ust.torch.eject` the model first"
            )
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        formats = (f"{name}: {held.weight.layout.format}" for name, held in held_by(self).items())
        return ", ".join(filter(None, [super().extra_repr(), *formats]))

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        before = {}
        for name, held in self._sparse_weights.items():
            held.weight.layout.release()
            before[name] = (values := getattr(self, name + SUFFIX)), values.data
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, (values, data) in before.items():
            if getattr(self, name + SUFFIX) is not values:
                self._untie(name)
            elif (values.dtype, values.device) != (data.dtype, data.device):
                self._sparse_weights[name].weight.part_with(data)
        return self

    def _untie(self, name: str) -> Weight:
        """Values of its own need a pattern of its own, or another's could change under them."""
        weight, mask = self._sparse_weights[name]
        self._sparse_weights[name] = Held(own := Weight(weight.layout), mask)
        return own

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        names = {prefix + name + SUFFIX: name for name in self._sparse_weights if not keep_vars}
        masks: dict[str, torch.Tensor] = {}
        for key, value in own.items():
            if (name := names.get(key)) is None:
                destination[key] = value
                continue
            weight, mask = self._sparse_weights[name]
            values = getattr(self, name + SUFFIX)
            if mask is None:
                destination[prefix + name] = Memory.of(weight, values).mirror()
                continue
            destination[prefix + mask.original(name)] = Original.of(weight, values).mirror()
            for mask_key, dtype in zip(mask.keys(name), mask.types(values.dtype)):
                masks[prefix + mask_key] = Marks(weight, values, dtype).mirror()
        destination.update(masks)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        assigns = metadata.get("assign_to_params_buffers", False)
        for name in self._sparse_weights:
            key = prefix + name + SUFFIX
            try:
                if key not in state:
                    state[key] = self._taken(name, state, prefix, missing, assigns)
            except ValueError as error:
                errors.append(str(error))
                state[key] = getattr(self, name + SUFFIX)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    @torch.no_grad()
    def _taken(
        self, name: str, state: dict[str, Any], prefix: str, missing: list[str], assigns: bool
    ) -> torch.Tensor:
        """The values of a weight, whose keys leave the state dict. It may bring a new pattern."""
        (weight, mask), values = self._sparse_weights[name], getattr(self, name + SUFFIX)
        shape, is_masked = weight.layout.shape, mask is not None and prefix + name not in state
        keys = [mask.original(name), *mask.keys(name)] if mask and is_masked else [name]
        found = {key: state.pop(prefix + key) for key in keys if prefix + key in state}
        missing += [prefix + key for key in keys if key not in found]
        for key, tensor in found.items():
            if not isinstance(tensor, torch.Tensor) or tensor.shape != shape:
                given = getattr(tensor, "shape", type(tensor))
                raise ValueError(
                    f"size mismatch for {prefix}{key}: the checkpoint has {given}, "
                    f"but the model has {torch.Size(shape)}"
                )
        if not found:
            return values
        if assigns:  # the old parameter may be tied, so it must keep its size
            weight, values = self._untie(name), nn.Parameter(values.data, values.requires_grad)
            setattr(self, name + SUFFIX, values)
        dense = found[keys[0]] if keys[0] in found else weight.layout.scatter(values)
        if mask and is_masked:
            factor = mask.factor(name, found, weight.layout.kept().to(dense.device)).to(dense)
            dense = dense * factor
            weight.adopt(values, factor != 0)
        # Entries that happen to be zero stay entries when a model is given its own state.
        elif values.is_meta or not (dense != 0).cpu().equal(
            weight.layout.scatter(values != 0).cpu()
        ):
            weight.adopt(values, dense != 0)
        return weight.layout.gather(dense)


def _shown(name: str, module: Injected) -> Any:
    if name not in module._sparse_weights:
        raise AttributeError(name)  # which leads on to the module's parameters
    weight, values = module._sparse_weights[name].weight, getattr(module, name + SUFFIX)
    if torch.compiler.is_compiling():
        return TracedWeight(weight.layout, values, Part(0, weight.layout.shape[0]))
    shown = _last_shown.setdefault(module, {})[name] = weight.over(values)
    return shown


def _linear_forward(self: Any, input: torch.Tensor) -> torch.Tensor:
    """`nn.Linear.forward`, less the few microseconds that it takes to come through `weight`."""
    layout, found = self._sparse_weights["weight"].weight.layout, self._parameters
    values = found["weight_values"] if "weight_values" in found else self.weight_values  # noqa: SIM401
    bias = found["bias"] if "bias" in found else self.bias  # noqa: SIM401
    return operators.linear(layout, input, values, bias, layout.flipped)


@cache
def _subclass(base: Any, names: frozenset[str]) -> type[Injected]:
    def shown(name: str) -> property:
        return property(lambda module: _shown(name, module))

    members: dict[str, Any] = {name: shown(name) for name in names}
    if base.forward is nn.Linear.forward and "weight" in names:
        members["forward"] = _linear_forward
    # Libraries look classes up by these two names.
    return type(base.__name__, (Injected, base), members | {"__module__": base.__module__})


def _blank(base: Any, names: frozenset[str]) -> Injected:
    return object.__new__(_subclass(base, names))


def held_by(module: nn.Module) -> dict[str, Held]:
    return vars(module).get("_sparse_weights", {})


def install(module: nn.Module, name: str, held: Held, values: nn.Parameter) -> None:
    """Put a sparse weight in the place of a plain parameter."""
    _rename(module, name, name + SUFFIX, values)
    _hold(module, held_by(module) | {name: held})


def remove(module: nn.Module, name: str, dense: nn.Parameter) -> None:
    """Put a plain parameter in the place of a sparse weight."""
    _rename(module, name + SUFFIX, name, dense)
    _hold(module, {other: held for other, held in held_by(module).items() if other != name})


def _rename(module: nn.Module, old: str, new: str, parameter: nn.Parameter) -> None:
    """The parameters keep their order, which optimisers' state dicts count on."""
    before = list(module._parameters.items())
    module._parameters.clear()
    module._parameters.update(
        (new, parameter) if name == old else (name, each) for name, each in before
    )


def _hold(module: nn.Module, weights: dict[str, Held]) -> None:
    _last_shown.pop(module, None)
    own: Any = type(module)
    base = own.__bases__[1] if own.__bases__[0] is Injected else own
    vars(module)["_sparse_weights"] = weights
    if issubclass(base, Injected):  # somebody has put a class of their own on top
        return
    module.__class__ = _subclass(base, frozenset(weights)) if weights else base
    if not weights:
        del vars(module)["_sparse_weights"]
