"""The libraries that only some features need."""

from importlib import import_module
from types import ModuleType

_EXTRAS = {"torch": "torch", "safetensors": "torch", "nvmath": "cusparse", "matplotlib": "plot"}


def require(library: str) -> ModuleType:
    """The library, or an error that says how to install it."""
    try:
        return import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:  # it is there, and broken
            raise
        remedy = f"in the ust folder, run pip install '.[{_EXTRAS[library]}]'"
        raise ModuleNotFoundError(f"this needs {library}; {remedy}", name=library) from None
