"""A schedule's time in three tiers, each beside the machine's roofline; and ranking many."""

import json
import statistics
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.cpu import launch
from ust.codegen.lowering.reduction import ALARM
from ust.codegen.target import host
from ust.formats.dtypes import Array
from ust.formats.storage import Storage
from ust.planner import memory

from .. import operations, timing
from ..interop.threads import TorchThreads
from . import registry
from .checking import accepted, check, legal
from .estimates import estimate, least_work, operand_bytes
from .nests import Document, Group, Names, Nest, Operand
from .programs import staged
from .recordings import recording
from .refusals import Refused
from .rooflines import Roofline, roofline
from .samples import random_values, sample

TIERS = ("estimate", "short", "full")
_SHORT_TURN, _SHORT_TURNS, _FULL_TURNS = 0.003, 3, 15


@dataclass(frozen=True)
class Measurement:
    tier: str
    seconds: float
    flops: float  # the least that the nests need, as float32
    nbytes: float  # of their operands, each once
    roofline: Roofline

    @property
    def floor(self) -> float:
        """The seconds that the roofline allows."""
        return max(self.flops / self.roofline.flops, self.nbytes / self.roofline.bandwidth)

    @property
    def bound_by(self) -> str:
        return "arithmetic" if self.floor == self.flops / self.roofline.flops else "memory"

    def __str__(self) -> str:
        return (
            f"{self.tier}: {timing.format_seconds(self.seconds)}, "
            f"{self.floor / self.seconds:.0%} of the roofline "
            f"({timing.format_seconds(self.floor)}, bound by {self.bound_by})"
        )

    def to_json(self) -> str:
        derived = {"floor": self.floor, "bound_by": self.bound_by}
        return json.dumps(vars(self) | derived | {"roofline": self.roofline._asdict()})


class Candidate(NamedTuple):
    number: int  # its place among those that were given
    text: str
    seconds: float  # estimated


def measure(
    text: str,
    tier: str = "short",
    *,
    call: Callable[[], Any] | None = None,
    operands: Mapping[str, Any] | None = None,
) -> Measurement:
    """How long a schedule takes on this CPU. Raises `Refused` if it may not run.

    "estimate" asks the cost model. "short" times the nests for a few milliseconds, on made-up
    operands of their sizes. "full" times real ones at length: either a `call` that takes no
    arguments, with the schedule in use, or the nests alone on `operands`, by name.
    """
    if tier not in TIERS:
        raise ValueError(f"a tier is one of {TIERS}, not {tier!r}")
    if (tier == "full") != ((call is None) != (operands is None)) or (call and operands):
        raise ValueError('the tier "full" takes one of call= and operands=, and the others neither')
    document = _for_cpu(legal(text) if tier == "estimate" else accepted(text))
    if tier == "estimate":
        seconds = _estimate(document)
    elif call is not None:
        seconds = _time_call(text, document, call)
    else:
        seconds = _time_nests(document, operands)
    flops = sum(least_work(entry.nest).flops for entry in document.entries)
    nbytes = sum(map(_bytes_outside, document.groups))
    return Measurement(tier, seconds, flops, nbytes, roofline(int(nbytes)))


def rank(texts: Iterable[str], k: int = 5) -> list[Candidate]:
    """The `k` schedules with the least estimated time that pass `check`. Nothing is compiled."""
    if isinstance(texts, str):
        raise TypeError("rank takes several texts, such as a list of them")
    candidates = []
    for number, text in enumerate(texts):
        with suppress(Refused):
            candidates.append(Candidate(number, text, _estimate(_for_cpu(legal(text)))))
    candidates.sort(key=lambda candidate: candidate.seconds)
    return list(islice((each for each in candidates if check(each.text)), k))


def _for_cpu(document: Document) -> Document:
    if not document.entries:
        raise ValueError("the schedule has no nest to measure")
    if not (nest := document.entries[0].nest).on_cpu:
        raise ValueError(f"schedules are measured on a CPU, not {nest.target.name}; time the call")
    return document


def _estimate(document: Document) -> float:
    return sum(estimate(entry, group.tiles) for group in document.groups for entry in group.entries)


def _bytes_outside(group: Group) -> float:
    """What a fusion writes and then reads need never leave the core."""
    nests = [entry.nest for entry in group.entries]
    nbytes = {name: size for nest in nests for name, size in operand_bytes(nest).items()}
    made = {nest.assignment.output.operand for nest in nests[:-1]}
    return sum(size for name, size in nbytes.items() if name not in made)


