"""Fusions as one program with planned buffers: one native call on a CPU, one graph on a GPU.

Each assignment has at most one sparse pattern, which is sorted and unique. On a GPU, tiles are
left out, so every assignment is a kernel and every intermediate is stored.
"""

import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from ust.codegen.cuda import graphs
from ust.codegen.cuda import launch as gpu_launch
from ust.codegen.expression import Access, Assignment, Stored, accesses, masked, substitute
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering.reduction import ALARM
from ust.codegen.schedule import ScheduleError
from ust.codegen.stages import Place, Stage
from ust.codegen.target import Cpu, Target
from ust.formats.axes import Dimension
from ust.formats.dtypes import Array, DType
from ust.formats.storage import Storage

from .. import memory, overrides
from ..cpu_program import CpuProgram
from ..formulas import outputs
from ..gpu_program import GpuProgram
from ..problem import NO_HINTS, Hints, Problem
from ..program import SCRATCH, Step
from ..strategy import choose
from .arena import Arena
from .fusion import Fusion
from .launching import native_call, relocated
from .prefetching import fetching_ahead
from .tiling import Tiler, most_slots, tile_layout

_TEMPORARIES = "temporaries"


class Pipeline:
    """`results` gives the type that each is stored in. `patterns` names, for a sparse operand, the
    first one with its slots. A dense result is in C order unless `layouts` has another. The
    `aligned` operands start on a vector's boundary. Sparse ones that are `cold` are in no cache.

    A call takes the values of each of `inputs`: the operands, the results, and the alarm.
    """

    def __init__(
        self,
        fusions: Sequence[Fusion],
        operands: Mapping[str, Storage],
        results: Mapping[str, DType],
        target: Target,
        patterns: Mapping[str, str] | None = None,
        *,
        layouts: Mapping[str, Array] | None = None,
        aligned: Collection[str] = (),
        hints: Mapping[str, Hints] | None = None,
        cold: bool = False,
    ) -> None:
        self._layouts, self._hints, self._cold = layouts or {}, hints or {}, cold
        self._unaligned = {*operands, *results}.difference(aligned)
        self.target, self.results, self.storages = target, results, dict(operands)
        self.inputs = [*operands, *results, ALARM.name]
        self.groups: list[tuple[Fusion, list[Step]]] = []
        self.work, self.scratch_bytes, self.arena = 0.0, 0, Arena()
        self._places = {name: Place(name) for name in self.inputs}
        # For each sparse tensor, the operand whose slots it has, and where its indices are.
        self.slots = {
            name: ((patterns or {}).get(name, name), tuple(range(len(each.shape))))
            for name, each in operands.items()
            if not each.format.is_strided
        }
        if not isinstance(target, Cpu):
            fusions = [Fusion((each,)) for fusion in fusions for each in fusion.assignments]
        read = (e for fusion in fusions for each in fusion.assignments for e in each.accesses)
        shapes = {name: each.shape for name, each in operands.items()}
        shapes |= {name: each.shape for name, each in self._layouts.items()}
        self._extents = {d: n for e in read for d, n in zip(e.indices, shapes.get(e.operand, ()))}
        self._last_read = {
            access.operand: n
            for n, fusion in enumerate(fusions)
            for assignment in fusion.assignments
            for access in accesses(assignment.value)
        }
        for step, fusion in enumerate(fusions):
            self._now = step
            if fusion.tiles:
                self._add_tiled(fusion)
                continue
            for assignment in fusion.assignments:
                self._add(assignment)

    def __str__(self) -> str:
        lines = []
        for fusion, steps in self.groups:
            text = "\n".join(map(str, steps))
            head = str(fusion).partition("\n")[0]
            lines.append(f"{head}\n{textwrap.indent(text, '  ')}" if fusion.tiles else text)
        return "\n".join(lines)

    @property
    def stages(self) -> list[Stage]:
        found = (step.stage for _, steps in self.groups for step in steps)
        return list({id(stage): stage for stage in found}.values())

    @property
    def kernels(self) -> list[Kernel]:
        return [stage.kernel for stage in self.stages]

    @property
    def working_bytes(self) -> int:
        return self.scratch_bytes + self.arena.nbytes

    def compile(self, device: int | None = None) -> Callable[..., None]:
        """A function of `working_bytes` of memory and the inputs; on a GPU, of a stream first."""
        if device is None:
            return native_call(self.placed_stages, self.inputs, self.working_bytes, self.work)
        return graphs.replaying(
            gpu_launch.prepare(self.placed_stages, [SCRATCH, *self.inputs], device),
            len(self.stages),
        )

    @cached_property
    def placed_stages(self) -> list[Stage]:
        """Each program's own scratch comes first, and the tensors between programs after it."""

        def start(name: str, itemsize: int) -> Place:
            place = self._places.get(name, Place(name))
            if place.memory != _TEMPORARIES:
                return place
            return Place(SCRATCH, place.offset + self.scratch_bytes // itemsize)

        return [relocated(stage, start) for stage in self.stages]

    def _add(self, assignment: Assignment, order: Sequence[Dimension] | None = None) -> None:
        self._define(assignment, {}, order)
        problem = self._problem(assignment)
        kind = CpuProgram if isinstance(self.target, Cpu) else GpuProgram
        strategy = choose(problem, self.target)
        strategy = fetching_ahead(problem, strategy) if self._cold else strategy
        packed = {
            access: pack
            for access, pack in strategy.packed.items()
            if not pack.optional or self._places[access.operand].memory in self._unaligned
        }
        program = kind(problem, replace(strategy, packed=packed), list(problem.types))
        self.work += problem.work
        self.scratch_bytes = max(self.scratch_bytes, program.scratch_bytes)
        self.groups.append((Fusion((assignment,)), program.steps))

    def _add_tiled(self, fusion: Fusion) -> None:
        assert isinstance(self.target, Cpu)
        tiler = Tiler(overrides.adviser.tiles(fusion, self._extents), self.target, self._hoist)
        fusion = replace(fusion, tiles=tuple(tiler.tiles.items()))
        written: dict[str, Access] = {}
        for assignment in fusion.assignments:
            _check_reads(assignment, written, tiler.tiles)
            name = assignment.output.operand
            inside = name not in self.results and self._last_read.get(name, self._now) == self._now
            if nbytes := self._define(assignment, tiler.tiles if inside else {}):
                tiler.workspaces[name] = nbytes
            tiler.expand(self._problem(assignment))
            written[name] = assignment.output
        for name, nbytes in tiler.workspaces.items():
            dtype = next(p.storages[name].val.dtype for p, _, _ in tiler.parts if name in p.types)
            self._reserve(name, nbytes * tiler.threads, dtype)
        self.work += sum(problem.work for problem, _, _ in tiler.parts) * tiler.count
        self.groups.append((fusion, tiler.steps(self._places)))

    def _hoist(self, access: Access, order: Sequence[Dimension]) -> tuple[Access, Storage]:
        packed = Access(f"{access.operand}_packed{len(self.groups)}", access.indices)
        self._add(Assignment(packed, access, self.storages[access.operand].val.dtype), order)
        return packed, self.storages[packed.operand]

    def _reserve(self, name: str, nbytes: int, dtype: DType) -> None:
        start = self.arena.take(nbytes, self._now, self._last_read.get(name, self._now))
        self._places[name] = Place(_TEMPORARIES, start // dtype.itemsize)

    def _define(
        self,
        assignment: Assignment,
        tiles: Mapping[Dimension, int],
        order: Sequence[Dimension] | None = None,
    ) -> int:
        """Lay the output out. If it needs only one tile's room, give that many bytes."""
        output, pattern, name = assignment.output, assignment.pattern, assignment.output.operand
        dtype, read = self.results.get(name, assignment.dtype), assignment.accesses[:-1]
        extents = self._extents
        extents |= {d: n for e in read for d, n in zip(e.indices, self.storages[e.operand].shape)}
        shape, order = tuple(extents[d] for d in output.indices), order or output.indices
        if pattern is None:
            in_order = memory.layout(shape, dtype, range(len(shape)))
            storage = Storage.dense(self._layouts.get(name, in_order))
            axes: list[Dimension | None] = list(output.indices)
            ranks = [order.index(index) for index in output.indices]
        else:
            source = self.storages[pattern.operand]
            format = outputs.slot_format(source.format, pattern.indices, output.indices)
            storage = outputs.in_slots(source, format, shape, dtype)
            extra = [index for index in output.indices if index not in pattern.indices]
            axes = [*[None] * (storage.val.ndim - len(extra)), *extra]
            first = min(output.indices.index(d) for d in pattern.indices if d in output.indices)
            ranks = [first if d is None or name in self.results else order.index(d) for d in axes]
            owner, places = self.slots[pattern.operand]
            whole = set(pattern.indices) <= set(output.indices)
            own = tuple(output.indices.index(pattern.indices[d]) for d in places) if whole else ()
            self.slots[name] = (owner, own) if whole else (name, tuple(range(len(shape))))
        if name in self.results:
            self.storages[name] = storage
            return 0
        sizes = [min(n, tiles.get(d, n) if d else n) for d, n in zip(axes, storage.val.shape)]
        if pattern and (tiled := tiles.keys() & set(pattern.indices)):
            root = source.format.axes_over(pattern.indices)[0]
            by_root = tiled == {root} and source.format.levels[0].full and not source.format.head
            if by_root and not source.format.is_coded:
                sizes[0] = most_slots(source, tiles[next(iter(tiled))])
            else:
                tiles, sizes = {}, list(storage.val.shape)
        by_rank = sorted(range(len(axes)), key=ranks.__getitem__)
        lanes = 1 if pattern else self.target.lanes(dtype)
        layout, nbytes = tile_layout(storage.val.shape, sizes, dtype, by_rank, lanes)
        self.storages[name] = replace(storage, val=layout)
        if not tiles:
            self._reserve(name, nbytes, dtype)
        return nbytes if tiles else 0

    def _viewed(self, access: Access) -> Access:
        """An operand with `ORIGIN` or an index twice, as a view that has neither."""
        if access.indices == access.free:
            return access
        if access.operand in self.slots or access.operand not in self.inputs:
            raise ScheduleError(f"only a dense operand can be read as `{access}`")
        array = self.storages[access.operand].strided
        name = f"{access.operand}_view{len(self._places)}"
        steps = list(zip(access.indices, array.strides))
        strides = [sum(stride for d, stride in steps if d == index) for index in access.free]
        shape = [array.shape[access.indices.index(index)] for index in access.free]
        self.storages[name] = Storage.dense(memory.without_data(shape, array.dtype, strides))
        self._places[name] = self._places[access.operand]
        return Access(name, access.free)

    def _leader(self, access: Access) -> Access:
        owner, places = self.slots[access.operand]
        return Access(owner, tuple(access.indices[d] for d in places))

    def _problem(self, assignment: Assignment) -> Problem:
        """The operand whose slots the sparse tensors have leads, whether or not it is read."""
        views = {each: self._viewed(each) for each in accesses(assignment.value)}
        assignment = replace(assignment, value=substitute(assignment.value, views))
        sparse = (each for each in assignment.accesses[:-1] if each.operand in self.slots)
        leaders = {each: self._leader(each) for each in sparse}
        if len(set(leaders.values())) > 1:
            raise ScheduleError(f"`{assignment}` has more than one sparse pattern")
        followers = {each: leader for each, leader in leaders.items() if each != leader}
        led = {each: masked(Stored(leader), each) for each, leader in followers.items()}
        pattern = assignment.pattern and leaders[assignment.pattern]
        assignment = replace(assignment, value=substitute(assignment.value, led), pattern=pattern)
        names = tuple((each.operand, leader.operand) for each, leader in followers.items())
        hints = next(
            (self._hints[e.operand] for e in leaders if e.operand in self._hints), NO_HINTS
        )
        return Problem(assignment, dict(self.storages), hints, names)


def _check_reads(
    assignment: Assignment, written: Mapping[str, Access], tiled: Collection[Dimension]
) -> None:
    for access in accesses(assignment.value):
        pairs = zip(written.get(access.operand, access).indices, access.indices)
        if any(ours != theirs for ours, theirs in pairs if ours in tiled or theirs in tiled):
            raise ScheduleError(f"`{access}` reads outside the tile that has been computed")
