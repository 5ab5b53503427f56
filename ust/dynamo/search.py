"""A region's pipeline: as it is written, or as the superoptimizer finds it fastest."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ust.codegen.expression import accesses
from ust.codegen.kernel.operators import converted
from ust.codegen.target import host
from ust.formats.dtypes import Array
from ust.planner import memory, threads
from ust.planner.formula import Formula
from ust.planner.fusion import Fusion
from ust.planner.pipeline import Pipeline

from .regions import RESULT, Layout, Region

_WORTH_A_SEARCH = 100_000  # nanoseconds of a region as it is written, for all its uses together
_LEAST_GAIN = 10_000  # in each use: smaller ones cannot be timed through Python


@lru_cache(maxsize=1024)
def as_written(region: Region) -> Pipeline:
    return _pipeline(region, region.as_written())


def best(region: Region, uses: int, budget: float) -> Pipeline:
    """A sparse product has one good plan, with whatever follows it in its loop."""
    written = as_written(region)
    read = {index for each in accesses(region.value) for index in each.indices}
    is_small = written.work < _LEAST_GAIN or written.work * uses < _WORTH_A_SEARCH
    if not budget or is_small or region.weights or len(written.groups) < 2:
        return written
    return _searched(region, budget) if read >= set(region.output.indices) else written


@lru_cache(maxsize=256)
def _searched(region: Region, budget: float) -> Pipeline:
    from ..superoptimizer import Settings, optimize

    random, written = np.random.default_rng(0), as_written(region)
    arrays = {name: _example(layout, random) for name, layout in region.layouts}
    launch, alarm = written.compile(), np.zeros(1, np.uint8)

    def unfused() -> list[Array]:
        launch(memory.scratch(written.working_bytes), *arrays.values(), alarm)
        return [arrays[RESULT]]

    formula = Formula(region.value, region.output.indices, region.dtype)
    operands = {name: array for name, array in arrays.items() if name != RESULT}
    settings = Settings(seconds=budget / 3, native=True)
    found = optimize([formula], operands, settings, unfused).executable
    return _pipeline(region, found.fusions) if found else written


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
    )


threads.on_change += as_written.cache_clear, _searched.cache_clear
