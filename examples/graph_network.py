"""Two unmodified PyTorch Geometric layers learn the communities of a graph, through ust."""

import torch
from torch_geometric.nn import GCNConv

import ust

torch.manual_seed(0)
nodes, communities, degree = 4000, 4, 12

# Node n belongs to community n % 4. Four in five of its edges stay there.
labels = torch.arange(nodes) % communities
targets = torch.arange(nodes).repeat(degree)
sources = torch.randint(nodes, targets.shape)
inside = torch.rand(targets.shape) < 0.8
sources = torch.where(inside, sources - sources % communities + labels[targets], sources)
graph = ust.from_coords([targets, sources], torch.ones(len(targets)), (nodes, nodes), "csr")
adjacency = ust.torch.wrap(graph)

# A node's own features say little about it, and only one label in ten is known.
features = torch.randn(nodes, 16) + 0.8 * torch.eye(16)[labels]
known = torch.rand(nodes) < 0.1

first, second = GCNConv(16, 32, cached=True), GCNConv(32, communities, cached=True)
optimiser = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=0.02)
for step in range(41):
    scores = second(first(features, adjacency).relu(), adjacency)
    loss = torch.nn.functional.cross_entropy(scores[known], labels[known])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 10 == 0:
        accuracy = (scores.argmax(1) == labels)[~known].float().mean()
        print(f"step {step:2}: loss {loss.item():.3f}, {accuracy:.1%} of the other labels right")
