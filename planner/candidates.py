"""The formats and schedules that the tuner considers by itself."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ust.formats.dtypes import Array, DType
from ust.formats.format import TensorFormat, as_format

from .problem import NO_HINTS, Hints

_NEAR_PANEL, _FAR_PANEL = 2**15, 2**19  # bytes of the dense operand: in L1, and in L2
_LONGEST_SIDE = 8  # of a block
# Panels whose rows may be put in order of length.
_REGULAR = (
    "(i, j) -> (i / 128: dense, j / {panel}: dense, "
    "i % 128: compressed(unordered), j % {panel}: compressed)"
)


class Candidate(NamedTuple):
    format: TensorFormat
    hints: Hints = NO_HINTS

    def __str__(self) -> str:
        return f"{self.format}{self.hints}"


def candidates(shape: tuple[int, ...], dtype: DType, columns: int) -> Iterator[Candidate]:
    """For a product with so many columns."""
    if len(shape) != 2:
        names = ["csf", "coo", *["csr", "sell(8, 512)"] * (len(shape) > 2)]
        yield from (Candidate(as_format(name, len(shape))) for name in names)
        return
    layout = partial(_layout, shape[1])
    rows = layout()
    shared = ["diai", f"diai + {rows}", "dcsr", *(layout(n, n) for n in (2, 3, 6))]
    if columns == 1:
        yield from (
            Candidate(TensorFormat(rows), Hints(masked_tail=each)) for each in (False, True)
        )
        tall = [layout(m, n, by_columns=True) for m, n in ((4, 1), (8, 1), (16, 1), (4, 4), (8, 8))]
        coded = [*(f"sell({height}, 512)" for height in (4, 8, 16, 32)), "delta(8)", "bitmap"]
        others = [*shared, *tall, *coded, layout(1, 4), f"{layout(3, 3)} + {rows}"]
        if shape[1] > 2**16:  # two other ways to 16-bit indices
            others += [layout(panel=2**16), "(i, j) -> (i: dense, j - i: compressed(crd=16))"]
        yield from (Candidate(TensorFormat(text)) for text in others)
        return
    vectors = -(-columns * dtype.itemsize // 64)
    blocks = [layout(m, n) for m, n in ((2, 1), (4, 1), (8, 1), (4, 4))]
    yield from (Candidate(TensorFormat(text)) for text in [rows, *shared, *blocks])
    for tile in sorted({min(vectors, most) for most in (4, 8, 16)}):
        hints = Hints(tile=tile if tile < vectors else None)
        yield Candidate(TensorFormat(rows), hints)
        for nbytes in (_NEAR_PANEL, _FAR_PANEL):
            panel = 1 << (nbytes // min(64 * tile, columns * dtype.itemsize)).bit_length() - 1
            for height in (1, 4) if panel < shape[1] else ():
                yield Candidate(TensorFormat(layout(height, panel=panel)), hints)


def layer_candidates(kept: Array, on_gpu: bool) -> Iterator[Candidate]:
    """For a pruned layer, whose one copy serves any number of tokens. None of them has fill."""
    columns = kept.shape[1]
    layout, height, width = partial(_layout, columns), _block_side(kept), _block_side(kept.T)
    found = [layout(), "bitmap", layout(height, width), layout(height, width, by_columns=True)]
    if not on_gpu:
        panels = [panel for panel in (128, 192) if panel < columns]
        found += (layout(min(height, 4), panel=panel) for panel in panels)
        found += (_REGULAR.format(panel=panel) for panel in panels)
    elif columns % 4 == 0 and (kept.reshape(-1, 4).sum(1, dtype="uint8") == 2).all():
        found += ["csr", "structured(2, 4)"]
    else:
        found += ["csr"]
    yield from dict.fromkeys(Candidate(TensorFormat(text)) for text in found)


def _block_side(kept: Array) -> int:
    """The most neighbouring rows that always have the same pattern."""
    side = 1
    while side < _LONGEST_SIDE and len(kept) % (2 * side) == 0:
        firsts, seconds = kept[:: 2 * side], kept[side :: 2 * side]
        if (firsts[:1] != seconds[:1]).any() or (firsts != seconds).any():
            break
        side *= 2
    return side


def _layout(
    columns: int, height: int = 1, width: int = 1, by_columns: bool = False, panel: int = 0
) -> str:
    """Rows of blocks, with narrow indices if they fit.

    With columns in panels, the rows of the dense operand that are in use stay in cache.
    """
    i, j = (f"{d} / {size}" if size > 1 else d for d, size in (("i", height), ("j", width)))
    block = [f"{d} % {size}: dense" for d, size in (("i", height), ("j", width)) if size > 1]
    if panel:
        outer = [f"j / {panel}: dense", f"{i}: dense", f"j % {panel}: compressed"]
    else:
        outer = [f"{i}: dense", f"{j}: compressed{'(crd=16)' * (-(-columns // width) <= 2**16)}"]
    return f"(i, j) -> ({', '.join(outer + block[:: -1 if by_columns else 1])})"
