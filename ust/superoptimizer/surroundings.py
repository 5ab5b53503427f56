"""What a function reads besides its arguments, so that no trace outlives a change to it."""

import dis
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), np.number, np.bool_, np.dtype)
# Their functions depend on their arguments alone, apart from those in the next line.
_LIBRARIES = {"ust", "numpy", "scipy", "torch", "cupy", "math", "builtins", "_operator", "operator"}
_IMPURE = {"random", "eval", "globals", "input", "open", "__import__"}

Reader = Callable[[], Any]


class Surroundings:
    """The variables that a function names, and those that the functions in them name in turn."""

    def __init__(self, function: Any) -> None:
        self._seen: set[FunctionType] = set()
        self._watched: list[tuple[Reader, Any]] = []
        # If not, it reaches something that can change in place, which only a new trace would show.
        self.are_watched = self._covers(function)

    def unchanged(self) -> bool:
        for read, value in self._watched:  # noqa: SIM110 (a generator would triple the cost)
            if read() is not value:
                return False
        return True

    def _covers(self, value: Any) -> bool:
        if is_constant(value):
            return True
        if type(value) in (tuple, frozenset):
            return all(map(self._covers, value))
        if hasattr(type(value), "_traced_function"):
            return self._covers(value._traced_function)
        if type(value) is not FunctionType or vars(value).keys() - {"__wrapped__"}:
            return False
        if value in self._seen:
            return True
        self._seen.add(value)
        self._watch(partial(getattr, value, "__code__"))
        names = _globals_named(value.__code__)
        return names is not None and all(
            self._covers(self._watch(read)) for read in _readers(value, names)
        )

    def _watch(self, read: Reader) -> Any:
        self._watched.append((read, value := read()))
        return value


def is_constant(value: Any) -> bool:
    """Whether it is a plain value, or a module, class or function of a library of arrays."""
    if isinstance(value, (*IMMUTABLE, np.ufunc)):
        return True
    if isinstance(value, ModuleType):
        home = value.__name__
    elif isinstance(value, FunctionType):  # its `__module__` may be that of what it wraps
        is_own = is_constant(getattr(value, "__wrapped__", None))
        home = value.__globals__.get("__name__", "") if is_own else ""
    elif isinstance(value, (type, type(np.sum))) or _is_builtin(value):
        home = value.__module__ or ""
    else:
        return False
    return home.partition(".")[0] in _LIBRARIES and _IMPURE.isdisjoint(home.split("."))


def _is_builtin(value: Any) -> bool:
    """A function, as opposed to a method of some object."""
    return isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None)


def _readers(function: FunctionType, names: frozenset[str]) -> Iterator[Reader]:
    yield from (partial(function.__globals__.get, name) for name in names)
    yield from (partial(_contents, cell) for cell in function.__closure__ or ())
    if function.__defaults__:
        yield partial(getattr, function, "__defaults__")
    if keywords := function.__kwdefaults__:
        yield from (partial(keywords.get, name) for name in keywords)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been assigned yet
        return None


@lru_cache(maxsize=1024)
def _globals_named(code: CodeType) -> frozenset[str] | None:
    """Also by its lambdas and comprehensions. None if it has other ways to the world outside."""
    names: set[str] = set()
    for each in dis.get_instructions(code):
        if each.opname == "IMPORT_NAME" or (each.opcode in dis.hasname and each.argval in _IMPURE):
            return None
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.add(each.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            if (inner := _globals_named(constant)) is None:
                return None
            names |= inner
    return frozenset(names)
