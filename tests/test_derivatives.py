"""Derived formulas against differences of the formula itself, and against torch at its corners."""

import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from reference import reference

from ust.codegen.expression import (
    LEFT,
    MAX,
    MIN,
    ORIGIN,
    PRODUCT,
    RIGHT,
    Access,
    Coordinate,
    Extent,
    Literal,
    Reduce,
    Reducer,
    Stored,
    Typed,
    accesses,
    flattened,
    masked,
)
from ust.codegen.slopes import compared, only, op
from ust.formats.axes import dimensions
from ust.formats.dtypes import INT64
from ust.planner.formulas.derivation import Names, gradient
from ust.planner.formulas.formula import Formula

REAL, COMPLEX = np.dtype("f8"), np.dtype("c16")
i, j, k = dimensions("i j k")
S, T, X = Access("S", (i, j)), Access("T", (i, j)), Access("X", (i, j))
a, b, c = Access("a", (i,)), Access("b", (j,)), Access("c", (ORIGIN, j))
N = 4


def derived(formula, name, operands, cotangent):
    names, own = Names.beside(formula), operands[name]
    sparse = {key for key, value in operands.items() if sp.issparse(value)}
    given = operands | {names.cotangent: cotangent, names.result: reference(formula, operands)[0]}
    total = np.zeros(own.shape, own.dtype)
    for term, measures in gradient(formula, name, own.dtype, sparse):
        for access, operand, axis in measures:
            size = operands[operand].shape[axis]
            given[access.operand] = size if access.immediate else np.arange(size)
        if term.like:
            term = replace(term, value=masked(Stored(term.like), term.value))
        total += reference(term, given).values
    return total


def draw(rng, shape, dtype):
    values = rng.uniform(0.2, 0.9, shape).astype(dtype)
    return values + 1j * rng.uniform(0.2, 0.9, shape) if dtype == COMPLEX else values


def check(value, indices, dtype=REAL, types=(), tolerance=1e-6):
    rng, formula, operands = np.random.default_rng(0), Formula(value, indices, dtype), {}
    for access in accesses(value):
        shape = [1 if index == ORIGIN else N for index in access.indices]
        values = draw(rng, shape, dict(types).get(access.operand, dtype))
        if access.operand in "ST":
            values[rng.random(shape) < 0.3] = values[1] = 0
            values = sp.csr_array(values)
        operands[access.operand] = values
    cotangent = draw(rng, reference(formula, operands).values.shape, dtype)
    for name, own in operands.items():
        direction = draw(rng, own.shape, own.dtype) - 0.5
        direction = sp.csr_array(direction * (own != 0)) if sp.issparse(own) else direction
        step = tolerance**0.5 / 100 if tolerance == 1e-6 else 1e-2
        high, low = (
            reference(formula, operands | {name: own + sign * step * direction}).values
            for sign in (1, -1)
        )
        with np.errstate(invalid="ignore"):
            expected = np.nansum(cotangent.conj() * (high - low)).real / (2 * step)
        found = (direction * derived(formula, name, operands, cotangent).conj()).sum().real
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance), name


HOLOMORPHIC = "neg sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos"
HOLOMORPHIC += " atan asinh acosh atanh"


@pytest.mark.parametrize("dtype", [REAL, COMPLEX], ids=str)
@pytest.mark.parametrize("name", [*HOLOMORPHIC.split(), "abs", "sign", "conj", "real", "imag"])
def test_unary_operators(name, dtype):
    check(op(name, op("add", X, 1) if name == "acosh" else X), (i, j), dtype)
    check(Reduce(op("mul", op(name, op("add", b, name == "acosh")), S), (j,)), (i,), dtype)


@pytest.mark.parametrize("name", ["cbrt", "erf", "floor", "ceil", "trunc", "rint"])
def test_real_operators(name):
    check(op(name, op("sub", X, 0.5)), (i, j))


@pytest.mark.parametrize(
    "name",
    "add sub mul divide power min max remainder fmod floor_divide atan2 hypot copysign".split(),  # noqa: SIM905
)
def test_binary_operators(name):
    check(op(name, a, op("sub", c, 0.55)), (i, j))
    check(masked(Stored(S), op(name, S, b)), (j, i))
    if name in ("add", "sub", "mul", "divide", "power"):
        check(op(name, a, X), (i, j), COMPLEX)


def softmax(x, condition):
    total = Reduce(masked(condition, shifted(x, condition)), (j,))
    return masked(condition, op("divide", shifted(x, condition), op("max", total, 1)))


def shifted(x, condition):
    return op("exp", op("sub", x, Reduce(masked(condition, x), (j,), MAX)))


def chain(*factors):
    return op("mul", factors[0], chain(*factors[1:])) if factors[1:] else factors[0]


