"""What this machine can do at best, measured by two generated kernels once in each process."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ust.codegen.cpu import launch
from ust.codegen.kernel.algebra import apply, broadcast, constant, load, ramp
from ust.codegen.kernel.builder import KernelBuilder, parameter
from ust.codegen.kernel.nodes import Buffer, Kernel
from ust.codegen.stages import Place, Stage
from ust.codegen.target import host
from ust.formats.dtypes import FLOAT32
from ust.planner import memory
from ust.planner.threads import get_num_threads

from ..interop.threads import TorchThreads
from ..timing import take_turn

_SOURCE, _TOTALS = Buffer("source", FLOAT32), Buffer("totals", FLOAT32, writable=True)
_CHAINS = 12  # independent sums, so that none waits for another
_ROUNDS = 2**16
_LEAST_BYTES, _MOST_BYTES, _BYTES_A_CALL = 2**14, 2**28, 2**24
_TURNS = 5


class Roofline(NamedTuple):
    flops: float  # a second, in float32
    bandwidth: float  # bytes read a second, from a working set of `nbytes`
    nbytes: int
    threads: int

    def __str__(self) -> str:
        return (
            f"{self.flops / 1e9:.0f} GFLOP/s in float32, and {self.bandwidth / 1e9:.0f} GB/s over "
            f"{self.nbytes // 1024:,} KiB, on {self.threads} threads"
        )


def roofline(nbytes: int = _MOST_BYTES) -> Roofline:
    """The peak rates on `get_num_threads()` threads, for data of about this size."""
    size = 1 << min(max(nbytes, _LEAST_BYTES), _MOST_BYTES).bit_length() - 1
    threads = get_num_threads()
    return Roofline(_rate(0, threads), _rate(size, threads), size, threads)


@cache
def _rate(nbytes: int, threads: int) -> float:
    """Of reading so many bytes; or, with none, of arithmetic."""
    width = _CHAINS * host().lanes(FLOAT32)
    share = max(nbytes // FLOAT32.itemsize // threads // width, 1) * width
    rounds = max(_BYTES_A_CALL // nbytes, 1) if nbytes else _ROUNDS
    source, totals = (
        memory.aligned((threads * n,), FLOAT32, None, threads * n * FLOAT32.itemsize)
        for n in (share, width)
    )
    source.fill(1)
    buffers = {
        _SOURCE.name: [Place(source, n * share) for n in range(threads)],
        _TOTALS.name: [Place(totals, n * width) for n in range(threads)],
    }
    scalars = {"rounds": rounds, "share": share}
    stage = Stage(_kernel(bool(nbytes)), buffers, scalars, threads, threads)
    with TorchThreads():
        turn = partial(take_turn, launch.prepare([stage], (), brief=False), 0.002, 0.002)
    done = threads * rounds * (share * FLOAT32.itemsize if nbytes else 2 * width)
    return done / min(turn() for _ in range(_TURNS))


@cache
def _kernel(reads: bool) -> Kernel:
    builder, lanes = KernelBuilder(), host().lanes(FLOAT32)
    places = [ramp(constant(n * lanes), lanes) for n in range(_CHAINS)]
    sums = [builder.variable("sum", load(_SOURCE, place)) for place in places]
    half = broadcast(constant(np.float32(0.5), FLOAT32), lanes)
    for _ in builder.count("round", 0, parameter("rounds")):
        for start in builder.count("start", 0, parameter("share") if reads else 1, _CHAINS * lanes):
            for total, place in zip(sums, places):
                read = total + load(_SOURCE, place + start)
                builder.assign(total, read if reads else apply("muladd", total, half, half))
    for total, place in zip(sums, places):
        builder.store(_TOTALS, place, total)
    return builder.finish("roofline")
