"""Changing many modules of a model, all or none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import nn

from .modules import held_by


def settle(model: nn.Module) -> None:
    """Stop encoders from nesting their input, which only layers with dense weights accept."""
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder):
            state = vars(encoder)
            nests = state.pop("_nests_when_dense", state.get("use_nested_tensor"))
            if nests and any(map(held_by, encoder.modules())):
                state.update(use_nested_tensor=False, _nests_when_dense=True)
            elif nests:
                state.update(use_nested_tensor=True)


@contextmanager
def transaction(model: nn.Module) -> Iterator[None]:
    """If the body raises, every module gets back its class and attributes."""
    before = [
        (module, type(module), dict(vars(module)), _tables(module)) for module in model.modules()
    ]
    try:
        yield
        settle(model)
    except BaseException:
        for module, kind, attributes, tables in before:
            object.__setattr__(module, "__class__", kind)
            vars(module).clear()
            vars(module).update(attributes)
            for table, contents in tables:
                table.clear()
                table.update(contents)
        raise


def _tables(module: nn.Module) -> list[tuple[Any, Any]]:
    tables = module._parameters, module._buffers, module._modules, module._forward_pre_hooks
    return [(table, copy(table)) for table in tables]
