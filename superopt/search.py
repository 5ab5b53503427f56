"""The search, from a program to the sGraphs that are best for it at one size or another."""

import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from ust.codegen import cache as disk
from ust.codegen.expression import Expression
from ust.formats.dtypes import accumulator_type

from .algebra import Algebra
from .enumerator import ENUMERATION, discoveries
from .forms import RESTRICT, Extractor
from .layout import laid_out
from .placement import Placer
from .program import Program
from .pruning import EXPRESSIONS, PRUNINGS, Pruner
from .rules import RULES, Rule, saturate
from .sgraph import Grouper, SGraph

# It is told of a stage, and of the share of the work that is done.
Progress = Callable[[str, float], None]

_MOST_NODES, _MOST_TERMS = 2500, 20_000
_FORMS, _PLACEMENTS, _GROUPINGS, _FRONTIER = 24, 4, 4, 96  # how many go on from each stage
_PLAIN = 2  # plans without a rewrite
_ENUMERATING, _REWRITING, _FUSING = 0.15, 0.35, 0.9  # the share of the budget at which each ends


class Settings(NamedTuple):
    seconds: float = 10.0
    rules: tuple[Rule, ...] = RULES
    enumerates: bool = True
    restricts: bool = True
    prunings: frozenset[str] = PRUNINGS
    native: bool = False  # whether the winner must be generated code alone, with no library call


class Example(NamedTuple):
    """The operands that a search first meets. It looks hardest at sizes like theirs."""

    extents: Mapping[str, int]
    densities: Mapping[str, float]


@dataclass(frozen=True)
class Frontier:
    plans: tuple[SGraph, ...]
    generated: Mapping[str, int]  # by kind of candidate
    pruned: Mapping[str, int]  # by reason
    stopped: str  # why it ended
    seconds: float
    remembered: bool = False


def search(
    program: Program,
    example: Example,
    settings: Settings = Settings(),  # noqa: B008 (it is immutable)
    progress: Progress = lambda stage, done: None,
) -> Frontier:
    started = perf_counter()
    pruner = Pruner(program, *example, settings.prunings, settings.seconds)
    graph = Algebra(program.sparse)
    roots = graph.add_results(program)

    progress("enumerating", 0.0)
    if settings.enumerates:
        _enumerate(program, graph, pruner)
    progress("rewriting", 0.1)
    dry = saturate(
        graph, settings.rules, lambda: len(graph) > _MOST_NODES or pruner.spent() > _REWRITING
    )
    is_late = not dry and pruner.spent() > _REWRITING
    pruner.counts["nodes"] = len(graph)

    progress("extracting", 0.3)
    written, *forms = Extractor(graph, pruner, settings.restricts).forms(roots, _FORMS)
    forms.insert(1, written)  # behind the best, in case time runs out
    placer = Placer(program, [graph.indices(root) for root in roots], pruner)
    grouper, plans = Grouper(program, pruner), list[SGraph]()
    for n, form in enumerate(forms):
        progress("fusing", 0.5 + 0.5 * n / len(forms))
        for placement in placer.placements(form, _PLACEMENTS):
            plans += grouper.sgraphs(placement, _GROUPINGS)
        if pruner.spent() > _FUSING:
            break
    stopped = "it had tried everything"
    if pruner.spent() > _FUSING or is_late:
        stopped = "it ran out of time"
    elif not dry:
        stopped = "the e-graph was full"
    pruner.extend()
    # Whatever the costs say, something is left if every rewrite fails a check.
    plain = pruner.select([each for each in plans if each.rewrites <= {RESTRICT}], _PLAIN)
    frontier = tuple(map(laid_out, dict.fromkeys([*pruner.select(plans, _FRONTIER), *plain])))

    pruned = {kind: pruner.counts[kind] for kind in sorted(PRUNINGS)}
    generated = {kind: n for kind, n in pruner.counts.items() if kind not in PRUNINGS}
    return Frontier(frontier, generated, pruned, stopped, perf_counter() - started)


def _enumerate(program: Program, graph: Algebra, pruner: Pruner) -> None:
    def stop() -> bool:
        crowded = pruner.counts["terms"] - pruner.counts[EXPRESSIONS] > _MOST_TERMS
        return crowded or pruner.spent() > _ENUMERATING

    graph.reason = frozenset([ENUMERATION])
    for result in program.results:
        dtype = accumulator_type(result.dtype)
        for part, equal in discoveries(result.value, dtype, pruner, stop):
            graph.union(graph.add(part, dtype), graph.add(equal, dtype))
    graph.rebuild()


def remembered(
    program: Program, example: Example, settings: Settings, progress: Progress
) -> Frontier:
    """The search's result, from the disk if any process has made it before, at whatever sizes."""
    fresh: list[Frontier] = []

    def build() -> bytes:
        fresh.append(search(program, example, settings, progress))
        _Pickler(stream := io.BytesIO()).dump(fresh[0])
        return stream.getvalue()

    stored = disk.fetch("a search", key(program, settings), build, compiles=False)
    return fresh[0] if fresh else replace(pickle.loads(stored), remembered=True)


def key(program: Program, settings: Settings) -> str:
    """Everything that a search depends on but the sizes."""
    rules = [rule.name for rule in settings.rules] + [RESTRICT] * settings.restricts
    options = rules, settings.enumerates, sorted(settings.prunings), settings.seconds
    return repr((program.fingerprint, options, _version()))


@cache
def _version() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """An expression remembers its hash, which holds for one process only."""
        if isinstance(value, Expression):
            return type(value), tuple(getattr(value, each.name) for each in fields(value))  # type: ignore[arg-type]
        return NotImplemented
