"""How to compute an assignment. A schedule is complete: lowering follows it and chooses nothing."""

from dataclasses import dataclass

from ust.formats.axes import Axis


class ScheduleError(ValueError):
    """A schedule that does not fit its assignment or its formats."""


@dataclass(frozen=True)
class Step:
    """One loop, whose body handles `copies` vectors of `lanes` iterations at once.

    It runs while that many are left or, if `masked`, while the last vector would not be empty.
    It leaves something for a masked step of its own width, which makes the tail predictable.
    """

    copies: int = 1
    lanes: int = 1
    masked: bool = False
    # It runs while any iteration is left, and copies past the end do the last one again.
    repeats: bool = False

    @property
    def size(self) -> int:
        return self.copies * self.lanes

    def __str__(self) -> str:
        return f"{self.copies}x{self.lanes}" + " masked" * self.masked + " repeating" * self.repeats


@dataclass(frozen=True)
class Loop:
    """The iterations along an axis. Each of `steps` goes on from where the one before stopped."""

    axis: Axis
    steps: tuple[Step, ...] = (Step(),)
    # In the last loop of a sum, how many accumulators its copies take turns on.
    partial_sums: int = 1
    # If set, a run of equal coordinates is one iteration, and this many are compared at once.
    lookahead: int = 0
    preloads: bool = False  # the copies of a step take their stored values from one vector load
    prefetch: int = 0  # if set, stored values and coordinates are fetched this many positions ahead
    # Beside a sparse operand, the dense rows of the iteration this much later are fetched now.
    anticipates: int = 0
    # Lanes take parents in the order of the level below, and walk it together.
    interleaved: bool = False
    sliced: bool = False  # a task takes only the positions in its slice
    spread: int = 0  # on a GPU, the axis of the grid that iterations lie along: 1, 2 or 3
    extent: int = 0  # if set, the axis is known to run from 0 to this
    jams: bool = False  # the copies of a step over stored positions share the loops inside
    # With several sparse operands, those whose coordinates it visits. The others are looked up.
    over: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        last = self.steps[-1]
        if (last.copies > 1 and not last.repeats) or (last.lanes > 1 and not last.masked):
            raise ScheduleError(f"the last step of `{self}` would leave iterations over")

    def __str__(self) -> str:
        flags = "preloads", "interleaved", "sliced", "jams"
        notes = [name for name in flags if getattr(self, name)]
        if self.over:
            notes.insert(0, f"over {' or '.join(self.over)}")
        if self.spread:
            notes.append(f"spread along {'xyz'[self.spread - 1]}")
        if self.extent:
            notes.append(f"up to {self.extent}")
        if self.prefetch:
            notes.append(f"fetching {self.prefetch} ahead")
        if self.anticipates:
            notes.append(f"fetching dense rows {self.anticipates} ahead")
        if self.lookahead:
            notes.append(f"by runs, looking {self.lookahead} ahead")
        if self.steps != (Step(),):
            notes.append(f"in steps of {', '.join(map(str, self.steps))}")
        if self.partial_sums > 1:
            notes.append(f"{self.partial_sums} partial sums")
        return f"for {self.axis}" + (f": {'; '.join(notes)}" if notes else "")


@dataclass(frozen=True)
class Schedule:
    """Loops from the outside in. A task visits only its own window of each axis in `windows`."""

    loops: tuple[Loop, ...]
    windows: frozenset[Axis] = frozenset()
    fused: bool = False  # whether a product and its addition are rounded once
    # The operands' levels that are looked up in a table by coordinate, and not by bisection.
    tables: frozenset[tuple[str, int]] = frozenset()
    # For a sparse result whose last index is reached out of order:
    workspace: int = 0  # how many tiers of flags mark its coordinates
    sweeps: bool = False  # the top tier is read whole, so nothing marks which parts of it are used
    drain: Loop | None = None  # a mask's loop that reads the workspace, in place of the marks
    lopsided: int = 0  # if set, terms that outnumber the mask this many times are searched instead
    # For GPUs:
    group: int = 1  # how many threads share a vector
    atomic: bool = False  # sums are added to an output that is clear already
    share: int = 0  # if set, each group takes this many positions of the sliced loop
    tiled: bool = False  # the last two loops, with the lanes of the first, are one tile product

    def __str__(self) -> str:
        lines = ["  " * depth + str(loop) for depth, loop in enumerate(self.loops)]
        if self.windows:
            lines.insert(0, f"in a window of {', '.join(sorted(map(str, self.windows)))}")
        notes = {
            "fused multiply-add": self.fused,
            **{f"a table of level {k} of {name}": True for name, k in sorted(self.tables)},
            f"a workspace with {self.workspace} tiers of marks": self.workspace and not self.drain,
            "a sweep of the top tier": self.sweeps,
            f"a workspace read by `{self.drain}`": self.drain,
            f"a search of segments {self.lopsided} times the mask's length": self.lopsided,
            f"groups of {self.group} threads": self.group > 1,
            f"shares of {self.share} entries": self.share,
            "atomic sums": self.atomic,
            "tile products in shared memory": self.tiled,
        }
        if any(notes.values()):
            lines.append(f"with {', '.join(note for note, holds in notes.items() if holds)}")
        return "\n".join(lines)
