"""Training a graph network with PyTorch Geometric, on torch's CSR and on a wrapped matrix."""

from copy import deepcopy

import peers
from inputs import Matrices
from report import Report

import ust
from ust.timing import WrongAnswer, race

FEATURES, HIDDEN, CLASSES = 64, 64, 16


def gcn(matrices: Matrices, report: Report) -> None:
    """A step of Adam on two `GCNConv` layers of 64 and 16 channels, with 64 features, in float32.

    Each square matrix is a graph. With `cached=False`, every layer normalises it in every step.
    """
    torch = peers.load_torch()
    from torch_geometric.nn import GCNConv

    for name, matrix in matrices.items():
        if matrix.shape[0] != matrix.shape[1]:
            continue
        torch.manual_seed(0)
        nodes, weights = matrix.shape[0], torch.from_numpy(abs(matrix.data)).float()
        indices = (torch.from_numpy(each).long() for each in (matrix.indptr, matrix.indices))
        plain = torch.sparse_csr_tensor(*indices, weights, matrix.shape)
        data = torch.randn(nodes, FEATURES), torch.randint(CLASSES, (nodes,))
        for cached in (True, False):
            report.start(name)
            sizes = (FEATURES, HIDDEN), (HIDDEN, CLASSES)
            layers = torch.nn.ModuleList(GCNConv(*size, cached=cached) for size in sizes)
            graphs = {"torch CSR": plain, "ust": ust.torch.wrap(plain)}
            steps = {key: trainer(deepcopy(layers), each, *data) for key, each in graphs.items()}
            theirs, ours = (step() for step in steps.values())
            if not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3 * theirs.abs().max()):
                raise WrongAnswer("the first layer's gradient is not torch's")
            report.record(race(steps))
            report.compare(f"cached={cached}", "torch CSR")


def trainer(layers, graph, features, labels):
    torch = peers.load_torch()
    first, second = layers
    optimiser = torch.optim.Adam(layers.parameters())

    def step():
        optimiser.zero_grad()
        scores = second(first(features, graph).relu(), graph)
        torch.nn.functional.cross_entropy(scores, labels).backward()
        optimiser.step()
        return first.lin.weight.grad

    return step