def _median(call: Callable[[], Any], turns: int, *lengths: float) -> float:
    return statistics.median(timing.take_turn(call, *lengths) for _ in range(turns))


def _time_call(text: str, document: Document, call: Callable[[], Any]) -> float:
    call()  # so that a search of its own is over
    with registry.using(text):
        with recording() as found:
            call()
        if not found.served_by(document):
            raise ValueError("the call runs none of the schedule's nests; export one from it")
        return _median(call, _FULL_TURNS)


def _time_nests(document: Document, operands: Mapping[str, Any] | None) -> float:
    if (target := document.entries[0].nest.target) != host():
        raise ValueError(f"the schedule is for {target.name}, and this machine runs {host().name}")
    known = {each.name for entry in document.entries for each in entry.nest.operands}
    if unknown := (operands or {}).keys() - known:
        raise ValueError(f"the schedule's operands are {sorted(known)}, not {min(unknown)!r}")
    with TorchThreads():
        calls = [_bound(group, operands or {}) for group in document.groups if group.entries]
    if operands is None:
        return sum(_median(call, _SHORT_TURNS, _SHORT_TURN, _SHORT_TURN) for call in calls)
    return sum(_median(call, _FULL_TURNS) for call in calls)


def _bound(group: Group, operands: Mapping[str, Any]) -> Callable[[], None]:
    names = Names.fixed([e for entry in group.entries for e in entry.nest.assignment.accesses])
    entries = [entry.renamed(names) for entry in group.entries]
    given = {names.operands[name]: each for name, each in _given(group, operands).items()}
    nests = tuple(entry.nest for entry in entries)
    storages = _filled(nests, given) if given else _made_up(nests)
    program = staged(entries, storages, {names.indices[d]: n for d, n in group.tiles.items()})
    memory.check_dense([sum(program.temporaries.values())], byte := np.dtype(np.uint8))
    arrays = {name: storage.val for name, storage in storages.items()}
    arrays |= {name: memory.aligned((n,), byte, None, n) for name, n in program.temporaries.items()}
    arrays[ALARM.name] = np.zeros(1, byte)
    return partial(launch.prepare(program.stages, list(arrays), brief=False), *arrays.values())


def _given(group: Group, operands: Mapping[str, Any]) -> dict[str, Storage]:
    """Kernels take their operands on trust, so each must be just as it is described."""
    found, nests = {}, [entry.nest for entry in group.entries]
    outputs = {nest.assignment.output.operand for nest in nests}
    for nest in nests:
        for name, type, leader, _ in (each for each in nest.operands if each.name in operands):
            if name in outputs or leader:
                raise ValueError(f"`{name}` is written, or has another's slots; leave it out")
            storage = operations.current_view(operands[name]).storage
            shape = nest.shape(name, dict(nest.sizes))
            if storage.device is not None or (storage.shape, storage.type) != (shape, type):
                raise ValueError(
                    f"`{name}` is {storage.val.dtype} of shape {storage.shape} in {storage.format}"
                    "; the schedule describes another type, shape or layout, so export it again"
                )
            found[name] = storage
    return found


@lru_cache(maxsize=2)
def _made_up(nests: tuple[Nest, ...]) -> dict[str, Storage]:
    """A loop of edits times the same nests again and again."""
    return _filled(nests, {})


def _filled(nests: tuple[Nest, ...], given: Mapping[str, Storage]) -> dict[str, Storage]:
    random, sizes = np.random.default_rng(0), dict(pair for nest in nests for pair in nest.sizes)
    storages = sample(nests, sizes, partial(_uniform, random), random, given)
    for name in storages.keys() - given.keys():
        val = storages[name].val
        val[...] = np.resize(random_values((4099,), val.dtype, random).astype(val.dtype), val.shape)
    return storages


def _uniform(
    random: np.random.Generator, operand: Operand, k: int, parents: int, size: int
) -> tuple[Array, Array]:
    """As many positions as the text counts, anywhere."""
    room = min(parents * size, 2**62)
    memory.check_dense([count := min(operand.positions[k], room), 8], np.dtype(np.int64))
    places = np.sort(random.choice(room, count, replace=False, shuffle=False))
    return np.divmod(places, max(size, 1))
