"""sGraphs: plans whose sizes and tile sizes are symbols, so that one stands for a family.

There are three levels. A kernel runs its steps on one tile at a time, a step keeps its result in
that tile's workspace unless another kernel reads it, and a step's expression lives in registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from ust.codegen.expression import ORIGIN, Access, Expression, Typed, rename, transform
from ust.formats.axes import Dimension

from .costs import PRICES, Cost, Number, Part, Sizes, nanoseconds
from .placement import Placement
from .program import Program, domain_of, indices_over
from .pruning import SHAPES, Pruner
from .steps import Step

_CALL = 10  # launches that a library call is worth
_VISIT = 100  # scalar steps that it takes to start on a tile
_L1, _L2 = 2**15, 2**19  # bytes that stay in each
_THREADS = 2  # the fewest that a plan should keep busy
_SLACK = 0.25  # tiles: how long the last thread to finish is expected to run on alone
_ROW, _EMPTY = 64, 0.1  # elements in a row of a register tile, and the price of a shorter one


@dataclass(frozen=True)
class Kernel:
    steps: tuple[Step, ...]
    tiled: tuple[Dimension, ...] = ()  # every step's output has these; none if there is one step
    library: bool = False
    local: frozenset[str] = frozenset()  # the outputs that no other kernel reads

    def cost(self, sizes: Sizes) -> Cost:
        return sizes.cached(self, self._cost)

    def _cost(self, sizes: Sizes) -> Cost:
        cost = sizes.total(self.steps)
        written = {step.name for step in self.steps}
        inputs = {each: step for step in self.steps for each in step.reads}
        streams = {
            x.operand: s.nbytes(x, sizes) for x, s in inputs.items() if x.operand not in written
        }
        for step in self.steps:
            if step.name not in self.local:
                streams[step.name] = step.nbytes(step.assignment.output, sizes)
        cost[Part.STREAMED] += sum(streams.values())
        cost[Part.WORKSPACE] += self.workspace(sizes)
        cost[Part.LAUNCHES] += (_CALL if self.library else 1) - len(self.steps)
        if self.library:
            cost[Part.LIBRARY], cost[Part.PRODUCTS] = cost[Part.PRODUCTS], sizes.zero
        if self.tiled:
            cost[Part.SCALAR] += self.tiles(sizes) * (_VISIT * len(self.steps))
            for step in self.steps:
                if step.lanes and step.lanes in self.tiled:  # each tile walks the pattern anew
                    walks = sizes.counts[domain_of(step.lanes)] - 1
                    cost[Part.SCALAR] += step.cost(sizes)[Part.SCALAR] * walks
            for access, step in self._shared.items():
                cost[Part.MOVED] += step.nbytes(access, sizes) * (self.tiles(sizes, access) - 1)
            if sizes.are_numbers:
                cost[Part.STALLS] = self._stalls(sizes, nanoseconds(cost))
        return cost

    @cached_property
    def _shared(self) -> dict[Access, Step]:
        """The inputs that several tiles each read in full."""
        return {
            access: step
            for step in self.steps
            for access in step.reads
            if not set(self.tiled) <= set(access.free)
            and (access in step.patterns or not step.follows_a_pattern)
        }

    def _stalls(self, sizes: Sizes, busy: Number) -> Number:
        """Waiting for what has left the cache, for the last thread, and in lanes that are empty."""
        stalls, far = sizes.zero, PRICES[Part.STREAMED]
        for access, step in self._shared.items():
            again = step.nbytes(access, sizes) * (self.tiles(sizes, access) - 1)
            stalls = stalls + far * again * (step.nbytes(access, sizes, self.tiled) > _L2)
        if not sizes.threads:  # tiles can still shrink, at no cost along what nothing lacks
            lacked = {x for each in self._shared for x in self.tiled if x not in each.free}
            most = sizes.volume(domain_of(index) for index in self.tiled if index not in lacked)
            most = most * math.prod(sizes.counts[domain_of(index)] for index in lacked)
            return stalls + busy * np.maximum(_THREADS / most - 1, 0)
        room, waves = self.workspace(sizes), self.tiles(sizes) / sizes.threads
        stalls = stalls + 2 * far * room * self.tiles(sizes) * ((room > _L2) + 0.1 * (room > _L1))
        for step in self.steps:
            if (last := step.lanes or step.columns) and last in self.tiled:
                side, domain = sizes.tiles[domain_of(last)], [domain_of(last)]
                empty = np.minimum(sizes.volume(domain), _ROW) / np.minimum(side, _ROW) - 1
                stalls = stalls + nanoseconds(step.cost(sizes)) * empty * _EMPTY
        slack = _SLACK * (sizes.threads > 1)
        return stalls + (busy + stalls) * ((np.ceil(waves) + slack) / waves - 1)

    def tiles(self, sizes: Sizes, sharing: Access | None = None) -> Number:
        """How many there are, or how many read the same part of an operand."""
        apart = sharing.free if sharing else ()
        return math.prod(sizes.counts[domain_of(x)] for x in self.tiled if x not in apart)

    def workspace(self, sizes: Sizes) -> Number:
        local = (step for step in self.steps if step.name in self.local)
        return sum(step.nbytes(step.assignment.output, sizes, self.tiled) for step in local)

    def text(self, sizes: Mapping[Dimension, int] | None = None) -> str:
        lines = [
            f"{step.assignment}"
            + (f", on the pattern of {step.assignment.pattern}" if step.assignment.pattern else "")
            + ", in the tile's workspace" * (step.name in self.local)
            + ", by the library" * self.library
            for step in self.steps
        ]
        sides = (f"{sizes[x]} of {x}" if sizes else str(x) for x in self.tiled)
        head = [f"for each tile of {', '.join(sides)}:"] * bool(self.tiled)
        return "\n  ".join([*head, *lines])


@dataclass(frozen=True, eq=False)
class SGraph:
    kernels: tuple[Kernel, ...]
    rewrites: frozenset[str]
    aligned: bool = True  # whether the tiles of each kernel's steps line up

    @cached_property
    def steps(self) -> list[Step]:
        return [step for kernel in self.kernels for step in kernel.steps]

    @property
    def pieces(self) -> tuple[Kernel, ...]:
        return self.kernels

    @property
    def calls_library(self) -> bool:
        return any(kernel.library for kernel in self.kernels)

    def cost(self, sizes: Sizes) -> Cost:
        return sizes.total(self.kernels)

    def memory(self, sizes: Sizes, tiled: bool = True) -> Number:
        """The bytes of all that it stores."""
        stored = (s for k in self.kernels for s in k.steps if not (tiled and s.name in k.local))
        return sum(step.nbytes(step.assignment.output, sizes) for step in stored)

    def inlined(self, output: Access) -> Expression:
        """What the plan computes for a result, with every intermediate written out."""
        taken = [index for step in self.steps for index in _indices(step)]
        values: dict[str, tuple[tuple[Dimension, ...], Expression]] = {}

        @cache
        def expanded(node: Expression) -> Expression:
            if not isinstance(node, Access) or node.operand not in values:
                return node
            indices, value = values[node.operand]
            return rename(value, dict(zip(indices, node.indices)))

        for step in self.steps:  # each binds indices of its own, so that none is captured
            own = step.assignment.output.indices
            bound = [index for index in _indices(step) if index not in own]
            taken += (fresh := indices_over(map(domain_of, bound), taken))
            value = transform(rename(step.assignment.value, dict(zip(bound, fresh))), expanded)
            is_result = step.name == output.operand
            values[step.name] = own, value if is_result else Typed(value, step.stored_as)
        return values[output.operand][1]

    def __str__(self) -> str:
        return "\n".join(kernel.text() for kernel in self.kernels)


def _indices(step: Step) -> list[Dimension]:
    bound = (index for each in step.reductions for index in each.indices)
    return list(dict.fromkeys([*step.assignment.output.free, *bound]))


class Grouper:
    """Grows kernels from the last step backwards, a step at a time."""

    def __init__(self, program: Program, pruner: Pruner) -> None:
        self.program, self.pruner = program, pruner
        self._renamed: dict[object, Step] = {}

    def sgraphs(self, placement: Placement, width: int) -> list[SGraph]:
        pruner, kernels = self.pruner, tuple(Kernel((step,)) for step in placement.steps)
        found = [boldest := SGraph(kernels, placement.form.rewrites)]
        for step in reversed(placement.steps):
            grown = {x: list(self._moves(x, step)) for x in dict.fromkeys([*found, boldest])}
            # Fusion often pays only at the last producer, so the plan that always fuses stays.
            fused = (each for each in grown[boldest] if each.aligned and not each.calls_library)
            boldest = next(fused, boldest)
            new = [each for moves in grown.values() for each in moves]
            pruner.counts["groupings"] += len(new)
            new = [each for each in new if not pruner.prunes(SHAPES, not each.aligned)]
            found = pruner.grown([*grown, *new], width, lambda each: each.aligned)
        return [each for each in dict.fromkeys([*found, boldest]) if each.aligned]

    def _moves(self, graph: SGraph, step: Step) -> Iterator[SGraph]:
        """The step joins the first kernel that reads it, or goes to a library."""
        kernels = list(graph.kernels)
        own = next(n for n, kernel in enumerate(kernels) if kernel.steps[-1] is step)
        readers = [n for n, k in enumerate(kernels) if any(step.name in s.inputs for s in k.steps)]
        if readers and not (consumer := kernels[readers[0]]).library:
            joined = self._joined(step, consumer, is_local=len(readers) == 1)
            fused = [joined if n == readers[0] else k for n, k in enumerate(kernels) if n != own]
            yield SGraph(tuple(fused), graph.rewrites, graph.aligned and bool(joined.tiled))
        if step.is_dense_product:
            kernels[own] = Kernel((step,), library=True)
            yield replace(graph, kernels=tuple(kernels))

    def _joined(self, step: Step, kernel: Kernel, is_local: bool) -> Kernel:
        """A tiled index must subscript the same axis of the step's output in every read."""
        reads = [x for each in kernel.steps for x in each.reads if x.operand == step.name]
        output, allowed = step.assignment.output, self._tileable(step)
        options = kernel.tiled if kernel.steps[1:] else self._tileable(kernel.steps[0])
        names = {
            index: readers[0]
            for index, *readers in zip(output.indices, *(each.indices for each in reads))
            if len(set(readers)) == 1 and readers[0] in options and index in allowed
        }
        tiled = tuple(index for index in options if index in names.values())
        local = kernel.local | ({step.name} if is_local else set())
        return Kernel((self._aligned(step, names), *kernel.steps), tiled, local=local)

    def _aligned(self, step: Step, names: Mapping[Dimension, Dimension]) -> Step:
        key = step, tuple(names.items())
        if key not in self._renamed:
            others = [index for index in _indices(step) if index not in names]
            fresh = indices_over(map(domain_of, others), names.values())
            self._renamed[key] = step.renamed({**names, **dict(zip(others, fresh))})
        return self._renamed[key]

    def _tileable(self, step: Step) -> tuple[Dimension, ...]:
        """A tile can cut a sparse operand only along the axis that it stores outermost."""
        patterns = {*step.patterns.values(), *filter(None, [step.assignment.pattern])}
        if len(patterns) > step.follows_a_pattern:  # a join runs alone
            return ()
        fixed = {
            index
            for each in patterns
            for axis, index in enumerate(each.indices)
            if axis != self.program.sparse[each.operand]
        }
        return tuple(x for x in step.assignment.output.indices if x != ORIGIN and x not in fixed)
