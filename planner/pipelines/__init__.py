"""Several kernels as one call: fused programs, and the layers of pruned models."""
