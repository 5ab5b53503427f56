"""Noting the nests that a call binds."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from ust.codegen.kernel.nodes import Kernel
from ust.codegen.target import Target

from . import writing
from .checking import scope, setting
from .nests import Document, Entry, Group
from .notation import written
from .probes import probes
from .programs import staged
from .reading import read
from .refusals import Refused


class Recording:
    """Of the nests that one entry would serve, the last counts."""

    def __init__(self) -> None:
        self._groups: dict[object, Group] = {}
        self._entries: dict[object, tuple[object, Entry]] = {}  # each with its group's key
        self._remarks: dict[str, None] = {}

    def open(self, fusion: Group) -> None:
        self._groups[fusion.label] = fusion

    def add(self, entry: Entry) -> None:
        key = scope(replace(entry, any_size=False))
        self._groups.setdefault(entry.fusion or key, Group([]))
        self._entries[key] = entry.fusion or key, entry

    def remark(self, text: str) -> None:
        self._remarks[text] = None

    def served_by(self, document: Document) -> list[Entry]:
        """Those of its entries that apply to a nest here, each with that nest."""
        given, found = {scope(entry): entry for entry in document.entries}, list[Entry]()
        for _, own in self._entries.values():
            keys = (scope(replace(own, any_size=each)) for each in (False, True))
            found += (own.following(given[key]) for key in list(filter(given.get, keys))[:1])
        return found

    def text(self, target: Target | None = None) -> str:
        """For one target: by default, that of the last nest."""
        groups = {key: replace(group, entries=[]) for key, group in self._groups.items()}
        remarks, seen = list(self._remarks), set()
        target = target or next((x.nest.target for _, x in reversed(self._entries.values())), None)
        for key, entry in self._entries.values():
            if entry.nest.target != target or scope(entry) in seen:
                continue
            seen.add(scope(entry))
            try:
                read(writing.text(Document([replace(groups[key], entries=[entry])])))
                groups[key].entries.append(entry)
            except Refused as refused:
                output, (refusal,) = entry.nest.assignment.output, refused.verdict.refusals
                remarks.append(f"Not editable: the nest of {written(output)}, as {refusal.reason}")
        return writing.text(Document([each for each in groups.values() if each.entries], remarks))

    def kernels(self, target: Target) -> list[Kernel]:
        """Those of the nests by themselves, with names from the fixed alphabet."""
        entries = (x.anonymous for _, x in self._entries.values() if x.nest.target == target)
        pairs = ((x, next(probes(x.nest, x.choices.schedule.loops))) for x in entries)
        return [stage.kernel for entry, probe in pairs for stage in staged([entry], *probe).stages]


current: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording() -> Iterator[Recording]:
    with setting(current, found := Recording()):
        yield found
