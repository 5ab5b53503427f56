"""`torch.compile(model, backend="ust")`. Importing Dynamo takes a second, so it waits for a use."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .graphs import Compiled

__all__ = ["Backend"]


class Backend:
    """A backend for `torch.compile` that keeps its graphs, and prints how each last ran.

    The search takes at most `budget` seconds for each distinct region. With 0 there is none.
    """

    def __init__(self, budget: float = 10.0) -> None:
        if not budget >= 0:
            raise ValueError(f"budget is a number of seconds, or 0 for no search, not {budget!r}")
        self.budget, self.graphs = budget, list["Compiled"]()

    def __call__(self, module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        from .graphs import lowered

        return lowered(module, inputs, self.budget, self.graphs.append)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.graphs))


def backend(
    module: Any,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What the name "ust" stands for. `options` are those of `Backend`, and `mode` is ignored."""
    if unknown := set(options or ()) - {"budget"}:
        raise ValueError(f'the only option of the backend "ust" is "budget", not {min(unknown)!r}')
    return Backend(**options or {})(module, inputs)


def register() -> None:
    """torch finds the backend through an entry point, unless ust runs without being installed."""
    if not entry_points(group="torch_dynamo_backends", name="ust"):
        import_module("torch._dynamo").register_backend(backend, "ust")
