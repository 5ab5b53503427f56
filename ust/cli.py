"""The `ust` command."""

import json
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

import click
import numpy as np
import scipy.sparse
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from scipy.sparse import csr_array

import ust
from ust.formats.dtypes import Array

from . import schedules
from .files import read_matrix
from .schedules.measuring import TIERS
from .schedules.reading import MAX_TEXT
from .timing import WrongAnswer, check_products, format_seconds, race
from .tuning import Tuned

BLOCK = 4
BLOCK_FORMAT = f"bsr({BLOCK}, {BLOCK})"
BUILT_IN_FORMATS = ("csr", "csc", "coo", "dcsr", "dia", BLOCK_FORMAT)
LEAST_OCCUPANCY = 0.5
BASELINE = "SciPy CSR"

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
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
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
    # Format texts and file names hold brackets and colons, which rich would take as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    with _reporting():
        requested = {ust.TensorFormat(text): text for text in texts}
        matrix = _generated_matrix() if file is None else _load(file)
        title = "Generated matrix" if file is None else click.format_filename(file, shorten=True)
        console.print(title, style="bold")
        console.print(_structure_table(matrix))
        chosen, skipped = _choose_formats(matrix, requested)
        with console.status("Compiling, checking and timing"):
            table, tuned = _timing_table(matrix, chosen, columns)
    operand = "a vector" if columns == 1 else f"{columns} columns"
    console.print(f"\nTimes {operand}, threads: {ust.get_num_threads()}", style="bold")
    console.print(table)
    console.print(f"Tuned in {tuned.report.seconds:.1f} s to {tuned.format}{tuned.hints}.")
    for name, reason in skipped.items():
        console.print(f"Skipped {name}: {reason}.")


@main.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--format", "format", metavar="TEXT", default="csr", show_default=True)
@_columns
@click.option("--target", metavar="NAME", help="Another machine, such as avx2 or sm_90.")
@click.option("--strict", is_flag=True, help="Give the bits of the sequential loop.")
def schedule(
    file: Path | None, format: str, columns: int, target: str | None, strict: bool
) -> None:
    """Print the schedule of a matrix times a dense operand. FILE is as for `bench`."""
    with _reporting():
        matrix = _generated_matrix() if file is None else _load(file)
        operands = ust.asarray(matrix).convert(format), _dense_operand(matrix, columns)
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
    type=(str, click.Path(dir_okay=False, path_type=Path)),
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
@click.argument("files", nargs=-1, required=True, type=click.Path(dir_okay=False, path_type=Path))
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


def diagonal_count(matrix: csr_array) -> int:
    """How many diagonals hold an entry."""
    rows, columns = matrix.tocoo(copy=False).coords
    return len(np.unique(columns.astype(np.int64) - rows))


def diagonal_occupancy(matrix: csr_array) -> float:
    """The share of DIA's slots that would hold an entry."""
    return matrix.nnz / max(1, diagonal_count(matrix) * matrix.shape[1])


def block_occupancy(matrix: csr_array, size: int) -> float:
    """The share of the slots in square blocks that would hold an entry."""
    coords = tuple(axis // size for axis in matrix.tocoo(copy=False).coords)
    blocks = csr_array((np.ones(matrix.nnz, bool), coords), shape=matrix.shape)
    return matrix.nnz / max(1, blocks.nnz * size**2)


def _generated_matrix(side: int = 80) -> csr_array:
    """A square grid with several unknowns a node, so that both blocks and diagonals suit it."""
    line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    grid = scipy.sparse.kronsum(line, line)
    matrix = csr_array(scipy.sparse.kron(grid, np.ones((BLOCK, BLOCK)), format="csr"))
    matrix.data = np.random.default_rng(0).uniform(0.5, 1.5, matrix.nnz)
    return matrix


def _load(file: Path) -> csr_array:
    stored = read_matrix(file)
    if stored.ndim != 2:
        raise ValueError(f"{file}: expected a matrix, but it has shape {stored.shape}")
    # Integers and patterns are timed as the floating-point products that they are used in.
    dtype = stored.dtype if stored.dtype.char in "fdFD" else np.result_type(stored.dtype, float)
    if np.dtype(dtype).char not in "fdFD":
        raise ValueError(f"{file}: values of type {dtype} are not supported")
    matrix = csr_array(stored.astype(dtype))
    matrix.sum_duplicates()
    return matrix


def _structure_table(matrix: csr_array) -> Table:
    rows, columns = matrix.shape
    lengths = np.diff(matrix.indptr) if rows else np.zeros(1, int)
    facts = {
        "Shape": f"{rows:,} x {columns:,}, {matrix.dtype}",
        "Entries": f"{matrix.nnz:,}",
        "Density": _percent(matrix.nnz / max(1, rows * columns)),
        "Row lengths": f"{lengths.min():,} to {lengths.max():,}, mean {lengths.mean():,.1f}",
        "Diagonals": f"{diagonal_count(matrix):,}, {_percent(diagonal_occupancy(matrix))} full",
        f"{BLOCK} x {BLOCK} blocks": f"{_percent(block_occupancy(matrix, BLOCK))} full",
    }
    table = Table(box=None, show_header=False)
    for fact in facts.items():
        table.add_row(*fact)
    return table


def _choose_formats(
    matrix: csr_array, requested: dict[ust.TensorFormat, str]
) -> tuple[list[str], dict[str, str]]:
    """The formats to time, and why the other built-in ones are left out. Requests always run."""
    occupancies = {"dia": diagonal_occupancy(matrix), BLOCK_FORMAT: block_occupancy(matrix, BLOCK)}
    built_in = [name for name in BUILT_IN_FORMATS if ust.TensorFormat(name) not in requested]
    skipped = {
        name: f"mostly fill, with entries in {_percent(occupancies[name])} of its slots"
        for name in built_in
        if matrix.nnz and occupancies.get(name, 1.0) < LEAST_OCCUPANCY
    }
    return [*(name for name in built_in if name not in skipped), *requested.values()], skipped


def _dense_operand(matrix: csr_array, columns: int) -> Array:
    shape = (matrix.shape[1],) if columns == 1 else (matrix.shape[1], columns)
    return np.random.default_rng(1).standard_normal(shape).astype(matrix.dtype)


def _timing_table(matrix: csr_array, formats: Sequence[str], columns: int) -> tuple[Table, Tuned]:
    view, dense = ust.asarray(matrix), _dense_operand(matrix, columns)
    tensors = {text: view.convert(text) for text in formats}
    tensors["tuned"] = tuned = ust.tune(view, dense, [each.format for each in tensors.values()])
    sizes = {text: tensor.nbytes for text, tensor in tensors.items()}
    sizes[BASELINE] = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes

    operands = {BASELINE: matrix, **tensors}
    contenders = {name: partial(operator.matmul, left, dense) for name, left in operands.items()}
    check_products(contenders, matrix, dense)
    times = race(contenders, rounds=9)

    figures = (Column(name, justify="right", no_wrap=True) for name in ("Size", "Time", "vs SciPy"))
    table = Table(Column("Format", overflow="fold"), *figures, box=box.SIMPLE_HEAD)
    for name, seconds in times.items():
        table.add_row(
            name,
            decimal(sizes[name]),
            format_seconds(seconds),
            f"{times[BASELINE] / seconds:.2f}x",
            style="bold" if seconds == min(times.values()) else None,
        )
    return table, tuned


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
