"""Gradients of the public operations, to second order, by `gradcheck` and against dense torch."""

import copy
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

import ust

MASK = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 1]], float)
OTHER = np.array([[1, 1, 0, 0], [0, 2, 0, 0], [0, 3, 0, 1], [0, 0, 0, 2]], float)
FORMATS = ["csr", "csc", "coo", "dcsr", "bsr(2, 3)", "dia", "ell", "delta(1)", "dia + csr"]


def leaf(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    return (torch.rand(shape, dtype=dtype, generator=generator) + 0.5).requires_grad_()


def dense(result):
    return result.convert("dense").to_torch() if isinstance(result, ust.Tensor) else result


def check(function, *inputs):
    def output(*arguments):
        return dense(function(*arguments))

    assert gradcheck(output, inputs, fast_mode=True)
    assert gradgradcheck(output, inputs, fast_mode=True)


def check_with(function, format, *shapes, dtype=torch.float64):
    pattern = ust.asarray(MASK, format)
    inputs = [leaf(*shape, dtype=dtype) for shape in [(pattern.nse,), *shapes]]
    check(lambda values, *rest: function(pattern.with_values(values), *rest), *inputs)


@pytest.mark.parametrize("format", [*FORMATS, "dense_left"])
def test_products_in_any_format(format):
    check_with(lambda a, x: a @ x, format, (4, 3))


@pytest.mark.parametrize("format", FORMATS)
def test_second_derivatives(format):
    pattern = ust.asarray(np.eye(2), format)
    slots = torch.tensor(pattern.values()).flatten()
    values = (2 * slots).requires_grad_()
    loss = (pattern.with_values(values) @ torch.tensor([3.0, 7], dtype=values.dtype)).square().sum()
    (first,) = grad(loss, values, create_graph=True)
    (second,) = grad(first @ slots, values)
    assert second[slots != 0].tolist() == [18, 98]


B = ust.asarray(OTHER, "csr")
OPERATIONS = {
    "vector on the left": (lambda a, x: x @ a, (4,)),
    "transposed": (lambda a, x: a.T @ x, (4, 2)),
    "batch": (lambda a, x: a @ x, (2, 4, 3)),
    "numpy factor": (lambda a: a @ OTHER,),
    "scaled": (lambda a, x, s: ust.matmul(a, x, alpha=s), (4,), ()),
    "sum of formats": (lambda a: ust.matmul(a, a, format="dia + csr"),),
    "epilog": (lambda a, x: ust.matmul(a, x, epilog=ust.tanh), (4, 2)),
    "sparse product": (lambda a: a @ a @ B,),
    "sampled": (lambda a, u, v: ust.einsum("ij,ik,jk->ij", a, u, v), (4, 3), (4, 3)),
    "quadratic form": (lambda a, x: ust.einsum("i,ij,j->", x, a, x), (4,)),
    "trace": (lambda a, x: ust.einsum("ii,jj->", a, x), (3, 3)),
    "sum of two": (lambda a: a + B - a.T,),
    "product of two": (lambda a: a * B * a,),
    "broadcast": (lambda a, x, y: a * x / y, (4, 1), (4,)),
    "functions": (lambda a: ust.tanh(a) ** 2 + ust.sqrt(a) + ust.silu(a),),
    "dense function": (lambda a, x: ust.exp(a) + x, (4,)),
    "sums": (lambda a: a.sum(axis=0) * a.mean(axis=1) + a.sum(),),
    "extremes": (lambda a: a.max(axis=1) + (-a).min(axis=0),),
    "softmax": (lambda a: ust.softmax(a, axis=-1, mask=a),),
    "softmax of dense": (lambda a, x: ust.softmax(x, mask=B) @ a, (4, 4)),
    "max_plus": (lambda a, x: ust.matmul(a, x, semiring="max_plus").clamp(min=0), (4, 2)),
    "min_times": (lambda a, x: ust.matmul(a, x, semiring="min_times").clamp(max=9), (4,)),
    "triangle": (lambda a: ust.tril(a),),
    "slice": (lambda a: a[1:, ::2],),
    "rows": (lambda a: a[[3, 0, 3]],),
    "reshape": (lambda a: a.reshape(2, 8),),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name):
    function, *shapes = OPERATIONS[name]
    check_with(function, "csr", *shapes)


@pytest.mark.parametrize("format", ["coo", "bsr(2, 3)", "dia + csr"])
@pytest.mark.parametrize("name", ["sampled", "product of two", "sums", "softmax", "slice"])
def test_operations_in_other_formats(name, format):
    function, *shapes = OPERATIONS[name]
    check_with(function, format, *shapes)


def test_complex_values():
    check_with(lambda a, x: abs(a.conj() * x) @ x, "csr", (4,), dtype=torch.complex128)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_mixed_types(dtype):
    pattern = ust.asarray(MASK, "csr")
    values, x = leaf(pattern.nse, dtype=dtype), leaf(4, 2)
    (pattern.with_values(values) @ x).sum().backward()
    assert_close(values.grad, x.sum(1)[pattern.crd(1).tolist()].to(dtype))
    narrow = ust.asarray(pattern.with_values(x.flatten()[:7]), dtype=dtype)
    assert grad(narrow.sum(), x)[0].flatten().tolist() == [1] * 7 + [0]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *(("csr", each) for each in FORMATS[1:]),
        ("bsr(2, 3)", "csc"),
        ("dia + csr", "coo"),
        ("coo", "csc"),
        ("dcsr", "csc"),
    ],
)
def test_conversion(source, target):
    check_with(lambda a: a.convert(target), source)


