"""A progress bar, where there is a terminal to show one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ust.superopt.search import Progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda stage, done: None
        return
    import rich.console
    import rich.progress

    # Redrawn between stages only, since a thread of its own would disturb the timings.
    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=1)
        yield lambda stage, done: bar.update(
            task, description=f"Superoptimizing: {stage}", completed=done, refresh=True
        )
