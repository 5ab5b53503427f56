"""The quick ways to a program: operands that are used once, or that look familiar."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_same, pick, random_values

import ust
from ust import binding
from ust.interop import view_of
from ust.interop.passing import inspected, passing_view
from ust.planner import cpu_program


def outcome(matrix, validate):
    try:
        return validate(matrix).storage.format
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize("mode", ["guarded", "eager_threads"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_the_kernel_agrees_with_validation_on_damaged_arrays(layout, mode, request):
    request.getfixturevalue(mode)
    rng, seen = np.random.default_rng(0), set()
    for n in range(600):
        if not n % 30:  # verdicts are kept for arrays of one size
            shape = tuple(rng.integers(1, 24, 3 if layout == "coo" and rng.random() < 0.3 else 2))
            dense = random_values(rng, shape, "f4", pick(rng, [0.05, 0.3]))
        matrix = sp.coo_array(dense).asformat(layout)
        arrays = list(matrix.coords) if layout == "coo" else [matrix.indptr, matrix.indices]
        for _ in range(pick(rng, [0, 1, 1, 2]) * bool(matrix.nnz)):
            array = pick(rng, arrays)
            at = rng.integers(len(array))
            array[at] = pick(rng, [array[at - 1], array[at - 1], array[at] ^ 1, 0, -1, 2**31 - 1])
        seen.add(expected := outcome(matrix, view_of))
        assert outcome(matrix, passing_view) == expected
    assert sum(isinstance(each, ust.TensorFormat) for each in seen) >= 3


@pytest.mark.parametrize("library", ["scipy", "torch"])
def test_indices_that_were_written_by_hand_are_seen(library):
    matrix, x = sp.csr_array(np.triu(np.ones((3, 3)))), np.array([1.0, 10, 100])
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    operand = matrix if library == "scipy" else torch.sparse_csr_tensor(*arrays, (3, 3))
    for _ in range(2):
        assert_same(ust.matmul(operand, x), matrix @ x)
        matrix.indices[1] = 0
    assert ust.max(operand) == 2
    matrix.indices[1] = 3
    with pytest.raises(ValueError, match="out of range"):
        ust.matmul(operand, x)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("threaded", [False, True])
def test_patterns_of_one_size_share_a_program(layout, threaded, request, monkeypatch):
    if threaded:
        request.getfixturevalue("eager_threads")
    rng, x = np.random.default_rng(1), np.arange(240.0).reshape(60, 4)

    def check(count):
        dense = np.zeros((50, 60))
        dense.flat[rng.choice(1500 if count % 2 else 3000, count, replace=False)] = 1 + np.arange(
            count
        )
        matrix = sp.csr_array(dense).asformat(layout)
        assert_same(ust.matmul(matrix, x), dense @ x)
        assert ust.sum(ust.multiply(matrix, -3)) == -3 * dense.sum()
        assert ust.max(matrix) == count
        assert_same(ust.sum(matrix, 0), dense.sum(0))
        assert_same(ust.multiply(matrix, x[:, 1]).to_numpy(), dense * x[:, 1])

    check(480)
    if not threaded:
        monkeypatch.setattr(cpu_program.CpuProgram, "_add", None)
    for count in (449, 460, 479):
        check(count)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_first_and_later_calls_give_the_same_bits(layout, eager_threads):
    rng = np.random.default_rng(2)
    dense = rng.normal(size=(80, 90)) * (rng.random((80, 90)) < np.linspace(0, 1, 80)[:, None] ** 4)
    tensor, x = ust.asarray(dense, layout), rng.normal(size=90)
    for call in (lambda: tensor @ x, lambda: (tensor * 3) @ x, lambda: tensor.sum(1)):
        assert len({call().tobytes() for _ in range(4)}) == 1


@pytest.mark.parametrize("format", ["csr", "bsr(2, 2)"])
def test_tensors_of_one_pattern_keep_their_own_values(format):
    dense, x = random_values(np.random.default_rng(3), (8, 6), "f8", 0.5), np.arange(6.0)
    tensor = ust.asarray(dense, format)
    scaled = {n: tensor * n for n in (3, 4, 5)}
    for n, each in [*scaled.items()] * 3:
        assert_same(each @ x, n * dense @ x)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "indices", m.indices.astype(">i4")),
        lambda m: setattr(m, "indptr", m.indptr.astype(">i4")),
        lambda m: setattr(m, "indptr", m.indptr.astype(np.int64)),
        lambda m: setattr(m, "data", m.data.astype(">f8")),
        lambda m: setattr(m, "data", np.repeat(m.data, 2)[::2]),
        lambda m: setattr(m, "data", np.frombuffer(b"0" + m.data.tobytes(), offset=1)),
        lambda m: setattr(m, "data", np.append(m.data, 7)),
        lambda m: vars(m).update(data=np.append(m.data, 7), indices=np.tile(m.indices, 2)[:-22]),
    ],
    ids=["crd", "pos", "wide", "swapped", "strided", "unaligned", "longer", "spare"],
)
def test_unusual_arrays_of_a_familiar_size(change):
    dense, x = np.zeros((6, 7)), np.arange(7.0)
    dense.flat[:23] = np.arange(1, 24)
    matrix = sp.csr_array(dense)
    for changes in (False, False, True, False):
        if changes:
            change(matrix)
        assert_same(ust.matmul(matrix, x), dense @ x)
        assert_same(ust.sum(matrix, 1), dense.sum(1))


def test_torch_matrices_and_operands_of_a_familiar_size():
    dense = torch.arange(12.0).view(3, 4).to(torch.complex64) * 1j
    matrix, x = dense.to_sparse_csr(), torch.arange(8.0).to(torch.complex64) * 2j
    conjugate = torch.sparse_csr_tensor(
        matrix.crow_indices(), matrix.col_indices(), dense.flatten()[1:].conj(), matrix.shape
    )
    for _ in range(2):
        for vector in (x[:4], x[::2], x[:4].conj()):
            assert torch.equal(ust.matmul(matrix, vector), dense @ vector)
            assert torch.equal(ust.matmul(conjugate, vector), conjugate.to_dense() @ vector)
    leaf = x[:4].clone().requires_grad_()
    ust.matmul(matrix, leaf).sum().imag.backward()
    assert leaf.grad.tolist() == dense.imag.sum(0).tolist()


def test_programs_for_passing_matrices_do_not_pile_up(fresh_programs, monkeypatch):
    monkeypatch.setattr(binding, "_MOST_PROGRAMS", 3)
    matrix = sp.eye_array(4, format="csr")
    for step in range(2, 9):
        x = np.arange(4.0 * step)[::step]
        assert_same(ust.matmul(matrix, x), x)
    verdict, _ = inspected(matrix)
    assert 0 < len(verdict.programs) <= 3


@pytest.mark.parametrize("mode", ["guarded", "interpreted", "eager_threads"])
def test_conversions_of_one_size_share_their_programs(mode, request):
    request.getfixturevalue(mode)
    rng = np.random.default_rng(4)
    for count in (40, 33, 63, 32, 50):
        dense = np.zeros((12, 12))
        dense.flat[rng.choice(rng.integers(64, 144), count, replace=False)] = 1 + np.arange(count)
        tensor = ust.asarray(dense, "coo")
        for format in ("csc", "dcsr", "bsr(2, 3)", "csr", "dia", "coo", "ell", "csc"):
            tensor = tensor.convert(format)
            assert_same(tensor.to_numpy(), dense)


def test_calls_that_look_alike_keep_their_own_meaning():
    dense = np.array([[0, 2.0, -1], [3, 0, 0]])
    tensor, same, other = (ust.asarray(each, "csr") for each in (dense, 2 * dense, dense[::-1]))
    for _ in range(2):
        for partner in (tensor, same, other):
            assert_same((tensor - partner).to_numpy(), dense - partner.to_numpy())
        for limit in (2.5, -0.5, 0.0, 0, 2, True, np.float32(-2), np.nan):
            assert_same(ust.asarray(tensor > limit).to_numpy(), dense > limit)
            assert_same(
                ust.asarray(ust.maximum(tensor, limit)).to_numpy(), np.maximum(dense, limit)
            )
    values = torch.ones(3, dtype=torch.float64)
    learned = tensor.with_values(values)
    assert not learned.sum().requires_grad
    values.requires_grad_()
    assert learned.sum().requires_grad


@pytest.mark.parametrize("call", [lambda a: ust.add(a, None), lambda a: a @ "text"])
def test_what_is_no_array_is_named(call):
    with pytest.raises(TypeError, match=r"expected an array or a number, not (None|str)"):
        call(ust.asarray(np.eye(2), "csr"))


@pytest.mark.parametrize("format", ["coo", "(i, j) -> (j: compressed(nonunique), i: singleton)"])
def test_slices_of_a_long_list(format):
    dense = random_values(np.random.default_rng(5), (300, 310), "f8", 0.6)
    dense[17] = dense[:, 17] = 0
    tensor = ust.asarray(dense, format)
    assert tensor.nse > 2**15
    items = [0, 17, -1, slice(5, 90, 7), slice(250, 3, -2), slice(9, 9), slice(None)]
    for item in items:
        for key in ((item, slice(2, None)), (slice(None), item)):
            assert_same(tensor[key].to_numpy(), dense[key])
