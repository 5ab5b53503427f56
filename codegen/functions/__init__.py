"""Operators that a target lacks, defined by simpler ones.

A definition is an expression whose parts are shared, so whatever walks one must visit each object
once, and never hash or compare it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ust.formats.dtypes import DType

from ..kernel.algebra import broadcast
from ..kernel.nodes import Expr, Type, Var
from ..kernel.operators import OPERATORS
from . import angles, arithmetic, complexes, exponentials
from .notation import Definitions

# What no target has, by operator and kind of type.
PORTABLE: Definitions = arithmetic.DEFINITIONS | complexes.DEFINITIONS
# With what a GPU has built in, and a CPU has only for one number at a time.
VECTORISED: Definitions = PORTABLE | exponentials.DEFINITIONS | angles.DEFINITIONS


class Definition(NamedTuple):
    parameters: tuple[Var, ...]
    value: Expr


def definition(
    table: Definitions,
    operator: str,
    dtype: DType,
    lanes: int = 1,
) -> Definition | None:
    function = table.get((operator, dtype.kind))
    return _traced(function, OPERATORS[operator].arity, Type(dtype, lanes)) if function else None


@lru_cache(maxsize=256)
def _traced(function: Callable[..., Expr], arity: int, type: Type) -> Definition:
    parameters = tuple(Var(name, type=type) for name in "abc"[:arity])
    return Definition(parameters, broadcast(function(*parameters), type.lanes))
