"""The caches of compiled kernels. `UST_CACHE_DIR` names the folder of the one on disk."""

from ust.codegen import cache as _disk
from ust.codegen.cache import CacheInfo, info
from ust.codegen.cpu import launch as _launch
from ust.codegen.cuda import launch as _cuda_launch
from ust.planner import kept as _kept

__all__ = ["CacheInfo", "clear", "info"]


def clear() -> None:
    """Forget every kernel, in this process and on disk."""
    _kept.forget()
    _cuda_launch.forget()
    _launch.forget()
    _disk.trim(0)
