"""The `ust` command."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import click
import numpy as np

import ust

from .. import schedules
from ..schedules.measuring import TIERS
from ..schedules.reading import MAX_TEXT
from ..timing import WrongAnswer, format_seconds
from .comparison import compare_formats
from .matrices import dense_operand, matrix_in

_FILE = click.Path(dir_okay=False, path_type=Path)

_columns = click.option(
    "--columns",
    metavar="N",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="Columns of the dense operand; 1 is a vector.",
)
_schedule = click.argument("file", type=click.File(encoding="utf-8", errors="replace"))
_json = click.option("--json", "as_json", is_flag=True, help="Answer in JSON.")


@click.group()
@click.version_option(package_name="ust")
def main() -> None:
    """Sparse tensors in any format, with compiled kernels."""


@main.command()
@click.argument("file", required=False, type=_FILE)
@click.option(
    "--format",
    "texts",
    metavar="TEXT",
    multiple=True,
    help="A format to add to the table, as a name such as 'bsr(2, 2)' or as text such as "
    "'(i, j) -> (j / 64: dense, i: dense, j % 64: compressed)'. May be repeated.",
)
@_columns
def bench(file: Path | None, texts: Sequence[str], columns: int) -> None:
    """Time a matrix times a dense operand in several formats and tuned, against SciPy.

    FILE is a Matrix Market file (.mtx, .mtx.gz, .mtx.bz2) or SciPy's .npz. Without it, a
    generated finite-element matrix is used.
    """
    with _reporting():
        compare_formats(file, texts, columns)


@main.command()
@click.argument("file", required=False, type=_FILE)
@click.option("--format", "format", metavar="TEXT", default="csr", show_default=True)
@_columns
@click.option("--target", metavar="NAME", help="Another machine, such as avx2 or sm_90.")
@click.option("--strict", is_flag=True, help="Give the bits of the sequential loop.")
def schedule(
    file: Path | None, format: str, columns: int, target: str | None, strict: bool
) -> None:
    """Print the schedule of a matrix times a dense operand. FILE is as for `bench`."""
    with _reporting():
        matrix = matrix_in(file)
        operands = ust.asarray(matrix).convert(format), dense_operand(matrix, columns)
        text = ust.plan(ust.matmul, *operands, target=target).schedule
        click.echo(schedules.strict(text) if strict else text, nl=False)


@main.command()
@_schedule
@_json
def check(file: TextIO, as_json: bool) -> None:
    """Judge a schedule without running native code. The exit status is 1 if it is refused."""
    with _reporting(as_json):
        verdict = schedules.check(_read(file))
    click.echo(verdict.to_json() if as_json else verdict)
    raise click.exceptions.Exit(0 if verdict else 1)


@main.command()
@_schedule
@click.option("--tier", type=click.Choice(TIERS), default="short", show_default=True)
@click.option(
    "--operand",
    "given",
    type=(str, _FILE),
    metavar="NAME FILE",
    multiple=True,
    help="For the full tier, a real operand: .npy, or what `ust.load` reads. May be repeated.",
)
@_json
def measure(file: TextIO, tier: str, given: Sequence[tuple[str, Path]], as_json: bool) -> None:
    """Estimate or time a schedule, beside this machine's roofline."""
    if (tier == "full") != bool(given):
        raise click.UsageError("--tier full and --operand go together")
    with _reporting(as_json):
        operands = {
            name: np.load(at) if at.suffix == ".npy" else ust.load(at) for name, at in given
        }
        found = schedules.measure(_read(file), tier, operands=operands or None)
    click.echo(found.to_json() if as_json else f"{found}\nroofline: {found.roofline}")


@main.command()
@click.argument("files", nargs=-1, required=True, type=_FILE)
@click.option("--top", metavar="K", type=click.IntRange(min=1), default=5, show_default=True)
@_json
def rank(files: Sequence[Path], top: int, as_json: bool) -> None:
    """List the accepted schedules with the least estimated time. Nothing is compiled."""

    def texts() -> Iterator[str]:
        for path in files:
            with path.open(encoding="utf-8", errors="replace") as file:
                yield _read(file)

    with _reporting():
        best = [
            (click.format_filename(files[n]), time) for n, _, time in schedules.rank(texts(), top)
        ]
    if as_json:
        click.echo(json.dumps([{"file": name, "seconds": seconds} for name, seconds in best]))
    else:
        click.echo("\n".join(f"{format_seconds(seconds)}\t{name}" for name, seconds in best))


@main.command()
@_schedule
def keep(file: TextIO) -> None:
    """Check a schedule and keep it in the cache, so that later processes use it."""
    with _reporting():
        schedules.use(_read(file), keep=True)
    click.echo(f"kept in {schedules.registry.folder()}")


def _read(file: TextIO) -> str:
    return file.read(MAX_TEXT + 1)  # which is enough to refuse a longer one


@contextmanager
def _reporting(as_json: bool = False) -> Iterator[None]:
    try:
        yield
    except schedules.Refused as refused:
        click.echo(refused.verdict.to_json() if as_json else refused.verdict)
        raise click.exceptions.Exit(1) from None
    except MemoryError as error:
        raise click.ClickException(f"not enough memory: {error}") from None
    except (OSError, ValueError, WrongAnswer) as error:
        raise click.ClickException(str(error)) from None
