"""The libraries that only some features need."""

from importlib import import_module
from types import ModuleType

# What to install for each, and the extra that has it.
_PACKAGES = {
    "torch": ("torch", "torch"),
    "safetensors": ("safetensors", "torch"),
    "nvmath": ("nvmath-python", "cusparse"),
    "matplotlib": ("matplotlib", "plot"),
}


def require(library: str) -> ModuleType:
    """The library, or an error that says how to install it."""
    try:
        return import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:  # it is there, and broken
            raise
        package, extra = _PACKAGES[library]
        remedy = f"run pip install {package}, or in a clone of ust, pip install '.[{extra}]'"
        raise ModuleNotFoundError(f"this needs {library}; {remedy}", name=library) from None
