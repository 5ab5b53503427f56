"""What `ust bench` prints: a matrix's structure, and its formats timed against SciPy."""

import operator
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from scipy.sparse import csr_array

import ust

from ..timing import check_products, format_seconds, race
from ..tuning import Tuned
from .matrices import (
    BLOCK,
    block_occupancy,
    dense_operand,
    diagonal_count,
    diagonal_occupancy,
    matrix_in,
)

BLOCK_FORMAT = f"bsr({BLOCK}, {BLOCK})"
BUILT_IN_FORMATS = ("csr", "csc", "coo", "dcsr", "dia", BLOCK_FORMAT)
LEAST_OCCUPANCY = 0.5
BASELINE = "SciPy CSR"


def compare_formats(file: Path | None, texts: Sequence[str], columns: int) -> None:
    # Format texts and file names hold brackets and colons, which rich would take as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    requested = {ust.TensorFormat(text): text for text in texts}
    matrix = matrix_in(file)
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


def _timing_table(matrix: csr_array, formats: Sequence[str], columns: int) -> tuple[Table, Tuned]:
    view, dense = ust.asarray(matrix), dense_operand(matrix, columns)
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
