"""Sparse weights in PyTorch models, and sparse matrices as torch tensors."""

# ruff: noqa: E402
from ..extras import require

require("torch")
require("safetensors")

from .. import dynamo
from . import optimisers, replicas
from .checkpoints import load, save
from .injection import eject, inject
from .pruning import prune
from .report import LayerReport, Report
from .sharding import Sharded, shard
from .wrapping import wrap

__all__ = [
    "LayerReport",
    "Report",
    "Sharded",
    "eject",
    "inject",
    "load",
    "prune",
    "save",
    "shard",
    "wrap",
]

dynamo.register()
optimisers.watch()
replicas.watch()
