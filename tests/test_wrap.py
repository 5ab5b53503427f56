"""Wrapped matrices against torch's own CSR, alone and inside PyTorch Geometric."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import ust
from ust.torch import wrap

MATRIX = sp.random_array((12, 12), density=0.25, rng=0, format="lil")
MATRIX[3] = 0
MATRIX = MATRIX.tocsr()
DENSE = torch.tensor(MATRIX.toarray())
X = torch.tensor(np.random.default_rng(0).standard_normal((12, 5)))

USES = {
    "operator": lambda a, x: a @ x,
    "reflected": lambda a, x: x.T @ a,
    "mv": lambda a, x: torch.mv(a, x[:, 0]),
    "mm": lambda a, x: torch.mm(a, mat2=x),
    "spmm": torch.spmm,
    "sparse.mm": torch.sparse.mm,
    "addmm": lambda a, x: torch.sparse.addmm(x, a, x, beta=2, alpha=3),
    "linear": lambda a, x: torch.nn.functional.linear(x.T, a, x[:, 0]),
    "transposed": lambda a, x: a.t() @ x + a.mT @ x + a.transpose(-1, 0) @ x,
    "scaled": lambda a, x: (a * 2).to("cpu").detach() @ x,
    **{
        name: lambda a, x, name=name: torch.sparse.mm(a, x, name)
        for name in ("mean", "amax", "amin")
    },
}


def output_and_gradients(function, *inputs):
    """And the names of torch's own operators that ran on a sparse matrix."""
    with torch.profiler.profile() as profile:
        output = function()
        gradients = torch.autograd.grad(output.sin().sum(), inputs)
    return (output, gradients), {event.key for event in profile.key_averages()}


def ran_on_ust(names):
    sparse = {"aten::_sparse_mm", "aten::_sparse_addmm", "aten::_sparse_mm_reduce_impl"}
    return {"Evaluation", "EvaluationBackward"} <= names and not names & sparse


@pytest.mark.parametrize("format", ["csr", "bsr(2, 2)"])
@pytest.mark.parametrize("use", USES)
def test_products(use, format):
    x, ours, theirs = X.clone().requires_grad_(), wrap(ust.asarray(MATRIX, format)), DENSE
    theirs = theirs.to_sparse_csr() if use in ("mean", "amax", "amin") else theirs
    found, names = output_and_gradients(lambda: USES[use](ours, x), x)
    assert_close(found, output_and_gradients(lambda: USES[use](theirs, x), x)[0])
    assert ran_on_ust(names)


def test_it_passes_for_a_csr_tensor():
    matrix = MATRIX.copy()
    wrapped = wrap(matrix)
    assert isinstance(wrapped, torch.Tensor) and wrapped.layout == torch.sparse_csr
    assert (wrapped.shape, wrapped.dtype, wrapped._nnz()) == ((12, 12), X.dtype, matrix.nnz)
    assert wrapped.col_indices().tolist() == matrix.indices.tolist()
    assert wrap(wrapped) is wrapped.to("cpu") is wrapped and "ust.Tensor" in repr(wrapped)
    assert_close((wrapped @ wrapped).to_dense(), DENSE @ DENSE)
    copies = [copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))]
    matrix.data = 2 * matrix.data
    assert_close(wrapped.to_dense(), 2 * DENSE)
    assert_close(ust.matmul(wrapped, X), 2 * DENSE @ X)
    assert_close(ust.asarray(wrapped).to_numpy(), 2 * DENSE.numpy())
    for each in copies:
        assert type(each) is type(wrapped)
        assert_close(each @ X, DENSE @ X)


def test_writes_are_never_lost():
    with pytest.raises(TypeError, match="would change a copy"):
        wrap(MATRIX).mul_(2)
    wrapped = wrap(DENSE.to_sparse_csr())
    assert_close(wrapped.mul_(2) @ X, 2 * DENSE @ X)
    (wrapped.requires_grad_() @ X).sum().backward()
    assert_close(wrapped.grad.to_dense(), X.sum(1) * (DENSE != 0))


