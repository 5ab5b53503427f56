from .base import Level, LevelView, Value


class Dense(Level, name="dense"):
    """Every coordinate, found by arithmetic."""

    full = cuts = True

    def first(self, view: LevelView, parent: Value) -> Value:
        return parent * view.size

    def locate(self, view: LevelView, parent: Value, coordinate: Value) -> Value:
        return parent * view.size + (coordinate - view.origin)
