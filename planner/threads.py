"""How many threads a job gets."""

import operator
import os
from contextvars import ContextVar

from ust.codegen.cpu.runtime import MAX_THREADS

from . import kept

# Work is measured in nanoseconds on one core, roughly.
_WORTH_A_THREAD = 4_000
_WORTH_THE_GIL = 5_000

_count: int | None = None
# If set, every job gets this many threads: a check divides small operands as it would large ones.
pretended = ContextVar("pretended", default=0)


def get_num_threads() -> int:
    """The most threads that a kernel uses: `UST_NUM_THREADS`, or else every core allowed."""
    global _count
    if _count is None:
        asked = os.environ.get("UST_NUM_THREADS", "").strip()
        if asked and not asked.isdecimal():
            raise ValueError(f"UST_NUM_THREADS must be a number of threads, not {asked!r}")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        _count = _checked(int(asked)) if asked else min(cores or 1, MAX_THREADS)
    return _count


def set_num_threads(count: int) -> None:
    """Limit the threads of later calls. No other library's count changes."""
    global _count
    _count = _checked(operator.index(count))
    kept.forget()


def threads_for(work: float) -> int:
    return pretended.get() or max(1, min(get_num_threads(), int(work // _WORTH_A_THREAD)))


def is_brief(work: float) -> bool:
    return work < _WORTH_THE_GIL


def _checked(count: int) -> int:
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    return count
