"""Race the superoptimizer's peers: python benchmarks/programs.py MATRIX_FOLDER [NAME ...]"""

import os

# These pin OpenBLAS to another processor's code, and it reads them when NumPy is imported.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import statistics
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from program_cases import DENSE, SPARSE, Case
from report import markdown_table
from run import print_setting

import ust
from ust.superopt.pruning import PRUNINGS
from ust.superopt.search import Settings, search
from ust.superoptimizer.problems import Problem
from ust.timing import WrongAnswer, format_seconds, race
from ust.tracing import trace

PROGRAMS = DENSE | SPARSE
UNFUSED = "ust, unfused"
PACKED = "oneDNN"  # with weights packed beforehand, so it is shown beside the peers
BESIDE = "ust", UNFUSED, PACKED
FAR_BEHIND = 4  # times the best peer, beyond which one round is enough
ROUNDS = 9


@click.command(epilog=f"Programs: {', '.join(PROGRAMS)}.")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(PROGRAMS)), metavar="[NAME]...")
@click.option("--no-compile", is_flag=True, help="Leave out torch.compile, which takes minutes.")
@click.option("--pruning", is_flag=True, help="Time the search without each kind of pruning.")
@click.option("--verbose", is_flag=True, help="Print every contender's time, and each report.")
def main(folder: Path, names: tuple[str, ...], no_compile: bool, pruning: bool, verbose: bool):
    """Run the programs (all by default), with the graphs in FOLDER."""
    print_setting(len(list(folder.iterdir())))
    torch.manual_seed(0)
    cases = {name: PROGRAMS[name](folder) for name in names or PROGRAMS}
    with torch.no_grad():
        if pruning:
            print_pruning([next(each) for each in cases.values()])
        else:
            print_times(cases, not no_compile, verbose)


def print_times(cases, compiles: bool, verbose: bool) -> None:
    rows, ratios = [], {}
    for name, case in ((name, case) for name, each in cases.items() for case in each):
        fast = ust.superoptimize(case.function)
        calls = {"ust": partial(fast, *case.arguments)}
        calls |= {k: v for k, v in case.peers.items() if compiles or "compile" not in k}
        if case.unfused_fits:
            with suppress(MemoryError):  # ust refuses to make a large sparse operand dense
                case.function(*case.arguments)
                calls[UNFUSED] = partial(case.function, *case.arguments)
        check(calls)
        times, report = race(calls, rounds=1), fast.report
        bar = FAR_BEHIND * min(each for name, each in times.items() if name not in BESIDE)
        times |= race(
            {name: call for name, call in calls.items() if times[name] < bar or name == "ust"},
            ROUNDS,
        )
        if verbose:
            shown = ", ".join(f"{name} {format_seconds(each)}" for name, each in times.items())
            print(f"\n{name}, {case.size}: {shown}\n{report}", file=sys.stderr, flush=True)
        ours = times.pop("ust")
        beside = [times.pop(each, None) for each in (UNFUSED, PACKED)]
        best = min(times, key=times.__getitem__)
        ratios.setdefault(name, []).append(times[best] / ours)
        shown = [f"{each / ours:.2f}x" if each else "" for each in (times[best], *beside)]
        spent = f"{report.search_seconds:.1f} s", f"{report.tuning_seconds:.1f} s"
        rows.append([name, case.size, format_seconds(ours), best, *shown, *spent])
    header = ["Program", "Size", "ust", "Best peer", "Against it", "Unfused", PACKED]
    print("", markdown_table([*header, "Search", "Tuning"], rows), "", sep="\n")
    for kind, group in (("dense", DENSE), ("sparse", SPARSE)):
        if found := [ratios[name] for name in group if name in ratios]:
            mean = statistics.geometric_mean(map(statistics.geometric_mean, found))
            print(f"The {kind} programs: {mean:.2f}x, and {min(map(min, found)):.2f}x at worst.")


def check(calls) -> None:
    results = {name: np.asarray(call(), np.float64) for name, call in calls.items()}
    expected = results.pop("ust")
    for name, result in results.items():
        if not abs(result - expected).max() <= 2e-3 * abs(expected).max():
            raise WrongAnswer(f"ust and {name} differ by {abs(result - expected).max():.3g}")


def print_pruning(cases: list[Case]) -> None:
    traces = [trace(case.function, *case.arguments) for case in cases]
    problems = [Problem(each.formulas, each.operands) for each in traces]
    removed = [set(), *({kind} for kind in sorted(PRUNINGS))]
    rows = []
    for kinds in [set(), *removed]:  # the first round warms up
        settings, seconds, found = Settings(prunings=PRUNINGS - kinds), [], []
        for problem in problems:
            start = time.process_time()
            found.append(search(problem.program, problem.example, settings))
            seconds.append(time.process_time() - start)
        candidates = sum(sum(each.generated.values()) for each in found)
        late = sum("time" in each.stopped for each in found)
        times = f"{sum(seconds):.1f} s", f"{max(seconds):.1f} s"
        rows.append(["".join(kinds) or "nothing", *times, f"{candidates:,}", late])
    header = ["Switched off", "All programs", "The slowest", "Candidates", "Out of time"]
    print("", markdown_table(header, rows[1:]), sep="\n")


if __name__ == "__main__":
    main()
