"""Vector lanes for the last loop of an `Append`, where a mask can pack what the lanes keep."""

from collections.abc import Mapping
from dataclasses import replace

from ust.codegen.expression import accesses
from ust.codegen.lowering.zipping import MOST_ZIPPED
from ust.codegen.schedule import Loop, Schedule, Step
from ust.codegen.target import Cpu
from ust.formats.storage import Storage

from .estimates import volume
from .steps import Append

_PREFETCH = 256  # positions
_ZIPPED_LANES = 16
_SHORT_UNION = 6  # entries under a parent, below which half of the lanes are enough
_CACHED_TABLE = 2**17  # coordinates
_LOPSIDED = 8  # times the other side's entries, beyond which a side is better searched


def vectorised(step: Append, storages: Mapping[str, Storage], cpu: Cpu) -> Append:
    last = step.schedule.loops[-1]
    if not cpu.mask_registers or step.assignment.reductions or not last.over or last.lookahead:
        return step
    lanes = _Lanes(step, storages)
    return replace(step, schedule=lanes.zipping() if lanes.suit_zipping() else lanes.following(cpu))


class _Lanes:
    def __init__(self, step: Append, storages: Mapping[str, Storage]) -> None:
        self.step, self.storages, self.schedule = step, storages, step.schedule
        *self.above, self.last = step.schedule.loops
        self.leaders = [
            each
            for each in accesses(step.assignment.value)
            if each.operand not in dict(step.followers) and storages[each.operand].format.is_sparse
        ]

    def stored(self, loop: Loop) -> dict[str, int]:
        """The operands that store the loop's coordinates, each with the level that does."""
        formats = ((each, self.storages[each.operand].format) for each in self.leaders)
        return {
            access.operand: k
            for access, format in formats
            for k, axis in enumerate(format.axes_over(access.indices))
            if axis == loop.axis and not format.levels[k].full
        }

    def sought(self, loop: Loop) -> set[tuple[str, int]]:
        return {(name, k) for name, k in self.stored(loop).items() if name not in loop.over}

    def following(self, cpu: Cpu) -> Schedule:
        """Lanes along the one operand that leads, if any others are in tables."""
        if len(self.last.over) > 1 or not self.sought(self.last) <= self.schedule.tables:
            return self.schedule
        loops, depth, (name,) = list(self.schedule.loops), -1, self.last.over
        format, k = self.storages[name].format, self.stored(self.last)[name]
        if not format.levels[k].branches and not any(each.lookahead for each in loops):
            run = format.run(k)
            if len(self.leaders) > 1 or not format.groups(run.start):
                return self.schedule
            depth = -len(run)
        lanes = cpu.vector_bytes // max(8, self.step.dtype.itemsize)
        loops[depth] = _in_lanes(loops[depth], lanes)
        return replace(self.schedule, loops=tuple(loops))

    def suit_zipping(self) -> bool:
        """A union of two does. So does an intersection, if looking one side up would be slower."""
        size, stored = volume(self.last.axis.dimensions, self.step.extents), self.stored(self.last)
        if len(stored) != 2 or size > MOST_ZIPPED:
            return False
        if len(self.last.over) == 2:
            return True
        ((other, _),), (leader,) = self.sought(self.last), self.last.over
        # Otherwise one segment would be walked again for each of the other side's.
        alike = len({frozenset(each.indices) for each in self.leaders}) == 1
        balanced = self.storages[other].val.size <= _LOPSIDED * self.storages[leader].val.size
        in_tables = all(self.sought(loop) <= self.schedule.tables for loop in self.schedule.loops)
        return alike and balanced and not (in_tables and size <= _CACHED_TABLE)

    def zipping(self) -> Schedule:
        names = tuple(self.stored(self.last))
        entries = sum(self.storages[name].val.size for name in names)
        parents = volume(set(self.step.extents) - self.last.axis.dimensions, self.step.extents)
        is_narrow = entries < _SHORT_UNION * parents or self.step.dtype.itemsize > 8
        last = _in_lanes(replace(self.last, over=names), _ZIPPED_LANES >> is_narrow)
        loops = (*(self._merging(loop, names) for loop in self.above), last)
        tables = self.schedule.tables & set().union(*map(self.sought, loops))
        return replace(self.schedule, loops=loops, tables=tables)

    def _merging(self, loop: Loop, names: tuple[str, ...]) -> Loop:
        """A loop above walks both sides too, where both are stored."""
        stored = self.stored(loop)
        over = names if loop.over and tuple(stored) == names else loop.over
        has_runs = any(self.storages[name].format.groups(stored[name]) for name in over)
        return replace(loop, over=over, lookahead=_ZIPPED_LANES * has_runs)


def _in_lanes(loop: Loop, lanes: int) -> Loop:
    return replace(loop, steps=(Step(1, lanes, masked=True),), prefetch=_PREFETCH)
