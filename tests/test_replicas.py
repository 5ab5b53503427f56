"""Two ranks that prune differently, choose differently, and then train together."""

import pytest

torch = pytest.importorskip("torch")
from ranks import on_two_ranks  # noqa: E402
from torch import distributed, nn  # noqa: E402
from torch_support import assert_close, injected, perceptron  # noqa: E402

import ust.torch  # noqa: E402


def assert_ranks_agree(model):
    states = [None, None]
    distributed.all_gather_object(states, model.state_dict())
    assert_close(*states, 0)


def check_data_parallel():
    torch.manual_seed(rank := distributed.get_rank())
    model = nn.ModuleList(nn.Linear(24, 24, bias=False) for _ in range(3))
    model.forward = lambda x: sum(layer(x) for layer in model)
    ust.torch.prune(model, 0.8)
    formats = dict(zip(model, [("csr", "bitmap", "dense"), ("csc", "dense", "csr")][rank]))
    ust.torch.inject(model, torch.ones(1, 24), format=formats.get)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)

    parallel = nn.parallel.DistributedDataParallel(model)
    assert [each.shape for each in model.parameters()] == [(115,), (115,), (24, 24)]
    parallel(torch.full((1, 24), 1.0 + 2 * rank)).sum().backward()
    assert all((each.grad == 2).all() for each in model.parameters())
    optimiser.step()
    assert_ranks_agree(model)


def check_broadcasting_a_state_dict():
    model, _ = injected(perceptron(seed=distributed.get_rank()), x := torch.ones(1, 24))
    for each in model.state_dict().values():
        distributed.broadcast(each, 0)
    assert_close(model(x), perceptron(seed=0)(x))


def check():
    check_data_parallel()
    check_broadcasting_a_state_dict()


def test_ranks_take_the_first_ranks_weights(tmp_path):
    on_two_ranks(check, tmp_path)
