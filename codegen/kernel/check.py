"""Scopes and types. Every kernel passes here before a printer sees it."""

from ust.formats.dtypes import BOOL, INT64

from .nodes import (
    INDEX,
    TRUE,
    Assign,
    Block,
    Buffer,
    Define,
    Expr,
    For,
    If,
    Kernel,
    Load,
    Op,
    Store,
    Type,
    Var,
    While,
    descendants,
)
from .operators import CHOICES, OPERATORS


class MalformedKernel(Exception):
    """A fault in the compiler, or in a level type."""


def check(kernel: Kernel) -> Kernel:
    names = [parameter.name for parameter in kernel.parameters]
    _require(len(set(names)) == len(names), "two parameters share a name", names)
    _block(kernel.body, set(names))
    return kernel


def _block(block: Block, outer: set[str]) -> None:
    scope = set(outer)
    for statement in block:
        match statement:
            case Define(variable, value):
                _expression(value, scope, variable.type)
                scope.add(variable.name)
            case Assign(variable, value):
                _require(variable.mutable and variable.name in scope, "bad assignment", statement)
                _expression(value, scope, variable.type)
            case Store(buffer, index, value, mask):
                _require(buffer.writable, "a store to a read-only buffer", statement)
                _access(index, mask)
                _expression(value, scope, Type(buffer.dtype, index.type.lanes))
                _expression(index, scope, index.type)
                _expression(mask, scope, mask.type)
            case For(variable, start, stop, _, body):
                _expression(start, scope, INDEX)
                _expression(stop, scope, INDEX)
                _block(body, scope | {variable.name})
            case While(condition, body) | If(condition, body):
                _expression(condition, scope, Type(BOOL))
                _block(body, scope)


def _expression(expression: Expr, scope: set[str], expected: Type) -> None:
    if expression.type != expected:
        raise MalformedKernel(f"expected {expected}: {expression}")
    for node in descendants(expression):
        match node:
            case Var(name) | Buffer(name):
                _require(name in scope, "used outside its scope", node)
            case Load(_, index, mask):
                _access(index, mask)
            case Op(name, (condition, chosen, otherwise)) if name in CHOICES:
                _require(condition.type == Type(BOOL, node.type.lanes), "bad condition", node)
                _require(chosen.type == otherwise.type == node.type, "mixed types", node)
            case Op(name, operands):
                operator, dtype = OPERATORS[name], operands[0].type.dtype
                _require(len(operands) == operator.arity, "wrong number of operands", node)
                _require(len({operand.type for operand in operands}) == 1, "mixed types", node)
                _require(operator.takes(dtype), "bad type", node)


def _access(index: Expr, mask: Expr) -> None:
    _require(index.type.dtype == INT64, "an index must be int64", index)
    _require(mask == TRUE or mask.type == Type(BOOL, index.type.lanes), "bad mask", mask)


def _require(holds: bool, fault: str, culprit: object) -> None:
    if not holds:
        raise MalformedKernel(f"{fault}: {culprit}")
