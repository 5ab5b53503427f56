"""What choices that are made by timing share: turns on any device, progress, and a memory."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ust.codegen import cache
from ust.codegen.cuda.launch import gpu
from ust.codegen.target import host
from ust.formats.devices import Device
from ust.planner.threads import get_num_threads

from .interop import Library
from .timing import Call, format_seconds, take_turn

MARGIN = 1.02  # by which a newcomer must beat what the user has
PLAUSIBLE = 4.0  # times the best estimate, within which a candidate is timed
_GPU_CALLS = 5  # between two waits for the device


def machine(device: Device) -> object:
    """Equal where times carry over."""
    return (host(), get_num_threads()) if device is None else gpu(device)


def turn(call: Call, library: Library, warm_up: float = 0.002, timed: float = 0.003) -> float:
    """Seconds a call, with whatever it leaves on the library's stream."""
    if library.device is None:
        return take_turn(call, warm_up, timed)

    def batch() -> None:
        for _ in range(_GPU_CALLS):
            call()
        library.stream().synchronize()

    return take_turn(batch, warm_up, timed) / _GPU_CALLS


def remembered(name: str, key: object, decide: Callable[[], Any]) -> tuple[Any, bool]:
    """What `decide` gives, as JSON holds it; and whether that comes from an earlier run."""
    is_earlier = True

    def encoded() -> bytes:
        nonlocal is_earlier
        is_earlier = False
        return json.dumps(decide()).encode()

    return json.loads(cache.fetch(name, repr(key), encoded, compiles=False)), is_earlier


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[str, float], None]]:
    """A function of a stage and the share that is done. Only a terminal shows them."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda stage, done: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Redrawn on request only, since a thread of its own would disturb the timings.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(title, total=1)
        yield lambda stage, done: bar.update(
            task, description=f"{title}: {stage}", completed=done, refresh=True
        )


def standings(
    rows: Sequence[tuple[float | None, str, str]], chosen: int | None, heading: str
) -> list[str]:
    """A table, fastest first. A row has a trial's seconds, its other columns and a note."""
    lines = [f"  {'time':>8} {heading}"]
    for n in sorted(range(len(rows)), key=lambda n: rows[n][0] or math.inf):
        seconds, columns, note = rows[n]
        mark, time = "*" if n == chosen else " ", format_seconds(seconds) if seconds else "-"
        lines.append(f"{mark} {time:>8} {columns}" + (f"  [{note}]" if note else ""))
    return lines
