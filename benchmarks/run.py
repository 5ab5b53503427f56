"""Compare ust with its peers: python benchmarks/run.py MATRIX_FOLDER [SUITE ...]"""

import os

# These pin OpenBLAS to another processor's code, and it reads them when NumPy is imported.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import platform
import re
from importlib import metadata
from pathlib import Path

import algebra
import assembly
import click
import graphs
import inputs
import operations
import peers
import processes
import products
import tuning
from report import Report

import ust
from ust.timing import WrongAnswer

SUITES = {
    "spmm": products.spmm,
    "spmv": products.spmv,
    "views": products.views,
    "custom": products.custom,
    "convert": assembly.convert,
    "spgemm": algebra.spgemm,
    "sddmm": algebra.sddmm,
    "masked": algebra.masked,
    "min-plus": algebra.min_plus,
    "pairwise": algebra.pairwise,
    "features": algebra.features,
    "solver": algebra.solver,
    "mttkrp": algebra.mttkrp,
    "elementwise": operations.elementwise,
    "reductions": operations.reductions,
    "structure": operations.structure,
    "indexing": operations.indexing,
    "small": products.small,
    "first-call": processes.first_call,
    "large": products.large,
    "skew": products.skew,
    "no-torch": processes.no_torch,
    "one-shot": products.one_shot,
    "tuned-spmv": tuning.spmv,
    "tuned-spmm": tuning.spmm,
    "tuned-large": tuning.large,
    "choice": tuning.choice,
    "encode": tuning.encode,
    "gcn": graphs.gcn,
}
LIBRARIES = ("ust", "llvmlite", "numpy", "scipy", "torch", "mkl")


@click.command(epilog=f"Suites: {', '.join(SUITES)}.")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)), metavar="[SUITE]...")
@click.option("--only", metavar="NAME,NAME", help="Use only these matrices, whatever their size.")
@click.option("--verbose", is_flag=True, help="Print every contender's time for each case.")
def main(folder: Path, suites: tuple[str, ...], only: str | None, verbose: bool) -> None:
    """Run the suites (all by default) on the .npz and Matrix Market files in FOLDER."""
    try:
        matrices = inputs.load_matrices(folder, only.split(",") if only else None)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    print_setting(len(matrices))
    for name in suites or SUITES:
        print(f"\n## {name}\n\n{' '.join(SUITES[name].__doc__.split())}\n", flush=True)
        report = Report(verbose)
        try:
            SUITES[name](folder.parent / "tensors" if name == "mttkrp" else matrices, report)
        except WrongAnswer as error:
            raise click.ClickException(f"{report.case}: {error}") from None
        report.print()


def print_setting(matrix_count: int) -> None:
    # Loading torch before any suite keeps ust's choice of threads the same in all of them.
    threads = {"torch": peers.load_torch().get_num_threads(), "ust": ust.get_num_threads()}
    if mkl := peers.load_mkl():
        threads["MKL"] = mkl.MKL_Get_Max_Threads()
    versions = ", ".join(f"{name} {version_of(name)}" for name in LIBRARIES)
    print(f"- Processor: {processor_name()}, {os.cpu_count()} logical cores")
    print(f"- Threads: {', '.join(f'{name} {count}' for name, count in threads.items())}")
    print(f"- Python {platform.python_version()}, {versions}")
    print(f"- Matrices: {matrix_count}, with random values")
    print("- A ratio is the peer's median time over ust's, so above 1 ust is faster")
    if not mkl:
        print("- MKL is not installed, so its inspector-executor is missing from the peers")


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def processor_name() -> str:
    description = Path("/proc/cpuinfo")
    text = description.read_text() if description.exists() else ""
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    if len(facts) < 3:
        return platform.processor() or platform.machine()
    # Virtual machines often shorten the name, and the numbers still tell the generation.
    return "{model name} (family {cpu family}, model {model})".format_map(facts)


if __name__ == "__main__":
    main()
