"""A sharded matrix on two gloo ranks, against the dense matrix in one process."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_two_ranks
from torch.autograd import grad
from torch.testing import assert_close

import ust

# The first two rows hold half of the entries.
DENSE = torch.tensor(np.random.default_rng(0).random((12, 12)))
DENSE[2:] *= torch.eye(12)[2:] + torch.eye(12).roll(1, 0)[2:]
X = torch.tensor(np.random.default_rng(1).random((12, 3)))


def derivatives(loss, *inputs):
    first = grad(loss, inputs, create_graph=True)
    return *first, *grad(first[0].square().sum(), inputs)


def check_products():
    sharded = ust.torch.shard(ust.asarray(DENSE, "csc"))
    rows = sharded.rows
    assert rows == [slice(0, 2), slice(2, 12)][dist.get_rank()] and sharded.shape == (12, 12)
    x, dense = X.clone().requires_grad_(), DENSE.clone().requires_grad_()
    values = sharded.local.values().clone().requires_grad_()
    product = sharded.with_values(values) @ x
    assert_close(product, DENSE @ X)
    expected = list(derivatives((dense @ x).sin().sum(), x, dense))
    expected[1::2] = (each[rows][DENSE[rows] != 0] for each in expected[1::2])
    assert_close(derivatives(product.sin().sum(), x, values), tuple(expected))

    own = X[rows].clone().requires_grad_()
    twice = sharded.local_product(sharded.gather(sharded.local_product(sharded.gather(own))))
    whole = grad((DENSE @ DENSE @ x).sin().sum(), x)[0]
    assert_close(grad(twice.sin().sum(), own)[0], whole[rows])

    tracked = ust.torch.shard(ust.asarray(dense, "coo"), format="dcsr")
    assert_close(grad((tracked @ X).sum(), dense)[0], X.sum(1) * (DENSE != 0))


def check_corners():
    for matrix in (torch.zeros(3, 12, dtype=X.dtype), DENSE[:1]):  # one rank gets no rows
        x = X[:, 0].clone().requires_grad_()
        product = ust.torch.shard(ust.asarray(matrix, "csr")) @ x
        assert_close((product, *grad(product.sum(), x)), (matrix @ x, matrix.sum(0)))
    with pytest.raises(ValueError, match="the same matrix"):
        ust.torch.shard(DENSE[dist.get_rank() :])
    with pytest.raises(ValueError, match="equally long"):
        ust.torch.Sharded(DENSE[:, dist.get_rank() :])


def check():
    check_products()
    check_corners()


def test_two_ranks(tmp_path):
    on_two_ranks(check, tmp_path)
