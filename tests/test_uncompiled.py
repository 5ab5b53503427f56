"""Plain calls of ust inside torch's own transforms."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ust

DENSE = torch.tensor([[1.0, 0, 2], [0, 0, 0], [0, -3, 4]])
A = ust.asarray(DENSE, "csr")
VALUES = torch.nn.Parameter(A.values().clone())
TRAINED = A.with_values(VALUES)

CALLS = {
    "operator": lambda x: A @ x,
    "reflected": lambda x: (x.T @ A).T,
    "property": lambda x: A.T @ x + A.shape[0],
    "foreign": lambda x: ust.matmul(DENSE.to_sparse_csr(), x),
    "epilog": lambda x: ust.matmul(A, x, epilog=ust.relu),
    "ufunc": lambda x: np.abs(A) @ x,
    "values": lambda x: ust.softmax(A.with_values(VALUES * 2), mask=A) @ x,
    "backward": lambda x: x * torch.autograd.grad((TRAINED @ x).square().sum(), VALUES)[0].sum(),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_breaks_the_graph(name):
    def function(x):
        return CALLS[name](x.sin()).cos()

    torch.compiler.reset()
    x = torch.linspace(0, 1, 6).reshape(3, 2).requires_grad_()
    results = torch.compile(function, backend="aot_eager")(x), function(x)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in results))


@pytest.mark.parametrize("imports", ["ust, torch", "torch._dynamo, ust"])
def test_the_first_call_may_be_a_compiled_one(imports):
    script = f"""
import {imports}
graphs = []
@torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
def function(x):
    return (ust.asarray(x * 2, "csr") @ x).sum()
assert function(torch.eye(3)) == 6 and graphs
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("call", [lambda v: A @ v[:3], lambda v: A.with_values(v).sum(0)])
@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.vmap])
def test_the_transforms_of_torch_func_are_refused(transform, call):
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        transform(lambda v: call(v if v.ndim else v.expand(4)))(torch.ones(4))


def test_batched_gradients_are_refused():
    with pytest.raises(NotImplementedError, match="vectorize"):
        torch.autograd.functional.jacobian(lambda x: A @ x, torch.ones(3), vectorize=True)
