"""NumPy's notation for `einsum`, as a label for each axis."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import index
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple, TypeAlias

_LETTERS = ascii_uppercase + ascii_lowercase

# A letter; or, for an axis of the ellipsis, its place counted from the right.
Label: TypeAlias = str | int


class Subscripts(NamedTuple):
    operands: list[list[Label]]
    output: list[Label]
    sizes: dict[Label, int]


def from_sublists(sublists: Sequence[Iterable[Any]], output: Iterable[Any] | None) -> str:
    def letter(label: Any) -> str:
        if label is not Ellipsis and index(label) not in range(len(_LETTERS)):
            raise ValueError(f"a subscript is a number below {len(_LETTERS)} or ..., not {label}")
        return "..." if label is Ellipsis else _LETTERS[label]

    text = ",".join("".join(map(letter, each)) for each in sublists)
    return text if output is None else f"{text}->{''.join(map(letter, output))}"


@lru_cache(maxsize=1024)
def parse(text: str, shapes: tuple[tuple[int, ...], ...]) -> Subscripts:
    inputs, arrow, result = text.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(shapes):
        raise ValueError(f"{text!r} has subscripts for {len(terms)} operands, not {len(shapes)}")
    operands = [_labels(term, len(shape)) for term, shape in zip(terms, shapes)]
    sizes: dict[Label, int] = {}
    for number, (term, labels, shape) in enumerate(zip(terms, operands, shapes)):
        if len(labels) != len(shape):
            raise ValueError(f"operand {number} has shape {shape}, which {term!r} does not fit")
        for label, size in zip(labels, shape):
            known = sizes.setdefault(label, size)
            if size != shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                name = label if isinstance(label, str) else "an axis of the ellipsis"
                raise ValueError(
                    f"in {text!r}, {name} has extent {known} but also {size}, in operand {number}"
                )
            sizes[label] = size if known == 1 else known
    ellipsis = sum(isinstance(label, int) for label in sizes)
    if not arrow:
        once = (each for each, count in Counter(inputs).items() if count == 1 and each in _LETTERS)
        result = "..." + "".join(sorted(once))
    if ellipsis and "..." not in result:
        raise ValueError(f"the output of {text!r} needs ... for the axes that have no letter")
    output = _labels(result, len(result.replace("...", "")) + ellipsis)
    for label in output:
        if label not in sizes or output.count(label) > 1:
            fault = "more than once" if label in sizes else "but no operand does"
            raise ValueError(f"the output of {text!r} has {label} {fault}")
    return Subscripts(operands, output, sizes)


def _labels(term: str, ndim: int) -> list[Label]:
    before, dots, after = term.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise ValueError(f"subscripts are letters and at most one ..., not {term!r}")
    unnamed = ndim - len(before + after) if dots else 0
    return [*before, *range(-unnamed, 0), *after]
