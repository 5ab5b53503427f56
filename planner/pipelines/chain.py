"""Pipelines one after another, as one native call on a CPU.

A pipeline knows only the layouts of its operands, so one serves wherever the same work recurs.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.lowering.reduction import ALARM
from ust.codegen.stages import Place

from .. import memory
from ..program import SCRATCH
from .arena import Arena
from .launching import native_call, relocated
from .pipeline import Pipeline


class Link(NamedTuple):
    pipeline: Pipeline
    places: Mapping[str, Place]  # of its operands and results, in the chain's named memories


def chained(
    links: Sequence[Link], inputs: Sequence[str], temporaries: Mapping[str, int]
) -> Callable[..., bool]:
    """A function of the inputs, each an array or an address, that tells if an alarm was raised.

    `temporaries` gives the bytes of each of the other memories.
    """
    last = {place.memory: n for n, link in enumerate(links) for place in link.places.values()}
    arena, starts = Arena(), dict[Any, int]()
    shared = max((link.pipeline.working_bytes for link in links), default=0)
    for n, link in enumerate(links):
        for name, _ in link.places.values():
            if isinstance(name, str) and name in temporaries and name not in starts:
                starts[name] = shared + arena.take(temporaries[name], n, last[name])

    def start(link: Link, operand: str, itemsize: int) -> Place:
        name, offset = place = link.places.get(operand, Place(operand))
        return Place(SCRATCH, starts[name] // itemsize + offset) if name in starts else place

    stages = [
        relocated(stage, partial(start, link))
        for link in links
        for stage in link.pipeline.placed_stages
    ]
    nbytes, work = shared + arena.nbytes, sum(link.pipeline.work for link in links)
    launch = native_call(stages, [*inputs, ALARM.name], nbytes, work)

    def run(*memories: Any) -> bool:
        alarm = np.zeros(1, np.uint8)
        launch(memory.scratch(nbytes), *memories, alarm)
        return bool(alarm[0])

    return run
