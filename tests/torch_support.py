"""Small pruned models, and ways to compare them with their dense selves."""

import copy
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import ust.torch
from ust.codegen.cuda import lifetimes
from ust.interop import torch_dense, torch_tensors
from ust.torch import layouts, programs
from ust.torch.repetition import never

PANELS = "(i, j) -> (j / 8: dense, i: dense, j % 8: compressed)"
X = torch.randn(5, 24, generator=torch.Generator().manual_seed(1))


def perceptron(seed=0, amount=0.8):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 12, bias=False))
    ust.torch.prune(model, amount)
    return model


def assorted(seed):
    torch.manual_seed(seed)
    first, tied = nn.Linear(24, 24), nn.Linear(24, 24)
    tied.weight = first.weight
    rest = nn.Unflatten(1, (2, 3, 4)), nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Flatten()
    return nn.Sequential(first, tied, *rest, nn.Linear(24, 6), nn.Linear(6, 2)).eval()


class Masking(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


def masked(how, seed=0):
    torch.manual_seed(seed)
    layer = nn.Linear(24, 9)
    mask = torch.rand(9, 24) < 0.2
    layer.weight.data[tuple(mask.nonzero()[0])] = 0  # an entry all the same
    if how == "prune":
        prune.custom_from_mask(layer, "weight", mask)
        layer.weight = layer.weight.detach()
    else:
        parametrize.register_parametrization(layer, "weight", Masking(mask))
    return layer, mask


def injected(model, inputs, format="csr"):
    """The model with sparse weights, and a copy of it as it was."""
    dense = copy.deepcopy(model)
    report = ust.torch.inject(model, inputs, format=format)
    assert any(layer.format for layer in report.layers)
    return model, dense


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def is_sparse(module, name="weight"):
    return f"{name}_values" in dict(module.named_parameters(recurse=False))


@contextmanager
def only_kernels(monkeypatch):
    """Yields a list of the sparse products that run. Making a dense copy of a weight fails."""
    calls = []

    def counted(product):
        return lambda layout, *rest, **more: calls.append(layout) or product(layout, *rest, **more)

    with monkeypatch.context() as patch:
        patch.setattr(layouts.Layout, "scatter", None)
        patch.setattr(layouts.Layout, "repeat", property(lambda _: never, lambda *_: None), False)
        for name in ("linear", "conv2d"):
            patch.setattr(programs, name, counted(getattr(programs, name)))
        yield calls
    assert calls


def pretend_cuda(monkeypatch):
    """Make ust take every torch tensor for one on a GPU."""
    library, on = torch_dense.TorchOnGpu(0), layouts.Layout.on
    monkeypatch.setattr(lifetimes, "_current_streams", set())
    for module in (torch_dense, torch_tensors):
        monkeypatch.setattr(module, "library_of", lambda tensor: library)
    monkeypatch.setattr(torch_dense, "device_name", lambda device: "cpu")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0x70, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(layouts.Layout, "on", lambda self, device: on(self, torch.device("cuda")))
    monkeypatch.setattr(torch, "from_dlpack", lambda array: torch.from_numpy(array.get()))
