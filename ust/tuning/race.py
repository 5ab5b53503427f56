"""Ranking candidates by the cost model, and timing the best of them within a budget."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from ust.codegen import cache
from ust.formats.format import TensorFormat
from ust.planner import costs, memory
from ust.planner.candidates import Candidate, candidates
from ust.planner.problem import Hints

from .. import trials
from ..interop import View, library_of
from ..sums import Sum
from ..tensor import Tensor
from .numbering import Numbering
from .report import Report, Trial

_FINALISTS, _ROUNDS = 4, 5


class _Entrant(Sum):
    """A candidate with fill, whose products are checked as a tuned tensor's will be."""

    __slots__ = ()

    def _has_hidden_fill(self) -> bool:
        return True


class Race:
    def __init__(
        self,
        tensor: Tensor,
        numbering: Numbering,
        dense: Any,
        formats: list[TensorFormat],
        budget: float,
    ) -> None:
        self.dense, self.budget, self.library = dense, budget, library_of(dense)
        columns = math.prod(dense.shape) // max(tensor.shape[-1], 1)
        self.columns = max(columns, 1) if dense.ndim > 1 else 1
        self.started = perf_counter() - cache.compile_seconds()
        entries = numbering.entries._own()
        with numbering.library.working():
            ones = numbering.module.ones(entries.val.size, tensor.dtype)
        self.pattern = Tensor(View.of(replace(entries, val=ones), numbering.library))
        on_host = self.pattern.to("cpu")
        self.coordinates = [on_host.crd(k) for k in range(tensor.ndim)]
        # The input's layout is first, and then the user's, which are timed whatever their estimate.
        own = Candidate(tensor.format.sorted, tensor.parts[0]._current().hints)
        asked = [own, *map(Candidate, formats)]
        usual = candidates(tensor.shape, tensor.dtype, self.columns)
        self.candidates = list(dict.fromkeys([*asked, *usual]))
        self.asked = len(set(asked))
        self.trials = [Trial(str(each.format), str(each.hints)) for each in self.candidates]

    def run(self) -> tuple[Candidate, Report]:
        def race() -> dict[str, Any]:
            with trials.progress_bar("Tuning") as progress:
                return self._race(progress).to_json()

        fields, is_earlier = trials.remembered("a tuning", self._key(), race)
        report = Report.from_json(fields | {"remembered": is_earlier})
        return self.candidates[report.chosen], report

    def _key(self) -> object:
        pattern = [zlib.crc32(np.ascontiguousarray(column).data) for column in self.coordinates]
        array, machine = self.library.array(self.dense), trials.machine(self.library.device)
        sparse = pattern, self.pattern.shape, self.pattern.nse, self.pattern.dtype
        dense = array.dtype, array.shape, array.strides, self.library.row_major
        return sparse, dense, machine, list(map(str, self.candidates)), self.budget

    def _race(self, progress: Callable[[str, float], None]) -> Report:
        finalists: dict[int, Tensor] = {}
        ranked, longest = self._ranked(), 0.0
        for done, n in enumerate(ranked):
            progress("timing", done / len(ranked))
            trial, before = self.trials[n], self._elapsed()
            # Leave time for one more like the slowest so far, and for the final.
            expected = longest * _build_cost(self.candidates[n])
            if n >= self.asked and before + expected > 0.8 * self.budget:
                trial.note = "out of time"
                continue
            try:
                finalists[n] = entrant = self._entrant(self.candidates[n])
            except (ValueError, MemoryError) as error:
                if n == 0:
                    raise
                trial.note = str(error).partition(";")[0]
                continue
            trial.nbytes, trial.seconds = entrant.nbytes, min(self._turn(entrant) for _ in range(2))
            fastest = sorted(finalists, key=self._seconds)[:_FINALISTS]
            finalists = {n: finalists[n] for n in (0, *fastest)}
            longest = max(longest, (self._elapsed() - before) / _build_cost(self.candidates[n]))
        # Other work on the machine only ever adds time, so each keeps its least.
        for _ in range(_ROUNDS if len(finalists) > 1 else 0):
            for n, entrant in finalists.items():
                self.trials[n].seconds = min(self._seconds(n), self._turn(entrant))
            if self._elapsed() > self.budget:
                break
        chosen = min(finalists, key=lambda n: self._seconds(n) * (trials.MARGIN if n else 1))
        return Report(self._described(), self.trials, chosen, self._elapsed())

    def _ranked(self) -> list[int]:
        """The candidates to time, in order."""
        estimates = self._estimates()
        limit = math.inf if self.budget == math.inf else trials.PLAUSIBLE * min(estimates.values())
        ranked = []
        for n in sorted(estimates, key=lambda n: (n > 0, n >= self.asked, estimates[n])):
            if 0 < estimates[0] < math.inf and estimates[n] < math.inf:
                self.trials[n].estimate = estimates[n] / estimates[0]
            if n < self.asked or estimates[n] <= limit:
                ranked.append(n)
            else:
                self.trials[n].note = "estimated too slow"
        return ranked

    def _estimates(self) -> dict[int, float]:
        """Nanoseconds, for the input's layout and for the other candidates that could serve."""
        sample = costs.Sample(self.coordinates, self.pattern.shape, self.pattern.dtype)
        most_bytes = min(memory.PHYSICAL / 4, 64 * self.pattern.nbytes + 2**20)
        on_gpu, estimates = self.library.device is not None, {}
        for n, (trial, (format, hints)) in enumerate(zip(self.trials, self.candidates)):
            if n and on_gpu and (hints != Hints() or _has_fill(format)):
                trial.note = "for a CPU only"
                continue
            try:
                estimate, nbytes = costs.nanoseconds(sample, format, self.columns, hints.tile or 16)
            except (ValueError, MemoryError):  # the race itself will say why
                estimate, nbytes = math.inf, 0
            if n and nbytes > most_bytes:
                trial.note, trial.nbytes = "mostly fill", int(nbytes)
            else:
                estimates[n] = estimate
        return estimates

    def _entrant(self, candidate: Candidate) -> Tensor:
        converted = self.pattern.convert(candidate.format)
        for part in converted.parts:
            part._current().hints = candidate.hints
        hides_fill = converted.nse > self.pattern.nse and _has_fill(candidate.format)
        if hides_fill and self.library.device is None:
            converted = _Entrant(converted.parts)
        before = self._elapsed()
        converted @ self.dense
        self.started += self._elapsed() - before  # the first call generates and loads its code
        return converted

    def _turn(self, entrant: Tensor) -> float:
        return trials.turn(partial(entrant.__matmul__, self.dense), self.library)

    def _seconds(self, n: int) -> float:
        return self.trials[n].seconds or math.inf

    def _described(self) -> str:
        rows, shape = self.coordinates[0], self.pattern.shape
        lengths = np.diff(np.flatnonzero(rows[1:] != rows[:-1]), prepend=-1, append=len(rows) - 1)
        return (
            f"shape {shape}, {len(rows):,} entries of {self.pattern.dtype}; "
            f"{len(rows) / max(shape[0], 1):.1f} in a row on average, and at most {lengths.max():,}"
        )

    def _elapsed(self) -> float:
        """On a clock that stops for compiles."""
        return perf_counter() - cache.compile_seconds() - self.started


def _build_cost(candidate: Candidate) -> int:
    """Roughly, in conversions. Dealing entries among parts takes a sort."""
    return 1 if len(candidate.format.parts) == 1 else 12


def _has_fill(format: TensorFormat) -> bool:
    return any(part.has_fill for part in format.parts)
