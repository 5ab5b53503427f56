"""What a schedule's text holds: nests of loops, each with the choices that are made for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from ust.codegen.expression import Access, Assignment, Expression, rename, transform
from ust.codegen.lowering.reduction import output_depth
from ust.codegen.schedule import Loop, Schedule
from ust.codegen.target import Cpu, Target
from ust.formats.axes import Axis, Dimension
from ust.formats.storage import Storage, StorageType, val_shape
from ust.planner import memory
from ust.planner.overrides import Given
from ust.planner.problem import Problem
from ust.planner.splits import Split
from ust.planner.strategy import Pack, Strategy

from .refusals import Fault, Refusal

_REASON = "as its schedule says"


class Names(NamedTuple):
    """A renaming."""

    operands: Mapping[str, str]
    indices: Mapping[Dimension, Dimension]

    @classmethod
    def fixed(cls, accesses: Sequence[Access]) -> Self:
        """To a fixed alphabet. Code is generated only from that, whatever a text's names are."""
        operands = dict.fromkeys(each.operand for each in accesses)
        indices = dict.fromkeys(index for each in accesses for index in each.indices)
        return cls(
            {name: f"operand{n}" for n, name in enumerate(operands)},
            {index: Dimension(f"index{n}") for n, index in enumerate(indices)},
        )

    @property
    def inverse(self) -> Names:
        operands, indices = self
        return Names({b: a for a, b in operands.items()}, {b: a for a, b in indices.items()})

    def of(self, expression: Expression) -> Any:
        def renamed(node: Expression) -> Expression:
            if isinstance(node, Access):
                return replace(node, operand=self.operands[node.operand])
            return node

        return transform(rename(expression, self.indices), renamed)


class Operand(NamedTuple):
    name: str
    type: StorageType
    leader: str | None = None  # the operand whose slots it has
    positions: tuple[int, ...] = ()  # in each level down to the last sparse one, if it has its own


@dataclass(frozen=True)
class Nest:
    """An assignment with all that its kernel is specialised to, and the sizes that it had."""

    assignment: Assignment
    operands: tuple[Operand, ...]
    sizes: tuple[tuple[Dimension, int], ...]
    target: Target
    tiled: frozenset[Dimension] = frozenset()  # the indices of the tiles that it runs on

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self:
        operands, leaders = [], dict(problem.typing.followers)
        for name, type in problem.types.items():
            storage, leader = problem.storages[name], leaders.get(name)
            levels = range(type.format.tail * (type.format.is_sparse and not leader))
            operands.append(Operand(name, type, leader, tuple(map(storage.positions, levels))))
        sizes = tuple((index, problem.length(index)) for index in problem.extents)
        return cls(problem.assignment, tuple(operands), sizes, target, frozenset(problem.tiles))

    @property
    def on_cpu(self) -> bool:
        return isinstance(self.target, Cpu)

    @cached_property
    def names(self) -> Names:
        return Names.fixed(self.assignment.accesses)

    @cached_property
    def anonymous(self) -> Nest:
        return self.renamed(self.names)

    def renamed(self, names: Names) -> Nest:
        """With its operands and its sizes in the order of their first use."""
        old, given = self.assignment, {each.name: each for each in self.operands}
        pattern = old.pattern and names.of(old.pattern)
        new = replace(old, output=names.of(old.output), value=names.of(old.value), pattern=pattern)
        operands = (
            Operand(names.operands[name], type, names.operands.get(leader or ""), positions)
            for name, type, leader, positions in map(given.__getitem__, self.names.operands)
        )
        sizes = ((names.indices[index], dict(self.sizes)[index]) for index in self.names.indices)
        tiled = frozenset(names.indices[index] for index in self.tiled)
        return Nest(new, tuple(operands), tuple(sizes), self.target, tiled)

    def shape(self, name: str, sizes: Mapping[Dimension, int]) -> tuple[int, ...]:
        access = next(each for each in self.assignment.accesses if each.operand == name)
        return tuple(sizes[index] for index in access.indices)

    def over(self, storages: Mapping[str, Storage]) -> Problem:
        leaders = tuple((each.name, each.leader) for each in self.operands if each.leader)
        return Problem(self.assignment, storages, followers=leaders)

    @cached_property
    def outline(self) -> Problem:
        """One with no arrays, for asking about indices and levels."""
        storages = {}
        for name, type, *_ in self.operands:
            shape = self.shape(name, dict(self.sizes))
            slots = [1] * len(val_shape(type.format, shape, 1))
            val = memory.layout(slots, type.val.dtype, range(len(slots)))
            storages[name] = typed(Storage(type.format, shape, (), val), type)
        return self.over(storages)


