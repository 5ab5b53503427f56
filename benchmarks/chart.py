"""Draw the first table of docs/speed.md as a chart, so that each figure is written only once."""

from pathlib import Path
from typing import NamedTuple

import click
import matplotlib
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

DOCS = Path(__file__).parents[1] / "docs"
TIMES = "\N{MULTIPLICATION SIGN}"
# The page shows through, so each colour has to stand out from both white and black.
INK, AHEAD, BEHIND, WORST = "#767d86", "#4a90d9", "#d9604c", "#d98a00"
STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "text.parse_math": False,
    "svg.hashsalt": "",  # the same table gives the same file
}


class Row(NamedTuple):
    work: str
    mean: float
    worst: float | None


def first_table(page: Path) -> list[Row]:
    """Its columns are Work, Against, Mean and Worst. Links and other markup are dropped."""
    cells: list[list[str]] = []
    for token in MarkdownIt().enable("table").parse(page.read_text("utf-8")):
        if token.type == "table_close":
            break
        if token.type == "tr_open":
            cells.append([])
        elif token.type == "inline" and cells:
            cells[-1].append("".join(child.content for child in token.children or ()))
    if not cells or cells[0] != ["Work", "Against", "Mean", "Worst"]:
        raise click.ClickException(f"{page}: the first table is not Work, Against, Mean, Worst")
    return [
        Row(work, _ratio(mean), _ratio(worst) if worst else None)
        for work, _, mean, worst in cells[1:]
    ]


def _ratio(cell: str) -> float:
    return float(cell.removesuffix(TIMES).replace(",", ""))


def chart(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    ax, places, means = figure.add_subplot(), range(len(rows)), [row.mean for row in rows]
    colours = [AHEAD if mean >= 1 else BEHIND for mean in means]
    bars = ax.barh(places, [mean - 1 for mean in means], 0.6, left=1, color=colours)
    worst = {place: row.worst for place, row in enumerate(rows) if row.worst}
    marks = ax.scatter([*worst.values()], [*worst], 28, WORST, marker="D", zorder=3)
    ax.axvline(1, color=INK, linewidth=1)
    for place, mean in enumerate(means):
        text, end = f"{mean:.3g}{TIMES}", max(mean, 1)
        ax.annotate(text, (end, place), (7, 0), textcoords="offset points", va="center_baseline")

    ax.set_xscale("log")
    ax.set_xlim(min(1, *means, *worst.values()) / 1.2, max(2, *means) * 1.4)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter(f"{{x:g}}{TIMES}")
    ax.set_xlabel("Speed, relative to the fastest peer")
    ax.set_yticks(places, [row.work for row in rows])
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.minorticks_off()
    ax.tick_params(length=0)
    ax.grid(axis="x", color=INK, alpha=0.25)
    ax.set_axisbelow(True)
    legend = [bars[means.index(max(means))], marks], ["mean", "worst case"]
    figure.legend(*legend, loc="outside upper right", ncols=2, frameon=False)
    return figure


@click.command(help=__doc__)
@click.argument("page", default=DOCS / "speed.md", type=click.Path(exists=True, path_type=Path))
def main(page: Path) -> None:
    with matplotlib.rc_context(STYLE):
        picture = page.with_suffix(".svg")
        chart(first_table(page)).savefig(picture, transparent=True, metadata={"Date": None})
    click.echo(f"wrote {picture}")


if __name__ == "__main__":
    main()
