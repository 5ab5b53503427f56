"""nvmath-python's format objects as format text. They are read by their attributes alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from .axes import standard_dimensions


def as_text(spec: Any) -> Any:
    """The text of one of nvmath's formats. Anything else comes back as it is."""
    kind = type(spec)
    if kind.__name__ != "TensorFormat" or not kind.__module__.startswith("nvmath."):
        return spec
    # nvmath tells dimensions apart by identity, so their names may be anything, and may repeat.
    names = dict(zip(spec.dimensions, map(str, standard_dimensions(len(spec.dimensions)))))
    levels = (f"{_axis(axis, names)}: {_level(level)}" for axis, level in spec.levels.items())
    return f"({', '.join(names.values())}) -> ({', '.join(levels)})"


def _axis(axis: Any, names: Mapping[Any, str]) -> str:
    if not hasattr(axis, "operator"):
        return names.get(axis, str(axis))
    return f"({_axis(axis.expression1, names)} {axis.operator} {_axis(axis.expression2, names)})"


def _level(level: Any) -> str:
    kind, detail = level if isinstance(level, tuple) else (level, ())
    name = kind.name.lower()
    if name == "range":  # its detail says whether diagonals are padded
        return "range" if detail else "compact_range"
    details = detail if isinstance(detail, Sequence) else [detail]
    return f"{name}({', '.join(getattr(each, 'name', str(each)).lower() for each in details)})"
