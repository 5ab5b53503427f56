"""Which plan `ust.superoptimize` picks, and what it remembers."""

import io
import sys

import numpy as np
import pytest
import torch
from processes import script
from program_support import (
    close,
    dense,
    favour_plans,
    sampled,
    sparse,
)
from random_programs import RandomProgram

import ust
from ust.superopt import search
from ust.superopt.rules import RULES, Rule
from ust.superoptimizer import Settings, Superoptimized, race
from ust.superoptimizer.race import Race


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(race, "_FEWEST_TIMED", 1)


@pytest.fixture
def plans_win(monkeypatch):
    favour_plans(monkeypatch)


@pytest.fixture
def unfused_wins(monkeypatch):
    def timed(self, entrant):
        entrant.trial.seconds = 1.0 if entrant.trial.name == "unfused" else 2.0
        return entrant

    monkeypatch.setattr(Race, "_timed", timed)


def test_it_races_the_function_as_written():
    A, B, x = dense(600, 600), dense(600, 600), dense(600)
    fast = ust.superoptimize(lambda A, B, x: A @ B @ x)
    close(fast(A, B, x), A.astype(float) @ B @ x)
    times = {trial.name: trial.seconds for trial in fast.report.trials}
    assert times["unfused"]
    assert fast.report.trials[fast.report.chosen].seconds <= times["unfused"]


def test_it_races_and_keeps_a_function_that_nothing_beats(unfused_wins):
    A, X = sparse(30, 30), dense(30, 5)
    fast = ust.superoptimize(lambda A, X: (A @ X + 7, A * 2))
    for _ in range(2):
        total, doubled = fast(A, X)
        close(total, A @ X + 7)
        assert isinstance(doubled, ust.Tensor)
    assert fast.report.after == "unfused"


def test_it_races_again_if_the_winner_on_disk_was_another_function(unfused_wins):
    X = torch.randn(7, 3)
    runs = ust.superoptimize(lambda X: ust.cos(X) * 7, budget=1)
    cannot = ust.superoptimize(lambda X: ust.cos(X.astype("float32")) * 7, budget=1)
    for fast in (runs, cannot):
        close(fast(X), X.cos() * 7)
    assert runs.report.before == cannot.report.before
    assert runs.report.after == "unfused" != cannot.report.after


@pytest.mark.parametrize("seed", range(100, 104))
def test_it_races_random_programs(seed):
    program = RandomProgram(seed, depth=2)
    for found, expected in zip(ust.superoptimize(program)(*program.arguments), program.expected()):
        close(found, expected, 1e-9)


def test_the_report_tells_the_whole_story(plans_win):
    S, U, V = sparse(200, 200), dense(200, 16), dense(200, 16)
    fast = ust.superoptimize(sampled)
    with pytest.raises(RuntimeError, match="first call"):
        fast.report  # noqa: B018
    close(fast(S, U, V), (S.toarray() * (U @ V.T)) @ V)
    report = fast.report
    assert "S[i, k] * sum[" in report.before
    assert "on the pattern of S[i, k]" in report.after
    assert "restrict to a pattern" in report.rewrites
    assert "nse_S" in report.cost["gathered"]
    assert report.proved
    assert sum(report.generated.values()) > report.kept >= report.verified >= report.timed >= 1
    assert report.pruned["dominance"]
    assert all(
        word in str(report) for word in ("Before", "After", "proved equal", "generated", "pruned")
    )


def test_a_first_call_with_a_nan_settles_nothing(plans_win):
    A, X, W = sparse(300, 300, 0.02), dense(300, 64), dense(64, 5)
    fast = ust.superoptimize(lambda A, X, W: A @ X @ W * 2)
    close(fast(A, X, W * np.nan), np.full((300, 5), np.nan))
    assert not fast.report.is_fused
    for _ in range(3):
        close(fast(A, X, W), A @ X @ W * 2)
    assert fast.report.is_fused


def test_a_new_shape_needs_no_new_search(plans_win, monkeypatch):
    fast = ust.superoptimize(lambda A, X, W: ust.tanh(A @ X @ W))
    fast(sparse(300, 300), dense(300, 64), dense(64, 4))
    narrowing = fast.report.after
    monkeypatch.setattr(search, "search", None)
    A, X, W = sparse(500, 400), dense(400, 4), dense(4, 64)
    close(fast(A, X, W), np.tanh(A @ X @ W))
    assert fast.report.searched_before
    assert narrowing.index("W[") < narrowing.index("A[")
    assert fast.report.after.index("A[") < fast.report.after.index("W[")


def test_a_second_process_finds_everything_on_disk(tmp_path):
    program = """
        import numpy as np, ust
        X = np.random.default_rng(0).standard_normal((300, 8))
        fast = ust.superoptimize(lambda X: (X @ X.T) @ X)
        assert np.allclose(fast(X), X @ X.T @ X)
        print(fast.report.searched_before, fast.report.tuned_before, fast.report.after)
    """
    first, second = (script(program, UST_CACHE_DIR=tmp_path, PYTHONHASHSEED=n) for n in (1, 2))
    assert first.startswith("False False")
    assert second == first.replace("False False", "True True")


def test_an_interrupted_search_leaves_nothing_behind():
    interrupts = [KeyboardInterrupt]

    def interrupting(graph, node):
        if interrupts:
            raise interrupts.pop()
        return ()

    rules = (*RULES, Rule("interrupting", RULES[0].operator, interrupting))
    fast, X = Superoptimized(lambda X: (X @ X.T) @ X, Settings(rules=rules)), dense(200, 4)
    with pytest.raises(KeyboardInterrupt):
        fast(X)
    close(fast(X), X @ X.T @ X)
    assert not fast.report.searched_before


def test_a_wrong_rule_never_wins(plans_win):
    def forgetful(graph, node):
        """exp(x) = x"""
        yield graph.scaled(node.operands[0], 3)

    settings = Settings(rules=(*RULES, Rule("forgetful", "exp", forgetful)))
    fast, X = Superoptimized(lambda X: ust.exp(X) @ X.T, settings), dense(50, 50)
    close(fast(X), np.exp(X) @ X.T)
    assert any(trial.note == "differs in finite fields" for trial in fast.report.trials)


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    ust.superoptimize(lambda x: ust.sum(ust.cos(x)))(dense(9))
    assert "Superoptimizing" in sys.stderr.getvalue()