COORDS = [[2, 0, 2, 1, 2], [1, 3, 1, 0, 0]]  # out of order, with a duplicate
CONSTRUCTORS = {
    "from_coords": lambda v: ust.from_coords(COORDS, v, (3, 4), "csr"),
    "from_levels": lambda v: ust.from_levels(
        "csr", (3, 4), {1: [0, 3, 3, 4]}, {1: [1, 3, 1, 0]}, v
    ),
    "dense": lambda v: ust.asarray(torch.diag(v), "csr"),
    "dense view": lambda v: ust.asarray(torch.outer(v, v[:3])).T,
    "copy": lambda v: ust.asarray(ust.from_coords(COORDS, v, (3, 4)), copy=True),
}


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_construction(name):
    check(lambda values: ust.sin(CONSTRUCTORS[name](values)), leaf(5))


def test_duplicates_in_torch():
    """torch's own constructor has no second derivative."""
    for coalesce in (lambda x: x, torch.Tensor.coalesce):
        assert gradcheck(
            lambda v, f=coalesce: dense(ust.sin(f(torch.sparse_coo_tensor(COORDS, v, (3, 4))))),
            leaf(5),
        )


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo])
def test_a_sparse_leaf_gets_a_sparse_gradient(layout):
    weight, x = torch.tensor(OTHER).to_sparse(layout=layout).requires_grad_(), leaf(4, 2)
    (first,) = grad(ust.matmul(weight, x).sum(), weight)
    assert first.layout == layout
    assert_close(first.to_dense(), x.sum(1) * torch.tensor(OTHER != 0))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("name", ["csr", "csc", "bsr", "bsc"])
def test_a_sparse_leaf_may_be_used_twice_in_each_step(name, batch):
    full, block = torch.tensor(OTHER).repeat(*batch, 1, 1), [(2, 2)] * name.startswith("b")
    weight = getattr(full, f"to_sparse_{name}")(*block).requires_grad_()
    tensor = ust.asarray(weight)
    for step in range(3):
        direct, wrapped = ust.multiply(weight, weight), tensor * tensor.abs()
        for squares in (direct, wrapped):
            assert_close(grad(squares.sum(), weight)[0].to_dense(), 2 * full)
        if step:
            weight.detach().values().mul_(2)
            full = full * 2


@pytest.mark.parametrize("format", ["csr", "coo", "dia", "dia + csr"])
def test_export(format):
    pattern = ust.asarray(MASK, format)
    inputs = leaf(pattern.nse), leaf(4, 2)
    assert gradcheck(lambda v, x: pattern.with_values(v).to_torch().to_dense() @ x, inputs)
    assert gradcheck(lambda v, x: (pattern.with_values(v) * 2).to_torch().values().sum(), inputs)
    assert gradcheck(lambda v, x: pattern.with_values(v).values(), inputs)


@pytest.mark.parametrize("format", ["csc", "bsr(2, 2)", "dia + csr"])
def test_tuned_tensors(format, monkeypatch):
    monkeypatch.setattr("ust.tuning.race.candidates", lambda *arguments: [])
    pattern, x = ust.asarray(MASK, "csr"), leaf(4, 2)
    values = leaf(pattern.nse)
    tuned = ust.tune(pattern.with_values(values), x, formats=[format], transpose=True)
    assert tuned.values() is values
    check(lambda v, x: tuned.with_values(v).T @ (tuned.with_values(v) @ x), values, x)
    check(lambda x: tuned.detach() @ x, x)
    assert_close(*(grad((a @ x).sum(), values) for a in (tuned, pattern.with_values(values))))
    with pytest.raises(ValueError, match="with_values"):
        ust.tune(pattern, x, budget=0).set_values(values)


