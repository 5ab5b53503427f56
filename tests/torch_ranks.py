"""One of two ranks that prune differently, choose differently, and then train together."""

import os
import sys
from datetime import timedelta

import torch
from torch import distributed, nn

import ust.torch


def main(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.manual_seed(rank)
    model = nn.ModuleList(nn.Linear(24, 24, bias=False) for _ in range(3))
    model.forward = lambda x: sum(layer(x) for layer in model)
    ust.torch.prune(model, 0.8)
    formats = dict(zip(model, [("csr", "bitmap", "dense"), ("csc", "dense", "csr")][rank]))
    ust.torch.inject(model, torch.ones(1, 24), format=formats.get)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=30), 2, rank)

    parallel = nn.parallel.DistributedDataParallel(model)
    assert [each.shape for each in model.parameters()] == [(115,), (115,), (24, 24)]
    parallel(torch.full((1, 24), 1.0 + 2 * rank)).sum().backward()
    assert all((each.grad == 2).all() for each in model.parameters())
    optimiser.step()
    states = [None, None]
    distributed.all_gather_object(states, model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    del parallel  # as the group's last owner, it would wait for gloo's threads and keep the GIL
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
