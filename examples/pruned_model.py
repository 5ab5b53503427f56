"""Prune a model, store its weights sparse, train it further, and save it."""

import torch
from torch import nn

import ust.torch


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))


torch.manual_seed(0)
model, x = network(), torch.randn(64, 256)
with torch.no_grad():
    target = model(x)

ust.torch.prune(model, 0.9)
print(ust.torch.inject(model, x))

# Pruning has cost accuracy. Training the weights that are left wins some of it back.
optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(31):
    optimiser.zero_grad()
    loss = nn.functional.mse_loss(model(x), target)
    loss.backward()
    optimiser.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

ust.torch.save(model, "model.safetensors")
ust.torch.load(restored := network(), "model.safetensors")
assert torch.equal(restored(x), model(x))