def test_a_huge_gradient_follows_the_entries():
    size = 200_000
    values, x = torch.ones(size, requires_grad=True), torch.ones(size, 4, requires_grad=True)
    identity = ust.asarray(sp.eye_array(size, format="csr")).with_values(values)
    tracemalloc.start()
    (identity @ x).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (values.grad == 4).all() and (x.grad == 1).all() and peak < 50e6
    for result in (
        ust.softmax(ust.einsum("ij,ik,jk->ij", identity, x, x), mask=identity) @ x,
        identity.convert("csc").to_torch().values(),
        ust.matmul(identity, x, semiring="max_times"),
    ):
        (first,) = grad(result.square().sum(), values, create_graph=True)
        assert first.isfinite().all()


def test_backward_is_never_stale():
    matrix = sp.csr_array(np.diag([1.0, 2]))
    tensor, x = ust.asarray(matrix), torch.ones(2, dtype=torch.float64, requires_grad=True)
    assert grad((tensor @ x).sum(), x)[0].tolist() == [1, 2]
    matrix[1, 1] = 5
    assert grad((tensor @ x).sum(), x)[0].tolist() == [1, 5]


@pytest.mark.parametrize("tracked", [False, True])
def test_a_write_before_backward_is_noticed(tracked):
    values, x = leaf(7).requires_grad_(tracked), leaf(4)
    loss = (ust.asarray(MASK, "csr").with_values(values) @ x).sum()
    values.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_absent_entries_make_no_nan():
    values = leaf(2)
    tensor = ust.from_coords([[0, 2], [1, 1]], values, (3, 2), "csr")
    x = torch.tensor([torch.nan, 3], dtype=values.dtype, requires_grad=True)
    ((tensor @ x).sum() + ust.sqrt(tensor / x).sum()).backward()
    assert values.grad.isfinite().all() and x.grad[0] == 0


@pytest.mark.parametrize("fused", [False, True])
def test_adam_agrees_with_a_masked_dense_layer(fused):
    mask, x = torch.tensor(MASK), leaf(4, 3).detach()
    weight = leaf(4, 4)
    values = torch.nn.Parameter(weight.detach()[mask != 0])
    tensor = ust.asarray(MASK, "csr").with_values(values)
    optimiser = torch.optim.Adam([weight, values], lr=0.1, fused=fused)
    for _ in range(5):
        optimiser.zero_grad()
        ((tensor @ x).square().sum() + ((weight * mask) @ x).square().sum()).backward()
        optimiser.step()
    assert_close(values, weight[mask != 0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("format", ["csr", "dia + csr"])
def test_a_copy_follows_the_copy_of_its_parameter(duplicate, format):
    pattern = ust.asarray(MASK, format)
    values = torch.nn.Parameter(leaf(pattern.nse).detach())
    tensor, own = duplicate((pattern.with_values(values), values))
    tensor.sum().backward()
    assert values.grad is None and own.grad.max() == 1


def test_gradients_are_never_dropped_silently():
    tensor, x = ust.asarray(MASK, "csr").with_values(leaf(7)), np.ones(4)
    with torch.no_grad():
        plan = ust.plan(ust.matmul, tensor, x)
        assert type(tensor @ x) is np.ndarray and not (tensor * 2).requires_grad
    for result in (tensor @ x, x @ tensor, plan(tensor, x), tensor + B, copy.copy(tensor)):
        assert result.requires_grad
    assert not tensor.detach().requires_grad and not (tensor > 1).requires_grad
    with pytest.raises(ValueError, match="gradient"):
        ust.matmul(tensor, x, out=np.ones(4))


def test_forward_mode_is_refused():
    forward, x = torch.autograd.forward_ad, leaf(4).detach()
    with forward.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        B @ forward.make_dual(x, x)


def test_backward_frees_what_it_needed():
    hidden = ust.tanh(ust.asarray(MASK, "csr").with_values(leaf(7)))
    memory, loss = weakref.ref(hidden._view.storage.val), (hidden @ leaf(4)).sum()
    del hidden
    assert memory() is not None
    loss.backward()
    assert memory() is None


def test_a_custom_reducer_is_refused():
    with pytest.raises(NotImplementedError, match="no derivative"):
        ust.matmul(B, leaf(4), semiring=(lambda a, b: a + b + a * b, ust.multiply, 0))


@pytest.mark.parametrize("name", ["sigmoid", "silu"])
def test_an_activation_has_slopes_where_its_exponential_overflows(name):
    x = torch.tensor([-1e4, -100, -20, 0, 20, 100, 1e4], requires_grad=True)

    def derivatives(function):
        (first,) = grad(function(x).sum(), x, create_graph=True)
        return first, *grad(first.sum(), x)

    assert_close(derivatives(getattr(ust, name)), derivatives(getattr(torch.nn.functional, name)))


@pytest.mark.parametrize("limit", [1, 1.0, 3])
@pytest.mark.parametrize("function", [ust.maximum, ust.minimum])
def test_a_tie_with_a_number_is_shared_however_that_is_written(function, limit):
    x = torch.tensor([float(limit)], requires_grad=True)
    assert grad(function(x, limit), x)[0] == 0.5
