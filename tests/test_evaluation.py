"""Random formulas in random formats, against the dense reference."""

import os

import numpy as np
import pytest
from reference import entries, reference
from support import (
    DTYPES,
    assert_same,
    assert_stores,
    pick,
    random_format,
    random_values,
    scrambled,
)

import ust
from ust.codegen import expression as e
from ust.evaluation import evaluate
from ust.formats.format import as_format
from ust.planner.formulas.formula import Formula
from ust.planner.memory import aligned

SEEDS = range(int(os.environ.get("UST_TEST_SEEDS", "36")))
INDICES = ust.dimensions("i j k l")
FLOAT = np.dtype("float64")


class Formulas:
    """Draws expressions, and the operands that they read."""

    def __init__(self, seed, device):
        self.rng, self.device, self.operands = np.random.default_rng(seed), device, {}
        self.extents = {d: pick(self.rng, [1, 2, 3, 5, 9, 9, 20]) for d in INDICES}
        if seed % 13 == 0:
            self.extents[INDICES[seed % 3]] = 0
        self.has_fill = self.rng.random() < 0.4  # which the reference takes for absent

    def indices(self, among=INDICES[:3]):
        count = min(len(among), pick(self.rng, [1, 2, 2, 2, 3]))
        return tuple(among[n] for n in self.rng.permutation(len(among))[:count])

    def access(self, indices, sparse):
        rng, name = self.rng, f"x{len(self.operands)}"
        shape = tuple(self.extents.get(d, 1) for d in indices)
        twins = [
            x for x in self.operands.values() if isinstance(x, ust.Tensor) and x.shape == shape
        ]
        if not sparse:
            values = ust.asarray(random_values(rng, shape, FLOAT)).to(self.device)
            self.operands[name] = values.to_numpy() if self.device == "cpu" else values.to_cupy()
        elif twins and rng.random() < 0.3:
            self.operands[name] = twins[0]
        else:
            dense = random_values(rng, shape, FLOAT, pick(rng, [0.1, 0.4, 0.8]))
            self.operands[name] = self.sparse(dense).to(self.device)
        return e.Access(name, indices)

    def sparse(self, dense):
        rng, named = self.rng, ["coo", "csf", *["csr", "csr", "csc"] * (dense.ndim > 1)]
        if rng.random() < 0.15:
            return scrambled(rng, dense)
        format = as_format(pick(rng, named), dense.ndim)
        if rng.random() < 0.4:
            drawn = random_format(rng, dense.ndim)
            usable = drawn.is_sparse and (self.has_fill or not drawn.has_fill)
            format = drawn if usable else format
        return ust.asarray(dense).convert(format)

    def elementwise(self, among, depth):
        rng = self.rng
        if not depth or rng.random() < 0.2:
            whole = tuple(among[n] for n in rng.permutation(len(among)))
            return self.access(
                whole if rng.random() < 0.7 else self.indices(among), rng.random() < 0.75
            )
        first, second = (self.elementwise(among, depth - 1) for _ in range(2))
        operator = pick(rng, ["add", "sub", "mul", "mul", "max", "mask", "abs", "reduce"])
        if operator == "reduce" and INDICES[3] not in among:
            factors = [self.access((index, INDICES[3]), rng.random() < 0.4) for index in among[:2]]
            return e.Apply("mul", (first, e.Reduce(e.joined("mul", factors), INDICES[3:])))
        if operator in ("abs", "reduce"):
            return e.Apply("abs", (first,))
        return e.Apply(operator, (first, second))

    def check(self, value, indices=None, **options):
        rng = self.rng
        indices = indices or tuple(value.free[n] for n in rng.permutation(len(value.free)))
        if indices and "like" not in options and rng.random() < 0.25:
            options["format"] = random_format(rng, len(indices)) if rng.random() < 0.6 else None
            options["format"] = options["format"] or as_format("dense", len(indices))
        formula = Formula(value, indices, FLOAT, **options)
        expected, result = reference(formula, self.operands), evaluate(formula, self.operands)
        if not isinstance(result, ust.Tensor):
            assert_same(result, expected.values)
        elif "like" not in options:
            assert_stores(result, expected.values)
            if not (self.has_fill or result.format.has_fill or formula.format):
                assert not (entries(result)[1] & ~expected.pattern).any()
        if isinstance(result, ust.Tensor) and formula.format:
            assert result.format.without_widths == formula.format.without_widths
        return result, expected


@pytest.fixture(params=[(seed, "cuda" if seed % 4 == 3 else "cpu") for seed in SEEDS], ids=str)
def draw(request):
    seed, device = request.param
    if device == "cuda":
        request.getfixturevalue("gpu")
    elif seed % 2:
        request.getfixturevalue("eager_threads")
    if seed % 3:
        request.getfixturevalue("interpreted")
    return Formulas(seed, device)


