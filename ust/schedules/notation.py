"""Expressions and axes as text that reads back exactly. Nothing that is read is evaluated."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from ust.codegen.expression import (
    MAX,
    MIN,
    PRODUCT,
    SUM,
    Access,
    Apply,
    Coordinate,
    Expression,
    Literal,
    Reduce,
    Reducer,
    Stored,
    Typed,
)
from ust.codegen.kernel.operators import OPERATORS
from ust.formats.axes import Axis, Dimension
from ust.formats.dtypes import DType, value_type

from .refusals import Fault

T = TypeVar("T")

MAX_TOKENS, MAX_DEPTH = 4096, 48
NAME = r"[A-Za-z_][A-Za-z0-9_]{0,63}(?![A-Za-z0-9_])"
_NUMBER = r"[0-9]{1,40}(?:\.[0-9]{0,40})?(?:e[-+]?[0-9]{1,3})?"
_TOKEN = re.compile(rf"{NAME}|{_NUMBER}|\S")
_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16|complex(64|128)")
_INFIX = [{"+": "add", "-": "sub"}, {"*": "mul", "/": "divide"}]  # the loosest first
_SYMBOLS = {name: (s, n) for n, each in enumerate(_INFIX) for s, name in each.items()}
_REDUCERS = {each.name: each for each in (SUM, PRODUCT, MAX, MIN)}
_WORDS = {"inf": float("inf"), "nan": float("nan"), "True": True, "False": False}
_ARITIES = {name: each.arity for name, each in OPERATORS.items()} | {"mask": 2}


def written(expression: Expression, tightness: int = 0) -> str:
    match expression:
        case Access(operand, indices, immediate):
            return operand if immediate else f"{operand}[{_listed(indices)}]"
        case Literal(value):
            number = value.item() if isinstance(value, np.generic) else value
            is_complex = isinstance(number, complex)
            return f"number({number.real}, {number.imag})" if is_complex else repr(number)
        case Coordinate(index):
            return f"coordinate({index})"
        case Apply(operator, (left, right)) if operator in _SYMBOLS:
            symbol, own = _SYMBOLS[operator]
            text = f"{written(left, own)} {symbol} {written(right, own + 1)}"
            return f"({text})" if own < tightness else text
        case Apply(operator, operands):
            return f"{operator}({', '.join(map(written, operands))})"
        case Typed(value, dtype):
            return f"{dtype.name}({written(value)})"
        case Stored(value):
            return f"stored({written(value)})"
        case Reduce(value, indices, reducer) if reducer == _REDUCERS.get(reducer.name):
            return f"{reducer.name}[{_listed(indices)}]({written(value)})"
        case Reduce(value, indices, (_, combine, identity)):
            parts = ", ".join(map(written, (value, combine, identity)))
            return f"reduce[{_listed(indices)}]({parts})"
    raise TypeError(f"a schedule cannot hold {expression}")


def _listed(indices: Collection[Dimension]) -> str:
    return ", ".join(map(str, indices))


def dtype_named(word: str) -> DType:
    if not _DTYPE.fullmatch(word):
        raise Fault("syntax", f"expected a type such as float32, not {quoted(word)}")
    return value_type(word)


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Fault("syntax", reason)


def quoted(text: str) -> str:
    """Short, and with nothing that a terminal would act on."""
    return f"`{ascii(text[:40])[1:-1]}`" if text else "the end of the line"


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Fault("limit", f"operators nest at most {MAX_DEPTH} deep")


class Tokens:
    """One line, read from left to right."""

    def __init__(self, text: str) -> None:
        self._tokens = _TOKEN.findall(text)[::-1]
        self._depth = self._operators = 0  # of parentheses, and in axes
        if len(self._tokens) > MAX_TOKENS:
            raise Fault("limit", f"a line has at most {MAX_TOKENS} words and signs")

    @property
    def next(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def take(self, phrase: str) -> bool:
        """Step past these words, if they come next."""
        words = phrase.split()[::-1]
        if found := self._tokens[-len(words) :] == words:
            del self._tokens[-len(words) :]
        return found

    def expect(self, *phrases: str) -> str:
        for phrase in phrases:
            if self.take(phrase):
                return phrase
        raise self.fault(" or ".join(f"`{phrase}`" for phrase in phrases))

    def end(self) -> None:
        if self._tokens:
            raise self.fault("the end of the line")

    def fault(self, expected: str) -> Fault:
        return Fault("syntax", f"expected {expected}, not {quoted(self.next)}")

    def matching(self, pattern: str, expected: str) -> str:
        if not re.fullmatch(pattern, self.next):
            raise self.fault(expected)
        return self._tokens.pop()

    def name(self) -> str:
        return self.matching(NAME, "a name")

    def index(self) -> Dimension:
        return Dimension(self.name())

    def count(self, what: str, most: int, least: int = 1) -> int:
        count = int(self.matching("[0-9]+", f"a number for {what}"))
        if not least <= count <= most:
            raise Fault("limit", f"{what} must be from {least} to {most}, not {count}")
        return count

    def several(self, read: Callable[[], T], between: str = ",") -> tuple[T, ...]:
        found = [read()]
        while self.take(between):
            found.append(read())
        return tuple(found)

    def bracketed(self, read: Callable[[], T]) -> tuple[T, ...]:
        self.expect("[")
        found = () if self.next == "]" else self.several(read)
        self.expect("]")
        return found

    def clauses(self, *phrases: str, opening: str = ":") -> Iterator[str]:
        """The phrase that starts each. The caller reads the rest of it."""
        seen = set[str]()
        while self.take(";" if seen else opening):
            phrase = self.expect(*phrases)
            require(phrase not in seen, f"`{phrase}` is given twice")
            seen.add(phrase)
            yield phrase

    def access(self) -> Access:
        return Access(self.name(), self.bracketed(self.index))

    def axis(self) -> Axis:
        axis = self._digit()
        while self.next in ("+", "-"):
            self._count_operator()
            axis = axis + self._digit() if self.expect("+", "-") == "+" else axis - self._digit()
        return axis

    def _digit(self) -> Axis:
        axis = self._enclosed(self.axis) if self.next == "(" else self.index()
        while self.next in ("/", "%"):
            self._count_operator()
            sign, divisor = self.expect("/", "%"), self.count("a divisor", 2**32)
            axis = axis // divisor if sign == "/" else axis % divisor
        return axis

    def _count_operator(self) -> None:
        self._operators += 1
        _check_depth(self._operators)

    def expression(self) -> Expression:
        level, depth = [value := self._infix()], 0
        while level := [child for node in level for child in node.children]:
            _check_depth(depth := depth + 1)
        return value

    def _infix(self, tightness: int = 0) -> Expression:
        if tightness == len(_INFIX):
            return self._atom()
        value = self._infix(tightness + 1)
        while operator := _INFIX[tightness].get(self.next):
            self._tokens.pop()
            value = Apply(operator, (value, self._infix(tightness + 1)))
        return value

    def _enclosed(self, read: Callable[[], T]) -> T:
        self.expect("(")
        self._depth += 1
        _check_depth(self._depth)
        found = read()
        self._depth -= 1
        self.expect(")")
        return found

    def _arguments(self, name: str, count: int) -> tuple[Expression, ...]:
        found = self._enclosed(partial(self.several, self.expression))
        if len(found) != count:
            raise Fault("syntax", f"`{name}` takes {count} arguments, not {len(found)}")
        return found

    def _number(self) -> float:
        sign = -1 if self.take("-") else 1
        word = self.matching("|".join([_NUMBER, *_WORDS]), "a value")
        number = _WORDS[word] if word in _WORDS else int(word) if word.isdecimal() else float(word)
        return -number if sign < 0 else number

    def _atom(self) -> Expression:
        if self.next == "(":
            return self._enclosed(self.expression)
        if self.next in _WORDS or not re.fullmatch(NAME, self.next):
            return Literal(self._number())
        name = self.name()
        if self.next == "(":
            return self._call(name)
        if self.next != "[":
            return Access(name, immediate=True)
        indices = self.bracketed(self.index)
        if self.next != "(":
            return Access(name, indices)
        if name in _REDUCERS:
            return Reduce(self._arguments(name, 1)[0], indices, _REDUCERS[name])
        value, combine, identity = self._arguments(name, 3)
        if name != "reduce" or not isinstance(identity, Literal):
            raise Fault("syntax", "expected `reduce[j](value, combination, identity)`")
        return Reduce(value, indices, Reducer(name, combine, identity))

    def _call(self, name: str) -> Expression:
        if name == "coordinate":
            return Coordinate(self._enclosed(self.index))
        if name == "number":
            parts = self._enclosed(partial(self.several, self._number))
            return Literal(complex(parts[0], parts[-1]))
        if name in _ARITIES:
            return Apply(name, self._arguments(name, _ARITIES[name]))
        if name != "stored" and not _DTYPE.fullmatch(name):
            raise Fault("syntax", f"`{name}` is not an operator or a type")
        (value,) = self._arguments(name, 1)
        return Stored(value) if name == "stored" else Typed(value, dtype_named(name))
