"""Keeping optimisers right when a weight's pattern changes, or its parameter is replaced."""

import gc
import warnings
import weakref
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .layouts import Layout

# Whether each one's state is from its own steps. A loaded one is for the loaded patterns already.
_has_stepped: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()


def _note_step(optimiser: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if optimiser not in _has_stepped:
        optimiser.register_load_state_dict_post_hook(_note_load)
    _has_stepped[optimiser] = True


def _note_load(optimiser: Optimizer) -> None:
    _has_stepped[optimiser] = False


def watch() -> None:
    register_optimizer_step_post_hook(_note_step)


def follow(values: torch.Tensor, old: Layout, new: Layout) -> None:
    """Entries that stay keep their state, and new ones start from zero."""
    for optimiser, has_stepped in list(_has_stepped.items()):
        state = optimiser.state.get(values, {}) if has_stepped else {}
        for name, each in state.items():
            if isinstance(each, torch.Tensor) and each.shape == (old.count,):
                state[name] = new.gather(old.scatter(each))


def warn_of_optimisers(replaced: Sequence[weakref.ref[torch.Tensor]]) -> None:
    """One that was made earlier would silently train the old parameters."""
    living = {id(parameter) for each in replaced if (parameter := each()) is not None}
    objects = gc.get_objects() if living else ()
    optimisers = (each for each in objects if issubclass(type(each), Optimizer))
    groups = (group for each in optimisers for group in getattr(each, "param_groups", ()))
    if any(id(parameter) in living for group in groups for parameter in group["params"]):
        warnings.warn(
            "an optimiser holds weights that the model no longer uses; make a new one from "
            "`model.parameters()`",
            stacklevel=3,
        )
