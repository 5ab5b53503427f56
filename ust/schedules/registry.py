"""The schedules in use, which the planner asks for whenever it binds a nest."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ust.codegen import cache as kernel_cache
from ust.codegen.expression import Assignment
from ust.formats.axes import Dimension
from ust.planner import overrides
from ust.planner.formulas import steps
from ust.planner.gpu_schedules import is_repeatable
from ust.planner.kept import forget
from ust.planner.pipelines.fusion import Fusion
from ust.planner.problem import Problem
from ust.planner.strategy import Strategy

from .. import binding
from ..files.replacement import replacing
from ..gpu_products import is_deterministic
from . import recordings, writing
from .checking import accepted, scope
from .nests import Choices, Document, Entry, Group, Nest
from .ordering import reassociations
from .reading import MAX_TEXT
from .refusals import Refused

_SUFFIX = ".ustschedule"
_log = logging.getLogger("ust")
_fusion: ContextVar[str | None] = ContextVar("fusion", default=None)  # the latest to be bound
# By a digest of what each serves: a group with one nest, or a fusion's tiles alone.
_in_use: dict[str, Group] = {}


def export(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> str:
    """The schedule of every nest of loops that a call runs.

    `function` is an operation, a plan, a superoptimized function, a model, or anything that calls
    them. It is called twice: once so that searches finish, and once to see what is bound.
    """
    function(*arguments, **keywords)
    _rebind()
    with recordings.recording() as found:
        function(*arguments, **keywords)
    return found.text()


def use(text: str, keep: bool = False) -> None:
    """Run this schedule from now on, in every plan, function and model that has its nests.

    Raises `Refused` unless it passes `check`. With `keep`, later processes use it too.
    """
    groups = dict(_keyed(accepted(text)))
    if keep:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        for key, group in groups.items():
            with replacing(folder() / f"{key}{_SUFFIX}") as file:
                file.write(writing.text(Document([group])).encode())
        _kept.cache_clear()
    _in_use.update(groups)
    _rebind()


@contextmanager
def using(text: str) -> Iterator[None]:
    """`use`, until the block ends. It holds for all threads."""
    groups = dict(_keyed(accepted(text)))
    before = {key: _in_use[key] for key in groups if key in _in_use}
    _in_use.update(groups)
    _rebind()
    try:
        yield
    finally:
        for key in groups:
            _in_use.pop(key, None)
        _in_use.update(before)
        _rebind()


def swap(recording: recordings.Recording, text: str) -> None:
    """Use a schedule for the nests of a plan."""
    if not (served := recording.served_by(accepted(text))):
        raise ValueError("the schedule has none of this plan's nests; start from its `schedule`")
    use(text)
    for entry in served:
        recording.add(entry)


def reset(kept: bool = False) -> None:
    """Drop the schedules that this process has used; with `kept`, those in the cache as well."""
    for path in folder().glob(f"*{_SUFFIX}") if kept else ():
        path.unlink(missing_ok=True)
    _in_use.clear()
    _kept.cache_clear()
    _rebind()


def folder() -> Path:
    return kernel_cache.folder() / "schedules"


def _rebind() -> None:
    binding.retire()
    forget()


def _keyed(document: Document) -> Iterator[tuple[str, Group]]:
    for group in document.groups:
        if group.label:
            yield writing.digest(group.label), replace(group, entries=[])
        for entry in group.entries:
            yield writing.digest(*scope(entry)), replace(group, entries=[entry])


@cache
def _kept() -> dict[str, Path]:
    """The files that have not been read yet. The folder is listed once."""
    with suppress(OSError):
        return {path.stem: path for path in folder().glob(f"*{_SUFFIX}")}
    return {}


def _find(key: str) -> Group | None:
    """A kept schedule is checked again, since the file or the compiler may have changed."""
    if key not in _in_use and (path := _kept().get(key)):
        try:
            with path.open(encoding="utf-8") as file:
                _in_use[key] = dict(_keyed(accepted(file.read(MAX_TEXT + 1))))[key]
        except (OSError, UnicodeError, Refused, KeyError) as error:
            _log.warning("the kept schedule %s is ignored: %s", path, error)
            _kept().pop(key, None)
    return _in_use.get(key)


class _Adviser(overrides.Adviser):
    def strategy(self, problem: Problem, planned: Strategy) -> Strategy:
        recorder = recordings.current.get()
        if not (recorder or _in_use or _kept()):
            return planned
        nest, label = Nest.of(problem, planned.target), _fusion.get() if problem.tiles else None
        entry, strategy = Entry(nest, Choices.of(problem, planned), fusion=label), planned
        identity, sizes = scope(entry)
        if group := _find(writing.digest(identity, sizes)) or _find(writing.digest(identity, None)):
            wanted = entry.following(group.entries[0])
            given = wanted.choices.strategy(problem, planned.target)
            if nest.on_cpu or not is_deterministic() or is_repeatable(problem, given.schedule):
                entry, strategy = wanted, given
        if recorder:
            departs = entry.choices.reassociates or any(reassociations(problem, entry.choices))
            recorder.add(replace(entry, choices=replace(entry.choices, reassociates=departs)))
        return strategy

    def tiles(self, fusion: Fusion, extents: Mapping[Dimension, int]) -> dict[Dimension, int]:
        recorder, tiles = recordings.current.get(), dict(fusion.tiles)
        if not (recorder or _in_use or _kept()):
            return tiles
        label = writing.digest(list(tiles), *(_sized(each, extents) for each in fusion.assignments))
        _fusion.set(label)
        if given := _find(writing.digest(label)):
            tiles = {index: given.tiles.get(index, size) for index, size in tiles.items()}
        if recorder:
            recorder.open(Group([], label, tiles))
        return tiles

    def mention(self, step: object) -> None:
        recorder = recordings.current.get()
        if recorder and isinstance(step, steps.Append | steps.Multiply | steps.Convert):
            recorder.remark(f"Not editable: {step}")


def _sized(assignment: Assignment, extents: Mapping[Dimension, int]) -> str:
    sizes = [extents.get(index) for each in assignment.accesses for index in each.indices]
    return f"{assignment} in {assignment.dtype} at {sizes}"


overrides.adviser = _Adviser()
