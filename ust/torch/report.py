"""What `inject` did with each weight, and why."""

from dataclasses import dataclass

from ust.formats.format import TensorFormat

from ..timing import format_seconds


@dataclass(frozen=True)
class LayerReport:
    """Times are those of all the weight's products on the example inputs, if it was measured."""

    name: str
    shape: tuple[int, ...]
    sparsity: float
    format: TensorFormat | None  # None if it is dense
    reason: str
    bytes_before: int
    bytes_after: int
    seconds_before: float | None = None
    seconds_after: float | None = None


@dataclass(frozen=True, repr=False)
class Report:
    layers: list[LayerReport]

    def __getitem__(self, name: str) -> LayerReport:
        """By the name of the weight, or of its module."""
        for layer in self.layers:
            if layer.name in (name, f"{name}.weight".lstrip(".")):
                return layer
        raise KeyError(name)

    def __repr__(self) -> str:
        layers = self.layers
        formats = list(dict.fromkeys(str(each.format) for each in layers if each.format))
        rows = [["weight", "shape", "zeros", "stored", "time", "after", "bytes", "after", "reason"]]
        for each in layers:
            stored = f"[{formats.index(str(each.format)) + 1}]" if each.format else "dense"
            times = (_seconds(each.seconds_before), _seconds(each.seconds_after))
            sizes = (_bytes(each.bytes_before), _bytes(each.bytes_after))
            shape = "x".join(map(str, each.shape))
            rows.append(
                [each.name, shape, f"{each.sparsity:.1%}", stored, *times, *sizes, each.reason]
            )
        totals = [
            show(sum(getattr(each, f"{unit}_{when}") or 0 for each in layers))
            for unit, show in (("seconds", _seconds), ("bytes", _bytes))
            for when in ("before", "after")
        ]
        sparse = sum(each.format is not None for each in layers)
        rows.append([f"{sparse} of {len(layers)} sparse", "", "", "", *totals, ""])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), reason]).rstrip()
            for name, *cells, reason in rows
        ]
        return "\n".join([*lines, *(f"[{n}] {format}" for n, format in enumerate(formats, 1))])


def _seconds(seconds: float | None) -> str:
    return format_seconds(seconds) if seconds else "-"


def _bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * size:
            return f"{count / size:.3g} {unit}"
    return f"{count:.0f} B"
