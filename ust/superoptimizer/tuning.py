"""Choosing a plan for a problem: by a search and a race, or as an earlier run did."""

from contextlib import suppress

from ust.superopt import search
from ust.superopt.pruning import LIMITS
from ust.superopt.search import Progress, Settings
from ust.superopt.symbols import Symbols

from .. import trials
from .candidates import Candidates, Choice
from .execution import Executable
from .problems import Problem
from .race import Outcome, Race, Results, kinds_of
from .report import PLANNED, Report, Trial


class _Unsettled(Exception):
    """Takes an outcome past the cache, where it is not to be kept."""


def tune(
    problem: Problem, settings: Settings, unfused: Results | None
) -> tuple[Executable | None, Report]:
    """There is no executable if the planner or the unfused function is to run."""
    if not problem.searched:
        return None, Report.of_planner(problem.formulas)
    with trials.progress_bar("Superoptimizing") as progress:
        try:
            candidates = Candidates(problem, settings, progress)
        except NotImplementedError as error:
            return None, Report(str(problem.program), stopped=str(error))
        outcome, is_earlier = _outcome(candidates, unfused, progress)
    report = _report(candidates, outcome, is_earlier)
    if outcome["choice"] is None:
        return None, report
    executable = candidates.executable(Choice(*outcome["choice"]))
    plan, symbols = executable.plan, Symbols(executable.problem.program)
    report.after, report.rewrites = str(executable), sorted(plan.rewrites)
    report.cost = {k: str(v) for k, v in symbols.readable(plan.cost(symbols.sizes)).items()}
    return executable, report


def _outcome(
    candidates: Candidates, unfused: Results | None, progress: Progress
) -> tuple[Outcome, bool]:
    """And whether it is that of an earlier run."""

    def race() -> Outcome:
        outcome = Race(candidates, unfused, progress).run()
        if not outcome["settled"]:
            raise _Unsettled(outcome)
        return outcome

    try:
        outcome, is_earlier = trials.remembered("a plan", _key(candidates, unfused), race)
        # Another function with the same formulas may have won, where this one cannot run.
        if is_earlier and outcome["unfused"] and not _gives(unfused, outcome["unfused"]):
            return race(), False
    except _Unsettled as unsettled:
        return unsettled.args[0], False
    return outcome, is_earlier


def _gives(call: Results | None, kinds: str) -> bool:
    with suppress(Exception):
        return call is not None and kinds_of(call) == kinds
    return False


def _key(candidates: Candidates, unfused: Results | None) -> object:
    """Sizes count in classes, so that shapes of about one size share a choice."""
    problem, settings = candidates.problem, candidates.settings
    extents = {domain: (extent - 1).bit_length() for domain, extent in problem.extents.items()}
    sparse = {
        name: (str(tensor.format), tensor.nse.bit_length(), name in problem.formats)
        for name, tensor in problem.tensors.items()
    }
    dense = {name: (each.dtype, problem.layout(name)) for name, each in problem.described.items()}
    # A search that was made anew may list other plans under the same numbers.
    searches = search.key(problem.program, settings), [x.seconds for x in candidates.frontiers]
    machine = trials.machine(problem.library.device), type(problem.library).__name__
    return searches, machine, extents, sparse, dense, settings.native, bool(unfused)


def _report(candidates: Candidates, outcome: Outcome, is_earlier: bool) -> Report:
    frontiers, tried = candidates.frontiers, [Trial(**each) for each in outcome["trials"]]
    pruned = dict(frontiers[0].pruned)
    pruned[LIMITS] += outcome["too_large"]
    return Report(
        str(candidates.problem.program),
        PLANNED if outcome["chosen"] is None else tried[outcome["chosen"]].name,
        extents=candidates.problem.extents,
        generated=dict(frontiers[0].generated),
        pruned=pruned,
        kept=sum(len(each.plans) for each in frontiers),
        verified=outcome["verified"],
        proved=outcome["proved"],
        trials=tried,
        chosen=outcome["chosen"],
        stopped=frontiers[0].stopped,
        search_seconds=sum(each.seconds for each in frontiers),
        tuning_seconds=outcome["seconds"],
        searched_before=all(each.remembered for each in frontiers),
        tuned_before=is_earlier,
        settled=outcome["settled"],
    )
