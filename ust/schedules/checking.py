"""Judging a schedule: its rules first, and then its very kernels on small operands, simulated."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ust.codegen import source
from ust.codegen.cpu import launch
from ust.codegen.expression import accesses
from ust.codegen.kernel.check import MalformedKernel
from ust.codegen.kernel.nodes import Buffer
from ust.codegen.lowering.reduction import ALARM
from ust.codegen.schedule import ScheduleError
from ust.codegen.stages import Place
from ust.formats.dtypes import Array, double_type
from ust.planner import threads
from ust.planner.problem import Problem

from . import rules, simulation
from .memories import Memory
from .nests import Document, Entry, Nest
from .probes import Probe, probes
from .programs import Staged, staged
from .reading import read
from .reference import expected
from .refusals import Fault, Refusal, Refused, Verdict
from .samples import random_values
from .writing import identity

_THREADS = 3
_TOLERANCE = 1e-9  # in doubles, whatever the nest's type
# Lowering and the printers stop at whatever they were not written for, each in its own way.
_UNFORESEEN = MalformedKernel, ArithmeticError, LookupError, TypeError, ValueError, AssertionError


def check(text: str) -> Verdict:
    """Whether a schedule is legal, stays in bounds, has no races and computes its expression.

    No native code runs. The verdict is true if it does, and otherwise has lines and reasons.
    """
    try:
        accepted(text)
    except Refused as refused:
        return refused.verdict
    return Verdict()


def legal(text: str) -> Document:
    """A text that obeys the rules, which generates nothing. Raises `Refused`."""
    document = read(text)
    if refusals := list(_illegal(document)):
        raise Refused(*sorted(refusals, key=lambda refusal: refusal.line))
    return document


def accepted(text: str) -> Document:
    """Raises `Refused`."""
    document, refusals = legal(text), []
    for entry in document.entries:
        if fault := _simulated(entry.anonymous):
            refusal = entry.refusal(fault)
            refusals.append(replace(refusal, reason=_with_names(refusal.reason, entry.nest)))
    if refusals:
        raise Refused(*refusals)
    return document


def scope(entry: Entry) -> tuple[str, tuple[int, ...] | None]:
    """Which nests an entry serves."""
    sizes = tuple(size for _, size in entry.nest.anonymous.sizes)
    place = f"{entry.fusion} {entry.nest.assignment.output.operand}" if entry.fusion else ""
    return identity(entry.nest) + place, None if entry.any_size else sizes


def _illegal(document: Document) -> Iterator[Refusal]:
    seen: dict[object, Entry] = {}
    for entry in document.entries:
        faults = rules.faults(entry.nest, entry.choices)
        for depth, loop in enumerate(entry.choices.schedule.loops):
            if loop.extent and entry.any_size:
                faults.append(Fault("bounds", "a fixed `extent` cannot serve any size", depth))
        if (first := seen.setdefault(scope(entry), entry)) is not entry:
            faults.append(Fault("legality", f"line {first.lines['nest']} has the same nest"))
        yield from map(entry.refusal, faults)


def _with_names(reason: str, nest: Nest) -> str:
    names = {str(new): str(old) for each in nest.names for old, new in each.items()}
    return re.sub(r"(operand|index)\d+", lambda found: names.get(found[0], found[0]), reason)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@lru_cache(maxsize=1024)
def _simulated(entry: Entry) -> Fault | None:
    try:
        with setting(launch.substitute, simulation.in_place), setting(threads.pretended, _THREADS):
            for probe in probes(entry.nest, entry.choices.schedule.loops):
                _run(entry, probe)
    except Fault as fault:
        return fault.with_traceback(None)
    except ScheduleError as error:
        heads = (f"`for {re.escape(str(x.axis))}[:`]" for x in entry.choices.schedule.loops)
        named = (depth for depth, head in enumerate(heads) if re.search(head, str(error)))
        return Fault("legality", str(error), next(named, "nest"))
    except MemoryError:
        return Fault("limit", "its smallest operands are too large to check")
    except _UNFORESEEN as error:
        return Fault("legality", f"no kernel can be made of these loops ({type(error).__name__})")
    return None


def _run(entry: Entry, probe: Probe) -> None:
    problem = entry.nest.over(probe.storages)
    program = staged([entry], probe.storages, probe.tiles)
    if not entry.nest.on_cpu:  # its printer takes only some vectors
        source.source([stage.kernel for stage in program.stages], entry.nest.target)
    machine = _Machine(problem, program)
    slots, wanted = expected(problem, machine.values)
    simulation.simulate(program.stages, machine.find)
    output, memory = problem.assignment.output, machine.memories[problem.assignment.output.operand]
    found = machine.values[output.operand].ravel()[slots]
    is_unset = machine.unset(output.operand).ravel()[slots] if memory.is_set is not None else False
    wrong = is_unset | ~np.isclose(found, wanted, _TOLERANCE, _TOLERANCE, equal_nan=True)
    if wrong.any():
        sizes = ", ".join(f"{index}={problem.length(index)}" for index in problem.extents)
        reason = f"with {sizes}, {wrong.sum()} of {len(wrong)} outputs differ from the expression"
        raise Fault("equivalence", reason)


class _Machine:
    """The memory of one run. `values` has each operand's as an array."""

    def __init__(self, problem: Problem, program: Staged) -> None:
        self.program, self.memories = program, dict[Any, Memory]()
        self.values: dict[str, Array] = {}
        random, assignment = np.random.default_rng(0), problem.assignment
        read = {each.operand for each in accesses(assignment.value)}
        for name in problem.types:
            is_set = name in read or name != assignment.output.operand
            memory, self.values[name] = Memory.like(problem.storages[name].val, f"`{name}`", is_set)
            memory.cells[:] = random_values(memory.cells.shape, memory.cells.dtype, random)
            self.memories[name] = memory
        self.memories[ALARM.name] = alarm = Memory("the alarm", np.zeros(1, bool))
        alarm.may_collide = True

    def unset(self, name: str) -> Array:
        values, is_set = self.values[name], self.memories[name].is_set
        assert is_set is not None
        strides = [stride // values.itemsize for stride in values.strides]
        return np.lib.stride_tricks.as_strided(~is_set, values.shape, strides)

    def find(self, place: Place, buffer: Buffer) -> Memory:
        name = place.memory
        if not isinstance(name, str):
            return Memory.over(name, f"`{buffer.name}`")
        key = (name, buffer.dtype) if name in self.program.temporaries else name
        if key not in self.memories:
            count = self.program.temporaries[name] // buffer.dtype.itemsize
            cells = np.zeros(count, double_type(buffer.dtype))
            self.memories[key] = Memory("a temporary", cells, is_set=False)
            self.memories[key].is_shared = name not in self.program.workspaces
        return self.memories[key]
