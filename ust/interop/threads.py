"""Running on torch's threads for torch's operands, so that two pools do not compete.

Other operands stay on our own. OpenMP's threads spin for milliseconds after each kernel, and would
keep those of NumPy's BLAS from their cores.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from ust.codegen.cpu import launch

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC

_settled = False


class TorchThreads:
    """Programs that are prepared inside run on torch's threads, if it is loaded."""

    def __enter__(self) -> None:
        if not _settled and hasattr(sys.modules.get("torch"), "Tensor"):
            _settle()
        self._token = launch.on_host_threads.set(True)

    def __exit__(self, *error: object) -> None:
        launch.on_host_threads.reset(self._token)


def _settle() -> None:
    global _settled
    _settled = True
    if not _was_forked():
        from .torch_dense import parallel_for

        launch.use_parallel_for(parallel_for())


def _was_forked() -> bool:
    """Before this module was imported. Linux knows; elsewhere only multiprocessing does."""
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        if int(flags) & _FORKED_WITHOUT_EXEC:
            return True
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _keep_our_own() -> None:
    global _settled
    _settled = True  # OpenMP hangs in a child whose parent has used it


os.register_at_fork(after_in_child=_keep_our_own)