def typed(storage: Storage, type: StorageType) -> Storage:
    """Short axes and even sizes would give it a more particular type, and so other kernels."""
    vars(storage)["type"] = type
    return storage


def stored_level(problem: Problem, axis: Axis) -> int | None:
    """The number of the driver's level along an axis, if it has one that is not full."""
    if axis not in problem.axes:
        return None
    k = problem.axes.index(axis)
    return None if problem.sparse.format.levels[k].full else k


def has_one_position(problem: Problem, loops: Sequence[Loop], loop: Loop) -> bool:
    """Whether a loop is over a level that does not branch, under one that is not walked by runs."""
    if loop.axis not in problem.axes or loop.lookahead:
        return False
    k = problem.axes.index(loop.axis)
    by_runs = any(each.lookahead for each in loops if each.axis in problem.axes[k - 1 : k])
    return not (problem.sparse.format.levels[k].branches or by_runs)


@dataclass(frozen=True)
class Choices:
    """A strategy, less what follows from the rest: the schedule's windows and sliced loops."""

    schedule: Schedule
    split: Split = field(default_factory=Split)
    copies: tuple[tuple[Access, Pack], ...] = ()
    staged: bool = False
    contiguous: Dimension | None = None  # the fastest index of copies and of staged sums
    reassociates: bool = False  # whether it may

    @classmethod
    def of(cls, problem: Problem, strategy: Strategy) -> Self:
        """Less whatever would have no effect."""
        given = strategy.schedule.loops
        sums = output_depth(problem.assignment, given) < len(given)
        loops = tuple(
            Loop(loop.axis, spread=loop.spread)
            if has_one_position(problem, given, loop)
            else replace(loop, sliced=False, partial_sums=loop.partial_sums if sums else 1)
            for loop in given
        )
        schedule = replace(strategy.schedule, loops=loops, windows=frozenset())
        copies = tuple((each, pack._replace(reason="")) for each, pack in strategy.packed.items())
        staged = bool(strategy.staged)
        contiguous = strategy.vector if copies or staged else None
        return cls(schedule, strategy.split, copies, staged, contiguous)

    def renamed(self, names: Names) -> Choices:
        loops = (replace(each, axis=each.axis.at(names.indices)) for each in self.schedule.loops)
        return replace(
            self,
            schedule=replace(self.schedule, loops=tuple(loops)),
            split=replace(self.split, axis=self.split.axis and self.split.axis.at(names.indices)),
            copies=tuple((names.of(access), pack) for access, pack in self.copies),
            contiguous=self.contiguous and names.indices[self.contiguous],
        )

    def strategy(self, problem: Problem, target: Target) -> Given:
        levels = self.split.sliced_levels
        if self.schedule.share:
            format = problem.sparse.format
            levels = {0} if format.groups(0) else {1} if format.levels[0].full else {0, 1}
        sliced = {problem.axes[k] for k in levels}
        loops = tuple(replace(loop, sliced=loop.axis in sliced) for loop in self.schedule.loops)
        return Given(
            target,
            (problem.driver, problem.assignment.output),
            self.contiguous,
            replace(self.schedule, loops=loops, windows=self.split.windows),
            _REASON,
            self.split,
            {access: pack._replace(reason=_REASON) for access, pack in self.copies},
            "its schedule says so" if self.staged else None,
        )


@dataclass(frozen=True)
class Entry:
    nest: Nest
    choices: Choices
    any_size: bool = False
    fusion: str | None = None  # its label
    # By a loop's depth or a line's first word.
    lines: Mapping[int | str, int] = field(default_factory=dict, compare=False)

    @cached_property
    def anonymous(self) -> Entry:
        return Entry(self.nest.anonymous, self.choices.renamed(self.nest.names))

    def renamed(self, names: Names) -> Entry:
        return Entry(self.nest.renamed(names), self.choices.renamed(names))

    def following(self, other: Entry) -> Entry:
        """With the choices that were made for the same nest under other names."""
        choices = other.anonymous.choices.renamed(self.nest.names.inverse)
        return replace(self, choices=choices, any_size=other.any_size)

    def refusal(self, fault: Fault) -> Refusal:
        return Refusal(self.lines.get(fault.about) or self.lines["nest"], fault.kind, fault.reason)


@dataclass
class Group:
    """One nest; or a fusion's, with its label and the sizes of its tiles."""

    entries: list[Entry]
    label: str | None = None
    tiles: Mapping[Dimension, int] = field(default_factory=dict)


@dataclass
class Document:
    groups: list[Group] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group.entries]
