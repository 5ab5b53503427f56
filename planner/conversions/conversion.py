"""Changing a tensor's format."""

from dataclasses import replace

from ust.formats.axes import Dimension, as_quotient
from ust.formats.dtypes import DType, accumulator_type
from ust.formats.format import TensorFormat
from ust.formats.storage import Storage

from .allocation import batched, fits_axes, narrowed
from .coding import encoded
from .cpu_jobs import run_on_cpu
from .gpu_jobs import GpuJob
from .passes import Pass
from .routes import listing, route_for


def convert(
    source: Storage, target: TensorFormat, dtype: DType, keeps_fill: bool = False
) -> Storage:
    """A sorted, unique copy that shares nothing with `source`. Zero fill is dropped unless kept."""
    # Indices that are too narrow for their axis may still hold the coordinates that occur.
    wide = target.plain if fits_axes(target.plain, source.shape) else target.plain.without_widths
    result = _follow(to_convert(source, dtype), wide, keeps_fill).astype(dtype)
    if wide is not target.plain:
        result = narrowed(result, target.plain)
    if target.is_coded:
        return encoded(result, target)
    if target.head:
        return batched(result, target)
    inside = target.inverse.derived and target.is_flat and _ends_sparse(target)
    return replace(result, inside=True) if inside else result


def _ends_sparse(format: TensorFormat) -> bool:
    """Whether only sparse levels can leave the tensor, which those that ust wrote never do."""
    full = [axis for axis, level in zip(format.axes, format.levels) if level.full]
    return all(isinstance(as_quotient(axis)[0], Dimension) for axis in full)


def listed(source: Storage) -> Storage:
    """The entries as COO in storage order, with duplicates kept apart."""
    return _run(listing(source), source)


def to_convert(source: Storage, dtype: DType) -> Storage:
    """The source with values of the type that its duplicates add up in."""
    cast = source.astype(dtype)
    return cast if source.format.is_unique else cast.astype(accumulator_type(dtype))


def _follow(source: Storage, target: TensorFormat, keeps_fill: bool) -> Storage:
    for step in route_for(source, target, source.device is not None, keeps_fill):
        source = _run(step, source)
    return source


def _run(step: Pass, source: Storage) -> Storage:
    return run_on_cpu(step, source) if source.device is None else GpuJob(step, source).run()
