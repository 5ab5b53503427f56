"""The search itself: what it finds, what it prunes, and what its checks catch. Nothing is timed."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import sympy
from program_support import attention, squared_error
from random_programs import RandomProgram

import ust
from ust.codegen.expression import Access, Apply, Literal, Reduce, Stored, nodes, transform
from ust.codegen.schedule import ScheduleError
from ust.superopt import fields, pruning, rules
from ust.superopt.algebra import RECIPROCAL, Algebra, Cancelling
from ust.superopt.costs import Part, Sizes, nanoseconds
from ust.superopt.egraph import PRODUCT, SUM
from ust.superopt.guards import guarded, unguarded
from ust.superopt.interpreter import Interpreter, Operand, Reals
from ust.superopt.search import Example, Settings, search
from ust.superopt.symbols import Symbols
from ust.superopt.verification import agrees, prove
from ust.superoptimizer import checks
from ust.superoptimizer.checks import matches_float64
from ust.superoptimizer.execution import Executable
from ust.superoptimizer.hard_inputs import HardInputs
from ust.superoptimizer.problems import Problem
from ust.tracing import trace

RANDOM = np.random.default_rng(0)


def dense(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def sparse(rows, columns, density=0.05):
    matrix = scipy.sparse.random_array((rows, columns), density=density, dtype="f", rng=RANDOM)
    return ust.asarray(matrix, format="csr")


def problem_of(function, *arguments):
    traced = trace(function, *arguments)
    return Problem(traced.formulas, traced.operands)


def searched(function, *arguments, **settings):
    problem = problem_of(function, *arguments)
    return problem, search(problem.program, problem.example, Settings(**settings))


def time_of(plan, example):
    return nanoseconds(plan.cost(Sizes.of(*example)))


def best(frontier, example):
    return min(frontier.plans, key=lambda plan: time_of(plan, example))


def example_for(problem, shapes, **densities):
    return Example(problem.program.extents(shapes), densities)


def products(plan):
    """What each reduction reads, among the program's own operands."""
    reads = (
        {x.operand for x in nodes(r) if isinstance(x, Access)}
        for s in plan.steps
        for r in s.reductions
    )
    return ["".join(sorted(name for name in each if name.isupper())) for each in reads]


def without(name):
    return tuple(rule for rule in rules.RULES if rule.name != name)


def test_tensors_are_one_class_whatever_their_indices_are_called():
    i, j, k = ust.dimensions("i i1 i2")
    graph, dtype = Algebra(()), np.dtype("f")

    def gram(left, right, summed):
        term = Apply("mul", (Access("U", (summed, left)), Access("U", (summed, right))))
        return graph.add(Reduce(term, (summed,)), dtype)

    assert gram(i, j, k).id == gram(j, k, i).id
    assert graph.equal(gram(i, j, k), gram(j, i, k))
    assert not graph.equal(*(graph.add(Access("U", each), dtype) for each in ((i, j), (j, i))))


def test_one_search_gives_other_plans_for_other_shapes():
    problem, frontier = searched(
        lambda A, X, W: A @ X @ W, sparse(99, 99), dense(99, 8), dense(8, 8)
    )

    def order(before, after):
        shapes = {"A": (10_000, 10_000), "B": (10_000, before), "C": (before, after)}
        return products(best(frontier, example_for(problem, shapes, A=0.01)))

    assert order(128, 16) == ["BC", "A"]
    assert order(16, 128) == ["AB", "C"]


def test_the_plan_changes_with_density():
    problem, frontier = searched(
        lambda A, X, W: A @ X @ W, sparse(99, 99), dense(99, 8), dense(8, 8)
    )
    shapes = {"A": (1000, 10_000), "B": (10_000, 256), "C": (256, 16)}
    assert products(best(frontier, example_for(problem, shapes, A=0.0005))) == ["AB", "C"]
    assert products(best(frontier, example_for(problem, shapes, A=0.3))) == ["BC", "A"]


def test_a_mask_reaches_the_product_below_a_softmax():
    arguments = dense(2000, 64), dense(2000, 64), dense(2000, 64), sparse(2000, 2000, 0.01)
    problem, frontier = searched(attention, *arguments)
    plan = best(frontier, problem.example)
    matrices = [step for step in plan.steps[:-1] if len(step.assignment.output.indices) == 2]
    assert matrices
    assert all(step.assignment.pattern for step in matrices)
    assert len(plan.kernels) == 1

    _, frontier = searched(attention, *arguments, restricts=False)
    assert time_of(best(frontier, problem.example), problem.example) > 5 * time_of(
        plan, problem.example
    )


def square(a, b):
    return a * a + 2 * a * b + b * b


