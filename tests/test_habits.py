"""What users of SciPy, NumPy and torch write out of habit works, or says what to write instead."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg as linalg
import torch
from support import assert_same

import ust

RNG = np.random.default_rng(0)
DENSE = RNG.uniform(0.1, 40, (6, 6)) * (RNG.random((6, 6)) < 0.4)
DENSE[1], DENSE[2] = 0, 1.25
MATRIX, CUBE = scipy.sparse.csr_array(DENSE), DENSE.reshape(3, 2, 6)


def dense(result):
    return result.toarray() if hasattr(result, "toarray") else np.asarray(result)


@pytest.mark.parametrize(
    "text",
    [
        "np.clip(A, a_min=0, a_max=1)",
        "np.int64(np.where(A > 2))",
        "np.round(A, 1)",
        "A.round(-1)",
        "np.around(A.astype('float32'))",
        "A.astype('int8').round(-1)",
        "A.astype('int8').round(2)",
        "np.any(A)",
        "A.any(1)",
        "A.all(1, keepdims=True)",
        "np.all(A)",
        "A[:, :0].all(1)",
        "A[:, :0].any(1)",
        "A.reshape(6, 3, 2).all(2)",
        "np.dot(A, 2)",
        "A.dot(CUBE.mT)",
        "np.dot(CUBE, A)",
        "A.reshape(3, 2, 6).dot(CUBE.mT)",
    ],
)
def test_as_in_numpy(text):
    result, expected = (eval(text, globals(), {"A": A}) for A in (ust.asarray(MATRIX), DENSE))
    np.testing.assert_allclose(dense(result), np.asarray(expected), strict=True)


@pytest.mark.parametrize("exponent", [-1, -0.5, -2.5, 2])
def test_the_power_method_keeps_the_pattern_as_in_scipy(exponent):
    result = ust.asarray(MATRIX).power(exponent)
    np.testing.assert_allclose(result.toarray(), MATRIX.power(exponent).toarray())


@pytest.mark.parametrize("product", [torch.matmul, torch.mm, torch.sparse.mm])
def test_the_products_of_torch(product):
    A, x = ust.asarray(MATRIX), torch.from_numpy(CUBE[0].T).requires_grad_()
    product(A, x).sum().backward()
    np.testing.assert_allclose(x.grad[:, 0], DENSE.sum(0))
    np.testing.assert_allclose(product(x.detach().T, A), CUBE[0] @ DENSE)


def test_a_format_equals_its_name():
    A = ust.asarray(MATRIX)
    assert A.format in ("csc", "csr") and A.T.format == "csc"
    assert A.format != "coo" and A.format != "lil"
    assert A.convert("dia + csr").format == "dia + csr" != A.format


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("np.ma.array(DENSE) * A", "filled"),
        ("np.ma.array(DENSE) == A", "filled"),
        ("np.allclose(A, DENSE)", "numpy.allclose; pass A.to_numpy()"),
        ("np.linalg.trace(A)", "numpy.linalg.trace"),
        ("np.multiply.outer(A, A)", "multiply.outer"),
        ("torch.relu(A)", "ust.torch.wrap(A)"),
        ("torch.einsum('ij->i', A)", "ust.torch.wrap(A)"),
        ("ust.add(A, None)", "an array or a number, not None"),
        ("ust.clip(None, 0, 1)", "an array or a number, not None"),
        ("A @ 'x'", "an array or a number, not str"),
        ("A.tocsr()", 'A.convert("csr")'),
        ("A.data", "A.val"),
        ("ust.from_coords([[0.0], [1]], [1], (2, 2))", "coords[0] must hold integers"),
        ("ust.from_coords([[0]], [1], 2)", "a shape is a tuple"),
    ],
)
def test_the_error_has_the_remedy(text, remedy):
    with pytest.raises((TypeError, AttributeError), match=re.escape(remedy)):
        eval(text, {**globals(), "torch": torch}, {"A": ust.asarray(MATRIX)})


def test_a_tensor_can_be_inspected():
    members = dict(inspect.getmembers(ust.asarray(MATRIX)))
    assert members["nnz"] == MATRIX.nnz and "tocsr" not in members


def spellings():
    page = (Path(__file__).parents[1] / "docs/scipy.md").read_text("utf-8")
    table = page.partition("## Other spellings")[2].partition("##")[0]
    rows = re.findall(r"(?m)^\| (`.*`) \| (`.*`) \|$", table)
    return [pair for row in rows for pair in zip(*(re.findall("`(.*?)`", cell) for cell in row))]


@pytest.mark.parametrize(("theirs", "ours"), spellings())
def test_the_manual_translates_scipy(theirs, ours):
    names = {**vars(scipy.sparse), "ust": ust, "m": MATRIX, "A": ust.asarray(MATRIX)}
    names |= dict(zip("ij", MATRIX.nonzero()), v=MATRIX.data, shape=MATRIX.shape, dense=DENSE)
    names |= {"indices": MATRIX.indices, "indptr": MATRIX.indptr}
    assert_same(dense(eval(ours, names)), dense(eval(theirs, names)))


@pytest.mark.parametrize("name", ["cg", "bicg", "bicgstab", "gmres", "minres", "qmr", "lsmr"])
def test_iterative_solvers(name):
    system, b = MATRIX @ MATRIX.T + 100 * scipy.sparse.eye_array(6), np.arange(6.0)
    ours, theirs = (getattr(linalg, name)(A, b)[0] for A in (ust.asarray(system), system))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
