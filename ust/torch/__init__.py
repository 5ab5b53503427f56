"""Sparse weights in PyTorch models."""