DISCOVERIES = [
    ("sum early", lambda Q, K, V: (Q @ K.T) @ V, [(2000, 16)] * 3),
    ("merge products", lambda A, B, x: (A @ B) @ x, [(500, 500), (500, 500), (500,)]),
    ("distribute", squared_error, [None, (2000, 8), (2000, 8)]),
    (
        "factor",
        lambda X, V, W: ust.exp(X) @ V + ust.exp(X) @ W,
        [(2000, 300), (300, 300), (300, 300)],
    ),
    (
        "merge exponentials",
        lambda a, b, c: ust.exp(a - c) * ust.exp(b) * ust.exp(c - b),
        [(900, 900), (900, 1), (900, 900)],
    ),
    (
        "split a divisor",
        lambda X, a, b: ust.sum(X / (a * b), axis=1),
        [(900, 900), (900, 1), (900,)],
    ),
]


@pytest.mark.parametrize(
    ("rule", "function", "shapes"), DISCOVERIES, ids=[x[0] for x in DISCOVERIES]
)
def test_removing_a_rule_removes_its_discovery(rule, function, shapes):
    arguments = [dense(*shape) if shape else sparse(2000, 2000, 0.002) for shape in shapes]
    problem, frontier = searched(function, *arguments, enumerates=False)
    _, lesser = searched(function, *arguments, enumerates=False, rules=without(rule))
    found, other = best(frontier, problem.example), best(lesser, problem.example)
    assert rule in found.rewrites
    assert time_of(other, problem.example) > 1.1 * time_of(found, problem.example)
    assert prove(problem.program, found)


def test_the_enumerator_finds_what_no_rule_does():
    def work(**settings):
        problem, frontier = searched(square, dense(99, 99), dense(99, 99), **settings)
        plan = best(frontier, problem.example)
        assert prove(problem.program, plan)
        return sum(isinstance(node, Apply) for node in nodes(plan.steps[0].assignment.value))

    assert work() == 2 < work(enumerates=False)


def test_abstract_expressions_spare_most_terms_and_lose_nothing():
    arguments = dense(9, 9), dense(9, 9), dense(9, 9)

    def function(a, b, c):
        return a * a * c + 2 * a * b * c + b * b * c

    _, pruned = searched(function, *arguments, rules=())
    _, whole = searched(
        function, *arguments, rules=(), prunings=pruning.PRUNINGS - {pruning.EXPRESSIONS}
    )
    assert pruned.generated["terms"] < whole.generated["terms"]
    assert str(pruned.plans[0]) == str(whole.plans[0])
    assert "enumeration" in pruned.plans[0].rewrites


SMALL = [
    (lambda X, W: X / ust.sum(X, axis=1, keepdims=True) @ W, [(16, 64), (64, 256)]),
    (lambda S, U, V: (S * (U @ V.T)) @ V, [None, (300, 16), (300, 16)]),
    (lambda A, X, W: ust.relu(A @ X @ W), [None, (300, 64), (64, 16)]),
]


@pytest.mark.parametrize(("function", "shapes"), SMALL)
def test_pruning_keeps_the_optimum_of_an_exhaustive_search(function, shapes):
    arguments = [dense(*shape) if shape else sparse(300, 300) for shape in shapes]
    problem, pruned = searched(function, *arguments)
    _, exact = searched(function, *arguments, prunings=pruning.PRUNINGS - {pruning.REGIMES})
    _, whole = searched(function, *arguments, prunings=frozenset(), seconds=np.inf)
    assert len(whole.plans) > 2 * len(exact.plans)
    for n in range(30):
        extents = {domain: int(2 ** RANDOM.uniform(2, 13)) for domain in problem.extents}
        shares = dict.fromkeys(problem.program.sparse, 10 ** RANDOM.uniform(-3, -0.5))
        example = Example(extents, shares) if n else problem.example
        least, *found = (time_of(best(x, example), example) for x in (whole, exact, pruned))
        assert found[0] == pytest.approx(least)
        # Only the samples are a heuristic, and the example is one of them.
        assert found[1] == pytest.approx(least, rel=0.05 if n else 1e-6)


