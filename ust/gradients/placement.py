"""Gradients of a formula that moves its entries, found by moving their numbers too."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ust.codegen.expression import Access
from ust.formats.dtypes import INT64
from ust.formats.format import as_format
from ust.planner.formulas.derivation import Names
from ust.planner.formulas.formula import Formula

from .. import evaluation
from . import copied
from .carriers import as_torch, carrying


def evaluate(formula: Formula, operands: Mapping[str, Any]) -> Any:
    placement, indices, name = formula.placement, formula.indices, Names.beside(formula).result
    assert placement is not None
    before, after = (as_format("coo", len(each)) for each in (indices, placement.shape))
    entries = evaluation.evaluate(replace(formula, placement=None, format=before), operands)
    values = as_torch(entries)
    numbers = carrying(entries._current(), torch.arange(len(values), device=values.device))
    moving = Formula(Access(name, indices), indices, INT64, after, placement=placement)
    with torch.no_grad():
        moved = evaluation.evaluate(moving, {**operands, name: numbers})
    listed = moved.with_values(values[as_torch(moved)])
    return copied(listed, formula.dtype, partial(evaluation.evaluate, formula, operands))
