"""A region's pipeline: as it is written, or as the superoptimizer finds it fastest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ust.codegen.expression import Access, Literal, accesses, substitute
from ust.codegen.kernel.operators import converted
from ust.codegen.target import host
from ust.formats.dtypes import Array
from ust.planner import kept, memory, threads
from ust.planner.formulas.formula import Formula
from ust.planner.pipelines.fusion import Fusion
from ust.planner.pipelines.layers import BAND
from ust.planner.pipelines.pipeline import Pipeline

from .regions import RESULT, Layout, Region

_WORTH_A_SEARCH = 200_000  # nanoseconds of a region as it is written, for all its uses together
_LEAST_WORK = 60_000  # in each use, for a gain to show when it is timed through Python


def best(region: Region, uses: int, budget: float) -> Pipeline:
    """A sparse product has one good plan, with whatever follows it in its loop."""
    if region.weights:  # which a cache would keep alive
        return _pipeline(region, _banded(region))
    written = _as_written(region)
    read = {index for each in accesses(region.value) for index in each.indices}
    is_small = written.work < _LEAST_WORK or written.work * uses < _WORTH_A_SEARCH
    if not budget or is_small or len(written.groups) < 2:
        return written
    return _searched(region, budget) if read >= set(region.output.indices) else written


def _banded(region: Region) -> list[Fusion]:
    """Many tokens are taken a band at a time, so that those in use stay near the core."""
    fusions, count = region.as_written(), threads.get_num_threads()
    steps = tuple(each for fusion in fusions for each in fusion.assignments)
    sparse = {name: weight.storage.format for name, weight in region.weights}
    walked = {d for e in accesses(region.value) if e.operand in sparse for d in e.indices}
    shared = set(region.output.indices).intersection(*(each.output.indices for each in steps))
    extents = {index: extent for index, extent in region.extents if index in shared - walked}
    token = max(extents, key=extents.__getitem__, default=None)
    if token is None or any(each.levels[-1].interleaves for each in sparse.values()):
        return fusions
    # Threads take whole bands, so each needs several, or all the same number.
    bands = -(-extents[token] // BAND)
    is_even = bands >= 4 * count or (bands > 1 and not bands % count)
    return [Fusion(steps, ((token, BAND),))] if is_even else fusions


@lru_cache(maxsize=1024)
def _as_written(region: Region) -> Pipeline:
    return _pipeline(region, region.as_written())


@lru_cache(maxsize=256)
def _searched(region: Region, budget: float) -> Pipeline:
    from ..superoptimizer import Settings, optimize

    random, written = np.random.default_rng(0), _as_written(region)
    arrays = {name: _example(layout, random) for name, layout in region.layouts}
    launch, alarm = written.compile(), np.zeros(1, np.uint8)

    def unfused() -> list[Array]:
        launch(memory.scratch(written.working_bytes), *arrays.values(), alarm)
        return [arrays[RESULT]]

    formula = Formula(region.value, region.output.indices, region.dtype)
    operands = {name: array for name, array in arrays.items() if name != RESULT}
    settings = Settings(seconds=budget / 3, native=True)
    found = optimize([formula], operands, settings, unfused).executable
    if found is None:
        return written
    sizes = {Access(name, immediate=True): Literal(n) for name, n in found.problem.sizes.items()}

    def sized(fusion: Fusion) -> Fusion:
        steps = (replace(x, value=substitute(x.value, sizes)) for x in fusion.assignments)
        return replace(fusion, assignments=tuple(steps))

    return _pipeline(region, list(map(sized, found.fusions)))


def _example(layout: Layout, random: np.random.Generator) -> Array:
    """Positive, so that roots and logarithms raise no alarm."""
    nbytes = len(memory.reach(layout.array))
    flat = memory.aligned((nbytes // layout.dtype.itemsize,), layout.dtype, None, nbytes)
    flat[...] = converted(abs(random.standard_normal(flat.size)) + 0.1, layout.dtype)
    return np.ndarray(layout.shape, layout.dtype, flat.view(np.uint8), 0, layout.array.strides)


def _pipeline(region: Region, fusions: Sequence[Fusion]) -> Pipeline:
    return Pipeline(
        fusions,
        region.operands,
        {RESULT: region.dtype},
        host(),
        layouts={RESULT: dict(region.layouts)[RESULT].array},
        aligned=region.aligned,
        hints={name: weight.hints for name, weight in region.weights},
        cold=True,  # the rest of the model has run since they were last read
    )


kept.on_forget += _as_written.cache_clear, _searched.cache_clear