def test_dominance_is_proved_for_all_sizes_or_not_at_all():
    symbols = Symbols(problem_of(lambda A, X: A @ X, sparse(9, 8), dense(8, 7)).program)
    sizes = symbols.sizes
    i, j, k = (sizes.volume(domain) for domain in "ijk")
    entries = sizes.volume("ik", "A")

    def at_most(*polynomials):
        costs = sizes.nothing(), sizes.nothing()
        costs[0][Part.VECTOR], costs[1][Part.VECTOR] = polynomials
        return symbols.at_most(*costs)

    assert at_most(entries * j, i * j * k)
    assert at_most(i + j, i * j + 1)
    assert not at_most(i + j, i * j)  # at i = j = 1
    assert not at_most(i * j * k, 1000 * entries * j)
    assert not at_most(i, entries)  # rows may be empty
    cost = sizes.nothing()
    cost[Part.VECTOR] = entries * j
    assert symbols.readable(cost) == {"vector": sympy.Symbol("j") * sympy.Symbol("nse_A")}


def test_the_fields_are_as_mirage_needs_them():
    assert sympy.isprime(fields.P)
    assert sympy.isprime(fields.Q)
    assert sympy.n_order(fields._ROOT, fields.P) == fields.Q


def _over_a_sum(graph, node):
    """f(a + b) = f(a) + f(b)"""
    for each in graph.stored(node.operands[0], SUM):
        terms = graph.instance(each, node.operands[0]).operands
        yield graph.sum([graph.apply(node.operator, term) for term in terms], node.dtype)


def _out_of_relu(graph, node):
    """relu(a * b) = relu(a) * b"""
    for inside, zero in (node.operands, node.operands[::-1]):
        for each in graph.stored(inside, PRODUCT):
            large, small = sorted(
                graph.instance(each, inside).operands, key=lambda x: -len(x.indices)
            )[:2]
            if not each.bound and len(each.operands) == 2:
                yield graph.product(
                    [graph.insert(node._replace(operands=(large, zero))), small], node.dtype
                )


PLANTED = [
    (RECIPROCAL, _over_a_sum, lambda a, b, X: (1 / (a + b)) @ X, [(500, 1), (500,), (500, 64)]),
    ("exp", _over_a_sum, lambda a, b, X: ust.exp(a + b) @ X, [(500, 1), (500,), (500, 64)]),
    ("max", _out_of_relu, lambda X, d: ust.sum(ust.relu(X * d), axis=1), [(500, 500), (500, 1)]),
]


@pytest.mark.parametrize(("operator", "wrong", "function", "shapes"), PLANTED)
def test_a_planted_rewrite_fails_the_proof_and_the_finite_fields(operator, wrong, function, shapes):
    arguments = [dense(*shape) for shape in shapes]
    planted = rules.Rule("planted", operator, wrong)
    problem, frontier = searched(function, *arguments, rules=(*rules.RULES, planted))
    wrongs = [plan for plan in frontier.plans if "planted" in plan.rewrites]
    assert wrongs
    for plan in wrongs[:4]:
        assert not agrees(problem.program, plan, RANDOM)
        assert not prove(problem.program, plan)
    plain = [plan for plan in frontier.plans if plan.rewrites <= {"restrict to a pattern"}]
    assert agrees(problem.program, plain[0], RANDOM)


def with_steps(plan, change):
    kernels = (
        replace(k, steps=tuple(replace(s, assignment=change(s.assignment)) for s in k.steps))
        for k in plan.kernels
    )
    return replace(plan, kernels=tuple(kernels))


def rewritten(plan, rule):
    return with_steps(plan, lambda each: replace(each, value=transform(each.value, rule)))


def test_the_finite_fields_catch_wrong_schedules():
    A = sparse(300, 300)
    problem, frontier = searched(lambda A, X: A @ ust.tanh(A @ X), A, dense(300, 16))
    plan = next(each for each in frontier.plans if len(each.kernels) == 2)
    assert agrees(problem.program, plan, RANDOM)
    first, second = plan.kernels
    rows = second.steps[0].assignment.output.indices[:1]
    # The second product needs rows of the first that other tiles make.
    fused = replace(first, steps=first.steps + second.steps, tiled=rows, local=frozenset(["t0"]))
    assert not agrees(problem.program, replace(plan, kernels=(fused,)), RANDOM)
    turned = rewritten(
        plan, lambda x: Access("A", x.indices[::-1]) if getattr(x, "operand", "") == "A" else x
    )
    assert not agrees(problem.program, turned, RANDOM)


def test_the_finite_fields_tell_a_stored_zero_from_an_entry():
    problem, frontier = searched(attention, *(dense(50, 8) for _ in "QKV"), sparse(50, 50))
    plan = best(frontier, problem.example)
    careless = rewritten(plan, lambda x: Stored(x) if getattr(x, "operand", "") == "D" else x)
    assert agrees(problem.program, plan, RANDOM)
    assert not agrees(problem.program, careless, np.random.default_rng(0))


def executable(problem, plan, side=4):
    return Executable(problem, plan, [dict.fromkeys(kernel.tiled, side) for kernel in plan.kernels])