def test_sum_of_products(draw):
    rng = draw.rng
    count = pick(rng, [1, 2, 2, 2, 3, 3, 4, 5])
    factors = [draw.access(draw.indices(INDICES), rng.random() < 0.6) for _ in range(count)]
    term = e.joined("mul", factors)
    summed = tuple(index for index in term.free if rng.random() < 0.5)
    draw.check(e.Reduce(term, summed) if summed else term)


def test_elementwise(draw):
    value = draw.elementwise(draw.indices(), 2)
    draw.check(value, prunes=bool(draw.rng.random() < 0.3))


def test_other_reducers(draw):
    rng, draw.has_fill = draw.rng, False
    sides = [draw.access(draw.indices(), n == 0 or rng.random() < 0.5) for n in range(2)]
    stored = e.joined("and", [e.Stored(each) for each in sides])
    term = e.masked(stored, e.Apply(pick(rng, ["add", "mul"]), tuple(sides)))
    summed = tuple(index for index in term.free if rng.random() < 0.5) or term.free[:1]
    value = e.Reduce(term, summed, pick(rng, [e.MAX, e.MIN]))
    formula = Formula(value, value.free, FLOAT)
    expected, result = reference(formula, draw.operands), evaluate(formula, draw.operands)
    if isinstance(result, ust.Tensor):
        assert_stores(result, expected.values)
    else:
        assert_same(result, expected.values)


def test_in_the_slots_of_an_operand(draw):
    among = draw.indices()
    like = draw.access(among, sparse=True)
    value = draw.elementwise(among, 1)
    if draw.rng.random() < 0.3 or len(value.free) < len(among):
        value = e.Apply("mul", (like, value))
    result, expected = draw.check(value, among, like=like)
    own = draw.operands[like.operand]
    assert (result.format, result.val.shape) == (own.format, own.val.shape)
    # Each slot has the value at its coordinates, so a coordinate stored twice counts twice.
    module = np if draw.device == "cpu" else __import__("cupy")
    counts = own.with_values(module.ones(own.val.shape)).to_numpy()
    exact = counts * expected.values
    np.testing.assert_array_equal(np.where(expected.present, result.to_numpy(), 0), exact)


def test_repeated_and_fixed_subscripts(draw):
    rng, (i, j, _, _) = draw.rng, INDICES
    subscripts = pick(rng, [(i, i), (i, j, i), (e.ORIGIN, i), (i, e.ORIGIN, i), (e.ORIGIN,)])
    value = e.Apply("mul", (draw.access(subscripts, rng.random() < 0.7), draw.access((j,), False)))
    indices = [*value.free, e.ORIGIN]
    draw.check(value, tuple(indices[n] for n in rng.permutation(len(indices))))


@pytest.mark.parametrize("offset", [0, 1])
def test_two_operands_packed_by_each_thread(offset, eager_threads):
    rng = np.random.default_rng(0)
    dense = random_values(rng, (60, 8, 9), FLOAT, 0.9)
    b, c = (aligned((n * 32 + 1,), FLOAT, None, 2400)[offset:][: n * 32] for n in (8, 9))
    b[:], c[:] = rng.integers(3, size=b.size), rng.integers(3, size=c.size)
    factors = b.reshape(8, 32), c.reshape(9, 32)
    result = ust.einsum("ijk,jr,kr->ir", ust.asarray(dense, "coo"), *factors)
    assert_same(result, np.einsum("ijk,jr,kr->ir", dense, *factors))


def test_blocks_of_one_layout_are_merged_whole():
    rng = np.random.default_rng(0)
    a, b = (random_values(rng, (5, 7), FLOAT, 0.2) for _ in range(2))
    left, right = ust.asarray(a, "bsr(2, 3)"), ust.asarray(b, "bsr(2, 3)")
    assert "converted" not in str(ust.plan(ust.add, left, right))
    assert_stores(left + right, a + b)
    assert_stores(left * right, a * b)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["csr", "coo", "(i, j) -> (i: dense, j: compressed(crd=8))"])
def test_entries_of_any_width_are_packed(dtype, format):
    dense = random_values(np.random.default_rng(0), (9, 40), dtype, 0.7)
    assert_stores(ust.tril(ust.asarray(dense, format), 20), np.tril(dense, 20))


def test_one_dense_operand_under_two_subscripts():
    rng = np.random.default_rng(0)
    s, u = random_values(rng, (9, 9), FLOAT, 0.4), random_values(rng, (9, 5), FLOAT)
    i, j, k, _ = INDICES
    term = e.joined("mul", [e.Access("S", (i, j)), e.Access("U", (i, k)), e.Access("U", (j, k))])
    formula = Formula(e.Reduce(term, (k,)), (i, j), FLOAT)
    assert_stores(evaluate(formula, {"S": ust.asarray(s, "csr"), "U": u}), s * (u @ u.T))
