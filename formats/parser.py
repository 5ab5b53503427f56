"""Format text to axes and levels.

With braces for its outer parentheses, the right side of the arrow is a Python dict display, so
`ast` does the parsing and supplies the places for errors. Nothing is evaluated.
"""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise
from typing import Any

from .axes import MAX_EXTENT, Axis, Dimension
from .levels import LEVEL_TYPES, Level

MAX_TEXT = 4096
MAX_NESTING = 16
_OUTLINE = re.compile(r"\s*([(\[].*?[)\]])\s*->\s*(\(.*\))\s*")
_DIVIDERS = {ast.Div: operator.floordiv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod}
_SKEWS = {ast.Add: operator.add, ast.Sub: operator.sub}
_PROPERTIES = {
    "unique": ("unique", True),
    "nonunique": ("unique", False),
    "ordered": ("ordered", True),
    "unordered": ("ordered", False),
}


class FormatError(ValueError):
    """A format that cannot be parsed or does not describe a tensor."""


@dataclass(frozen=True)
class Place:
    text: str
    start: int
    stop: int

    def error(self, message: str) -> FormatError:
        marks = " " * self.start + "^" * max(1, self.stop - self.start)
        return FormatError(f"{message}\n    {self.text}\n    {marks}")


@dataclass(frozen=True)
class Parsed:
    dimensions: dict[Dimension, Place]
    axes: tuple[Axis, ...]
    levels: tuple[Level, ...]
    places: tuple[Place, ...]  # of the axes


def terms(text: str) -> list[str]:
    """The formats that plus signs outside all parentheses join."""
    _check_length(text)
    depths = accumulate((letter in "([") - (letter in ")]") for letter in text)
    signs = [
        n for n, (letter, depth) in enumerate(zip(text, depths)) if letter == "+" and not depth
    ]
    return [text[start + 1 : stop] for start, stop in pairwise([-1, *signs, len(text)])]


def _check_length(text: str) -> None:
    if len(text) > MAX_TEXT:
        raise FormatError(f"a format's text is limited to {MAX_TEXT} characters, not {len(text)}")


def parse(text: str) -> Parsed:
    _check_length(text)
    text = re.sub(r"\s", " ", text)
    outline = _OUTLINE.fullmatch(text)
    if outline is None:
        raise Place(text, 0, len(text)).error(
            "expected a format such as `(i, j) -> (i: dense, j: compressed)`"
        )
    dimensions = _Side(text, *outline.span(1), "[]").dimensions()
    chain = _Side(text, *outline.span(2), "{}").levels(dimensions)
    axes, levels, places = zip(*chain) if chain else ((), (), ())
    return Parsed(dimensions, axes, levels, places)


class _Side:
    """One side of the arrow."""

    def __init__(self, text: str, start: int, stop: int, brackets: str) -> None:
        self.text, self.start = text, start
        self.source = brackets[0] + text[start + 1 : stop - 1] + brackets[1]
        try:
            self.tree = ast.parse(self.source, mode="eval").body
        except SyntaxError as error:
            at = start + max((error.offset or 1) - 1, 0)
            raise Place(text, at, at + 1).error("the format's syntax breaks here") from None
        except (ValueError, RecursionError, MemoryError):
            raise Place(text, start, stop).error("the format cannot be read") from None

    def place(self, node: ast.expr | ast.keyword) -> Place:
        encoded = self.source.encode()  # `ast` counts bytes
        start, stop = (len(encoded[:at].decode()) for at in (node.col_offset, node.end_col_offset))
        return Place(self.text, self.start + start, self.start + stop)

    def dimensions(self) -> dict[Dimension, Place]:
        found: dict[Dimension, Place] = {}
        for node in self.tree.elts if isinstance(self.tree, ast.List) else [self.tree]:
            if not isinstance(node, ast.Name):
                raise self.place(node).error("expected the name of a dimension")
            if Dimension(node.id) in found:
                raise self.place(node).error(f"dimension `{node.id}` is named twice")
            found[Dimension(node.id)] = self.place(node)
        return found

    def levels(self, dimensions: dict[Dimension, Place]) -> list[tuple[Axis, Level, Place]]:
        if not isinstance(self.tree, ast.Dict) or None in self.tree.keys:
            raise self.place(self.tree).error("expected levels such as `i: dense, j: compressed`")
        return [
            (self.axis(key, dimensions, 0), self.level(value), self.place(key))
            for key, value in zip(filter(None, self.tree.keys), self.tree.values)
        ]

    def axis(self, node: ast.expr, dimensions: dict[Dimension, Place], depth: int) -> Axis:
        if depth > MAX_NESTING:
            raise self.place(node).error(f"an axis nests at most {MAX_NESTING} operators")
        match node:
            case ast.Name(name) if Dimension(name) in dimensions:
                return Dimension(name)
            case ast.Name(name):
                raise self.place(node).error(f"`{name}` is not one of the dimensions before `->`")
            case ast.BinOp(left, op, ast.Constant(divisor) as right) if type(op) in _DIVIDERS:
                whole = self.axis(left, dimensions, depth + 1)
                return self.checked(right, _DIVIDERS[type(op)], whole, divisor)
            case ast.BinOp(left, op, right) if type(op) in _SKEWS:
                terms = (self.axis(term, dimensions, depth + 1) for term in (left, right))
                return _SKEWS[type(op)](*terms)
        raise self.place(node).error("expected an axis: `i`, `i / 4`, `i % 4`, `i + j` or `j - i`")

    def level(self, node: ast.expr) -> Level:
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        kind = LEVEL_TYPES.get(_word(call.func))
        if kind is None:
            raise self.place(call.func).error(
                f"expected a level type: {', '.join(sorted(LEVEL_TYPES))}"
            )
        options: dict[str, Any] = {}
        own = {field.name: field.default for field in fields(kind) if not field.kw_only}
        flags = {name: (name, True) for name, default in own.items() if default is False}
        numbers = [name for name in own if name not in flags]
        for argument in call.args:
            if isinstance(argument, ast.Constant) and type(argument.value) is int and numbers:
                if argument.value > MAX_EXTENT:
                    raise self.place(argument).error("a level's argument is at most 2**56")
                options[numbers.pop(0)] = argument.value
            elif _word(argument) in _PROPERTIES | flags:
                options.update([(_PROPERTIES | flags)[_word(argument)]])
            else:
                expected = " or ".join(f"`{word}`" for word in (*flags, "nonunique", "unordered"))
                raise self.place(argument).error(
                    f"expected {'a number or ' * bool(numbers)}{expected}"
                )
        for keyword in call.keywords:
            if keyword.arg not in ("pos", "crd") or not isinstance(keyword.value, ast.Constant):
                raise self.place(keyword).error("expected a width such as `pos=32` or `crd=16`")
            options[f"{keyword.arg}_bits"] = keyword.value.value
        return self.checked(node, kind, **options)

    def checked(self, node: ast.expr, make: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return make(*args, **options)
        except ValueError as error:
            raise self.place(node).error(str(error)) from None


def _word(node: ast.expr) -> str:
    return node.id.lower() if isinstance(node, ast.Name) else ""
