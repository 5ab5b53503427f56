"""Sparse weights in PyTorch models."""

from .sharding import Sharded, shard
from .wrapping import wrap

__all__ = ["Sharded", "shard", "wrap"]
