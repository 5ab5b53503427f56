"""The formats that are tried for a pruned layer, whose one copy must serve any number of tokens."""

from collections.abc import Iterator

from ust.formats.dtypes import Array
from ust.formats.format import TensorFormat

from .candidates import Candidate, _layout
from .problem import Hints


def layer_candidates(kept: Array, on_gpu: bool) -> Iterator[Candidate]:
    """For a matrix with an entry where `kept` is true. None has a slot that holds no entry."""
    columns = kept.shape[1]
    yield Candidate(TensorFormat(_layout(columns)))
    yield Candidate(TensorFormat("bitmap"))
    for panel, tile in ((64, None), (128, 4), (256, 4)):
        if panel < columns:
            yield Candidate(TensorFormat(_layout(columns, panel=panel)), Hints(tile=tile))
