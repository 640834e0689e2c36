"""Scaling benchmarks for data-parallel training in PyTorch and MXNet.

What is exported here is the Python API. Every other module is internal, and may change.
"""

from scalemark.api import load_run, run_suite
from scalemark.errors import ScalemarkError, UsageError

__version__ = "0.1.0"
__all__ = ["ScalemarkError", "UsageError", "__version__", "load_run", "run_suite"]
