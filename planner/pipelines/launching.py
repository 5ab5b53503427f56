"""Stages that were planned apart, in one block of memory and one native call."""

from collections.abc import Callable, Sequence

from ust.codegen.cpu import launch
from ust.codegen.kernel.nodes import Buffer
from ust.codegen.stages import PerTask, Place, Stage

from .. import memory
from ..program import SCRATCH
from ..threads import is_brief


def relocated(stage: Stage, start: Callable[[str, int], Place]) -> Stage:
    """`start` says where a named memory is, for elements of so many bytes."""

    def moved(place: PerTask[Place], itemsize: int) -> PerTask[Place]:
        if isinstance(place, list):
            return [moved(each, itemsize) for each in place]  # type: ignore[misc]
        if not isinstance(place.memory, str):
            return place
        within, offset = start(place.memory, itemsize)
        return Place(within, offset + place.offset)

    buffers = (each for each in stage.kernel.parameters if isinstance(each, Buffer))
    return stage._replace(
        buffers={x.name: moved(stage.buffers[x.name], x.dtype.itemsize) for x in buffers}
    )


def native_call(
    stages: Sequence[Stage], inputs: Sequence[str], nbytes: int, work: float
) -> Callable[..., None]:
    """A function of `nbytes` of memory and the inputs."""
    if nbytes > memory.PHYSICAL:
        raise memory.refusal(nbytes, "the intermediates", "compute a part at a time")
    return launch.prepare(stages, [SCRATCH, *inputs], is_brief(work))