SCORES = Reduce(chain(Access("U", (i, k)), Access("V", (j, k))), (k,))
BELOW = compared("le", Coordinate(j), Coordinate(i), INT64)
EXPRESSIONS = {
    "product": (Reduce(chain(S, Access("X", (j, k))), (j,)), (i, k)),
    "square": (Reduce(chain(S, Access("S", (j, k))), (j,)), (i, k)),
    "cube": (Reduce(chain(S, S, b, S), (i, j)), ()),
    "sampled": (chain(S, SCORES), (i, j)),
    "union": (op("sin", op("add", chain(S, a), chain(T, b))), (i, j)),
    "mean": (op("divide", Reduce(X, (j,)), Extent(j)), (i, ORIGIN)),
    "unused index": (Reduce(op("add", a, Access("X", (j, k))), (i, j, k)), ()),
    "coordinates": (Reduce(masked(BELOW, op("add", a, b)), (i, j)), ()),
    "trace": (Reduce(Access("X", (i, i)), (i,)), ()),
    "sparse diagonal": (chain(Access("S", (i, i)), a), (i,)),
    "softmax": (softmax(X, Stored(S)), (i, j)),
    "unnormalised": (chain(S, shifted(X, Stored(S))), (i, j)),
    "normalised across rows": (
        op("divide", shifted(X, X), Reduce(shifted(X, X), (i, j))),
        (i, j),
    ),
    "attention": (Reduce(chain(softmax(SCORES, Stored(S)), Access("W", (j, k))), (j,)), (i, k)),
    "shortest path": (Reduce(masked(Stored(S), op("add", S, b)), (j,), MIN), (i,)),
    "max of sums": (Reduce(SCORES, (j,), MAX), (i,)),
    "sampled max": (masked(Stored(T), Reduce(chain(X, Access("U", (k, j))), (k,), MAX)), (i, j)),
    "masked max": (masked(Stored(T), Reduce(Access("X", (i, k)), (k,), MAX)), (i, j)),
    "prod": (Reduce(op("add", S, T), (j,), PRODUCT), (i,)),
    "select": (op("select", compared("lt", a, b, REAL), op("exp", S), b), (i, j)),
    "powers": (op("add", op("power", X, 2), op("power", S, 3)), (i, j)),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions(name):
    check(*EXPRESSIONS[name])


def test_types():
    check(chain(a, op("exp", b)), (i, j), COMPLEX, {"a": REAL})
    check(chain(a, Typed(op("abs", chain(a, b)), COMPLEX)), (i, j), REAL, {"b": COMPLEX})
    check(chain(a, Typed(op("erf", b), REAL)), (i, j), COMPLEX, {"b": REAL})
    check(chain(a, Typed(op("exp", b), np.dtype("f4"))), (i, j), tolerance=1e-3)
    check(op("add", a, Typed(chain(a, Literal(1.01)), INT64)), (i,))


CORNERS = np.array([[0.0, 2, 2, -1], [0, 0, 3, 3], [1, 1, 1, 1], [0, 0, 0, -2]])
OTHER = np.array([0.0, 2, 3, 1])


@pytest.mark.parametrize(
    ("value", "function"),
    [
        (Reduce(X, (j,), MAX), lambda x, y: x.amax(1)),
        (Reduce(X, (j,), MIN), lambda x, y: x.amin(1)),
        (Reduce(X, (j,), PRODUCT), lambda x, y: x.prod(1)),
        (op("max", X, b), torch.maximum),
        (op("min", X, b), torch.minimum),
        (op("max", X, 0), lambda x, y: x.relu()),
        (op("abs", X), lambda x, y: x.abs()),
        (op("power", op("abs", X), b), lambda x, y: x.abs() ** y),
    ],
    ids=lambda each: "torch" if callable(each) else str(each),
)
def test_ties_and_zeros_follow_torch(value, function):
    operands = {"X": CORNERS, "b": OTHER}
    x, y = (torch.tensor(each, requires_grad=True) for each in operands.values())
    result = function(x, y)
    result.sum().backward()
    formula = Formula(value, value.free, REAL)
    for name, own in zip(operands, (x, y)):
        if own.grad is not None:
            found = derived(formula, name, operands, np.ones(result.shape))
            np.testing.assert_allclose(found, own.grad)


@pytest.mark.parametrize(
    "value",
    [
        chain(S, op("log", b)),
        op("divide", S, b),
        op("sqrt", chain(S, b)),
        masked(Stored(S), op("sqrt", b)),
        chain(only(b), op("log", b), S),
        op("select", b, op("log", b), S),
    ],
    ids=str,
)
def test_what_is_absent_makes_no_nan(value):
    operands = {"S": sp.csr_array([[0, 2.0], [0, 0]]), "b": np.array([0, 3.0])}
    formula = Formula(Reduce(value, (i, j)), (), REAL)
    found = derived(formula, "b", operands, np.ones(()))
    assert found[0] == 0 and 0 < abs(found[1]) < math.inf


def test_products_stay_flat_and_results_are_reused():
    formula = Formula(*EXPRESSIONS["sampled"], REAL)
    ((term, _),) = gradient(formula, "U", REAL, {"S"})
    assert [each.operand for each in flattened("mul", term.value.value)] == ["grad0", "S", "V"]
    ((term, _),) = gradient(Formula(op("exp", X), (i, j), REAL), "X", REAL, ())
    assert str(term.value) == "grad0[i, j] * result0[i, j]"


def test_no_gradient_passes_through_the_peak_of_a_softmax():
    ((term, _),) = gradient(Formula(*EXPRESSIONS["softmax"], REAL), "X", REAL, {"S"})
    assert "==" not in str(term.value)


def test_a_custom_reducer_is_refused():
    reducer = Reducer("norm", op("hypot", LEFT, RIGHT), Literal(0))
    with pytest.raises(NotImplementedError, match="`norm` has no derivative"):
        gradient(Formula(Reduce(X, (j,), reducer), (i,), REAL), "X", REAL, ())