def test_bad_input():
    with pytest.raises(TypeError, match="sparse matrix"):
        wrap(DENSE)
    with pytest.raises(ValueError, match="takes a matrix"):
        wrap(ust.asarray(np.ones(3), "coo"))
    wrapped = wrap(MATRIX)
    with pytest.raises(ValueError, match="out of range"):
        torch.sparse_csr_tensor(
            wrapped.crow_indices(), wrapped.col_indices() + 5, wrapped.values(), (12, 12)
        )


@pytest.mark.parametrize(
    "use",
    [
        lambda i: torch.cat([i.sort().values, i[:3]]).sort(stable=True),
        lambda i: i.sort(descending=True).values,
        lambda i: X[:, 0][-i],
        lambda i: X.T[:, i],
        lambda i: X[i],
        lambda i: (copy.deepcopy(i), pickle.loads(pickle.dumps(i))),
        lambda i: torch.arange(99)[i[0] : i[0] + 2],
        lambda i: X[i, i % 5],
        lambda i: X[:, 0].half()[i[:0]],
        lambda i: (i.clone().add_(1).tolist(), len(i), i.numpy(), i.max().item()),
    ],
)
def test_indices_behave_as_torch_tensors(use):
    assert_close(use(wrap(MATRIX).col_indices()), use(torch.tensor(MATRIX.indices).long()))


def test_values_stay_live_in_backward():
    matrix, x = MATRIX.copy(), X.clone().requires_grad_()
    wrapped = wrap(matrix)
    for factor in (1, 2, 4):
        assert_close(torch.autograd.grad(wrapped @ x, x, X)[0], factor * DENSE.T @ X)
        matrix.data *= 2


LAYERS = {
    "gcn": ("GCNConv", {}),
    "cached": ("GCNConv", {"cached": True, "improved": True}),
    "no loops": ("GCNConv", {"add_self_loops": False}),
    "sage": ("SAGEConv", {}),
    "sage max": ("SAGEConv", {"aggr": "max"}),
}


def layer_of(name):
    kind, options = LAYERS[name]
    torch.manual_seed(0)
    return getattr(pytest.importorskip("torch_geometric.nn"), kind)(5, 3, **options).double()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("format", ["csr", "coo"])
def test_geometric_layers(name, format):
    x, ours, theirs = X.clone().requires_grad_(), layer_of(name), layer_of(name)
    wrapped, plain = wrap(ust.asarray(MATRIX, format)), DENSE.to_sparse_csr()
    with torch.inference_mode():
        assert_close(layer_of(name)(X, wrapped), layer_of(name)(X, plain))
    expected, names = output_and_gradients(lambda: theirs(x, plain), x, *theirs.parameters())
    assert not ran_on_ust(names)
    for _ in range(2):
        found, names = output_and_gradients(lambda: ours(x, wrapped), x, *ours.parameters())
        assert_close(found, expected)
        assert ran_on_ust(names)


@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_edge_weights_are_trainable(name):
    layer, pattern = layer_of(name), ust.asarray(MATRIX)
    weights = torch.tensor(MATRIX.data, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda each: layer(X, wrap(pattern.with_values(each))), weights, fast_mode=True
    )


def test_a_compiled_layer():
    x, layer = X.clone().requires_grad_(), layer_of("gcn")
    compiled = torch.compile(layer, backend="aot_eager")
    found, names = output_and_gradients(lambda: compiled(x, wrap(MATRIX)), x)
    assert_close(found, output_and_gradients(lambda: layer(x, DENSE.to_sparse_csr()), x)[0])
    assert ran_on_ust(names)


def test_normalising_again_finds_the_same_pattern_and_frees_it():
    normalise = pytest.importorskip("torch_geometric.nn.conv.gcn_conv").gcn_norm
    wrapped = wrap(MATRIX)
    pattern = weakref.ref(normalise(wrapped, num_nodes=12)[0].tensor._current().pattern)
    assert normalise(wrapped, num_nodes=12)[0].tensor._current().pattern is pattern()
    del wrapped
    gc.collect()
    assert pattern() is None
