"""Scaling benchmarks for data-parallel training in PyTorch and MXNet."""

__version__ = "0.1.0"
