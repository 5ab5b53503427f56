"""A model with sparse weights as one safetensors file. docs/pytorch.md has the layout.

Whatever a release has written here, every later one must read.
"""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from ..files.replacement import replacing
from . import arrangement, layouts, masks, optimisers, transactions
from .layouts import Layout

VERSION = 1
_METADATA = "ust"
_INDICES = ":"  # between a weight's name and that of one of its index arrays


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the model's state, with each sparse weight as it is stored."""
    tensors: dict[str, torch.Tensor] = {}
    header: dict[str, Any] = {"version": VERSION, "weights": {}, "tied": {}}
    firsts: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"`{name}` is a {type(tensor).__name__}, which safetensors cannot hold")
        if (first := firsts.setdefault(id(tensor), name)) != name:
            header["tied"][name] = first
        else:  # a copy, since safetensors refuses tensors that share memory
            tensors[name] = tensor.detach().to(
                "cpu", memory_format=torch.contiguous_format, copy=True
            )
    for name, layout in arrangement.layouts_of(model).items():
        header["weights"][name], arrays = layout.flatten()
        tensors |= {
            name + _INDICES + key: torch.from_numpy(each.copy()) for key, each in arrays.items()
        }
    with replacing(Path(path)) as file:
        file.write(safetensors.torch.save(tensors, {_METADATA: json.dumps(header)}))


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Give a model of the same architecture the saved state and formats, without measuring.

    If the file does not fit, the model is as it was.
    """
    with torch.inference_mode(False), torch.no_grad():
        state, sparse = _read(Path(path))
        with transactions.transaction(model):
            replaced = arrangement.arrange(model, sparse)
            _match_masks(model, state)
            _check_fit(model.state_dict(keep_vars=True), state)
            model.load_state_dict(state)
    optimisers.warn_of_optimisers(replaced)


def _read(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Layout]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_METADATA])
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if (version := header["version"]) <= VERSION:
            sparse = {}
            for name, described in header["weights"].items():
                keys = [key for key in state if key.startswith(name + _INDICES)]
                # Copies, since the file is mapped, and kernels trust what has been validated.
                arrays = {
                    key.rpartition(_INDICES)[2]: state.pop(key).numpy().copy() for key in keys
                }
                sparse[name] = layouts.unflatten(described, arrays)
            return state | {name: state[first] for name, first in header["tied"].items()}, sparse
    except (
        safetensors.SafetensorError,
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{path} is not a file from `ust.torch.save`: {error!r}") from None
    raise ValueError(
        f"{path} has version {version}, but this release of ust reads up to version {VERSION}; "
        "upgrade ust"
    )


def _match_masks(model: nn.Module, state: dict[str, torch.Tensor]) -> None:
    """Give dense weights the masks from `torch.nn.utils.prune` that they were saved with."""
    for path, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            key = f"{path}.{name}".lstrip(".")
            if key not in state and {f"{key}_orig", f"{key}_mask"} <= state.keys():
                masks.Pruned().apply(module, name, torch.ones_like(parameter))


def _check_fit(own: dict[str, torch.Tensor], saved: dict[str, torch.Tensor]) -> None:
    """torch would find out only after it had overwritten some tensors."""
    for name in sorted(own.keys() | saved.keys()):
        ours, theirs = (
            f"shape {tuple(each[name].shape)}" if name in each else "nothing"
            for each in (own, saved)
        )
        if ours != theirs:
            raise ValueError(f"for `{name}`, the model has {ours}, but the file has {theirs}")
