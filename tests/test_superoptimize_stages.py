"""Deep programs, which are cut into stages."""

import os

import numpy as np
import pytest
import torch
from program_support import close, dense, favour_plans, sparse
from random_programs import RandomProgram

import ust
from ust.superoptimizer import chains, stages


@pytest.fixture
def short_stages(monkeypatch):
    favour_plans(monkeypatch)
    monkeypatch.setattr(stages, "_MOST_REDUCTIONS", 2)


@pytest.fixture
def unsearched(monkeypatch):
    """The formulas that would have been searched."""
    found = []

    def planned(formulas, *others):
        found.append(formulas)
        return chains._planned(stages.Stage(formulas, (), ()))

    monkeypatch.setattr(chains, "optimize", planned)
    return found


def layers(X, weights, module=ust):
    for W in weights:
        X = module.tanh(X @ W)
    return X


def test_equal_stages_share_a_plan_and_have_gradients(short_stages):
    X, *weights = (torch.randn(6, 6, dtype=torch.double, requires_grad=True) for _ in range(7))
    fast = ust.superoptimize(layers)
    ours, theirs = fast(X, weights), layers(X, weights, torch)
    for pair in zip(*(torch.autograd.grad(each.sum(), [X, *weights]) for each in (ours, theirs))):
        torch.testing.assert_close(*pair)
    _, second, third = fast.report.earlier
    assert second.is_fused
    assert second.trials is third.trials
    assert "weights.5[" in str(fast.report).partition("Stage 3")[2]


def test_many_layers_make_few_formulas(unsearched):
    X, weights = dense(5, 4), [np.linalg.qr(dense(4, 4))[0] for _ in range(120)]
    close(ust.superoptimize(layers)(X, weights), layers(X, weights, np), 1e-3)
    assert len(unsearched) == 3  # the first, the last, and all between


def test_a_value_that_each_step_reads_twice_does_not_double_the_work(unsearched):
    def newton(x):
        root = x
        for _ in range(60):
            root = (root + x / root) / 2
        return root

    x = abs(dense(9, dtype=float)) + 1
    close(ust.superoptimize(newton)(x), np.sqrt(x), 1e-12)


def test_results_and_scalars_come_from_any_stage(short_stages, unsearched):
    def power_method(A, x, module=ust):
        norms = []
        for _ in range(5):
            x = A @ x
            norms.append(module.sqrt(module.sum(x * x)))
            x = x / norms[-1]
        return [*norms, x]

    A, x = sparse(30, 30, 0.4), dense(30)
    for pair in zip(ust.superoptimize(power_method)(A, x), power_method(A, x, np), strict=True):
        close(*pair, 1e-4)
    assert unsearched


def test_a_large_value_is_not_stored_to_end_a_stage(short_stages, unsearched):
    def function(S, U):
        return layers((S * (layers(U, [U.T @ U]) @ U.T)) @ U, [U.T @ U])

    S, U = sparse(40, 40), dense(40, 3) / 9
    gram, fast = U.T @ U, ust.superoptimize(function)
    close(fast(S, U), np.tanh((S.toarray() * (np.tanh(U @ gram) @ U.T)) @ U @ gram))
    trace = stages.StagedTrace([S, U])
    function(*trace.arguments)
    assert {each.shape for each in trace.operands.values() if each is not S} == {(40, 3), (3, 3)}


@pytest.mark.parametrize("seed", range(int(os.environ.get("UST_TEST_SEEDS", 4))))
def test_random_programs_can_be_cut_anywhere(seed, unsearched, monkeypatch):
    monkeypatch.setattr(stages, "_MOST_DEPTH", 1 + seed % 3)
    program = RandomProgram(seed)
    found = ust.superoptimize(program)(*program.arguments)
    for pair in zip(found, program.expected(), strict=True):
        close(*pair, 1e-9)


def test_an_epilog_and_a_semiring_survive_cuts(unsearched, monkeypatch):
    def relaxed(A, x):
        for _ in range(3):
            reached = ust.matmul(A, x, semiring=(ust.minimum, lambda a, b: a * 3 + b, np.inf))
            x = ust.matmul(A, ust.minimum(x, reached), epilog=lambda y: ust.tanh(y * 3) + 5)
        return x

    monkeypatch.setattr(stages, "_MOST_DEPTH", 1)
    A, x = ust.asarray(sparse(20, 20, 0.3)), dense(20)
    close(ust.superoptimize(relaxed)(A, x), relaxed(A, x), 1e-4)


def test_stages_past_the_budget_are_the_planners(short_stages):
    X, weights = dense(5, 4), [dense(4, 4) for _ in range(4)]
    fast = ust.superoptimize(layers, budget=1e-3)
    close(fast(X, weights), layers(X, weights, np))
    assert fast.report.after == "the planner alone"


@pytest.mark.parametrize("depth", range(43, 49))
def test_a_second_trace_has_no_cuts_from_the_first(depth, unsearched):
    def relaxed(A, x):
        for _ in range(depth):
            x = x + 1
        return ust.matmul(A, x, semiring="min_plus") * 3

    A, x = dense(6, 6), dense(6)
    for _ in range(2):
        trace = stages.StagedTrace([A, x])
        inputs = trace.inputs(trace.stages([relaxed(*trace.arguments)]))
        assert inputs.keys() >= {"A", "B"}


def test_a_deep_function_of_entries_leaves_them_sparse():
    def deep(value):
        for _ in range(150):
            value = value + 1
        return value

    trace = stages.StagedTrace([sparse(40, 40), dense(40)])
    ust.matmul(*trace.arguments, prolog={"a": deep})
    assert len(trace.operands) == 2
