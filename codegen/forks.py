"""A forked child has none of its parent's other threads, and must not wait for their locks."""

import sys
import threading
from functools import cached_property


def unlock_cached_properties() -> None:
    """Before Python 3.12, all the instances of a class compute a property under one lock."""
    modules = [module for name, module in sys.modules.items() if name.startswith("ust.")]
    classes = {
        each for module in modules for each in vars(module).values() if isinstance(each, type)
    }
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, cached_property):
            vars(member)["lock"] = threading.RLock()