def test_float64_catches_a_wrong_kernel():
    problem, frontier = searched(lambda X, W: ust.tanh(X @ W), dense(9, 30), dense(30, 20))
    plan = best(frontier, problem.example)
    wrong = rewritten(
        plan, lambda x: Apply("sin", x.operands) if getattr(x, "operator", "") == "tanh" else x
    )
    assert matches_float64(problem, plan, executable(problem, plan))
    assert not matches_float64(problem, plan, executable(problem, wrong))


def test_a_plan_that_only_tiles_make_fit_is_checked_without_its_intermediates(monkeypatch):
    monkeypatch.setattr(checks, "_MOST_BYTES", 0)
    monkeypatch.setattr(checks, "evaluate", None)
    problem, frontier = searched(lambda X, W: ust.tanh(X @ W), dense(9, 30), dense(30, 20))
    plan = best(frontier, problem.example)
    assert matches_float64(problem, plan, executable(problem, plan))
    assert not matches_float64(problem, plan, lambda operands, poisoned: [np.full(3, np.nan)])


def test_hard_inputs_catch_what_exact_numbers_cannot():
    def distances(X, centres):
        return ust.sum((X[:, None] - centres) ** 2, axis=2)

    problem, frontier = searched(distances, dense(500, 64), dense(400, 64))
    plan, hard = best(frontier, problem.example), HardInputs(problem)
    assert any(
        isinstance(x, Cancelling) for step in plan.steps for x in nodes(step.assignment.value)
    )
    assert hard.failure(plan) is None

    bare = with_steps(plan, lambda each: replace(each, value=unguarded(each.value)))
    assert agrees(problem.program, bare, RANDOM)
    assert hard.failure(bare) == "values that cancel"


def test_hard_inputs_catch_a_softmax_without_its_peak():
    problem, frontier = searched(lambda X, V: ust.softmax(X) @ V, dense(30, 40), dense(40, 20))
    plan = best(frontier, problem.example)

    def without_peak(node):
        is_peak = isinstance(node, Reduce) and node.reducer.name == "max"
        return Reduce(Apply("mul", (node.value, Literal(0))), node.indices) if is_peak else node

    unstable = with_steps(rewritten(plan, without_peak), lambda each: replace(each, watch=False))
    assert agrees(problem.program, unstable, RANDOM)
    assert HardInputs(problem).failure(unstable) == "large values"
    assert HardInputs(problem).failure(plan) is None


def is_schedulable(problem, plan):
    try:
        executable(problem, plan)(problem.given)
    except ScheduleError:
        return False
    return True


def test_every_expansion_of_a_square_survives_a_close_fit():
    U, V = (dense(240, 4) * (np.arange(240)[:, None] % 20 == np.arange(4)) for _ in "UV")
    S = scipy.sparse.csr_array(U @ V.T)
    S.data *= 1 + 1e-3 * dense(S.nnz)
    problem, frontier = searched(squared_error, S, U, V)
    operands = {"A": Operand(S.toarray(), S.toarray() != 0), "B": Operand(U), "C": Operand(V)}
    exact = ((S.toarray() - U.astype(float) @ V.T) ** 2).sum()
    expansions = [plan for plan in frontier.plans if "distribute" in plan.rewrites]
    assert len(expansions) > 5
    for plan in expansions:
        interpreter = Interpreter(Reals(wide=False), operands, problem.extents)
        (found,) = interpreter.run(with_steps(plan, guarded), problem.program, tile=240)
        assert np.isnan(found) or found == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_come_out_right(seed):
    program = RandomProgram(seed, depth=2 + seed % 2)
    problem = problem_of(program, *program.arguments)
    if not problem.searched:
        pytest.skip("every result has a new pattern")
    plans = search(problem.program, problem.example, Settings(seconds=2)).plans
    plans = [plans[n] for n in np.random.default_rng(seed).permutation(len(plans))]
    assert all(agrees(problem.program, plan, RANDOM) for plan in plans[:3])
    plan = next(plan for plan in plans if is_schedulable(problem, plan))
    results, expected = executable(problem, plan)(problem.given), program.expected()
    if results is None:
        assert "guarded" in str(plan)
    for n, result in zip(problem.searched, results or ()):
        np.testing.assert_allclose(
            ust.asarray(result).to_numpy(), expected[n], rtol=1e-9, atol=1e-9
        )


def test_a_search_out_of_time_still_ends_with_a_right_plan():
    program = RandomProgram(116)
    problem, frontier = searched(program, *program.arguments, seconds=1e-3)
    assert frontier.stopped == "it ran out of time"
    assert agrees(problem.program, frontier.plans[0], RANDOM)
