"""The download and compile caches, which a user's code may really write to."""

from __future__ import annotations

import getpass
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from scalemark.machine.mxnet_env import cache_dir

# Each names a cache of its own.
VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"),
    *("HF_MODULES_CACHE", "TRANSFORMERS_CACHE", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR"),
    *("PYTORCH_KERNEL_CACHE_PATH", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TIKTOKEN_CACHE_DIR"),
    *("UV_CACHE_DIR", "PIP_CACHE_DIR", "PYTHONPYCACHEPREFIX", "CUDA_MPS_PIPE_DIRECTORY"),
)


def caches() -> list[Path]:
    """Never all of ~/.cache, because some projects keep their checkpoints there."""
    home, temporary = Path.home(), Path(tempfile.gettempdir())
    base = _named("XDG_CACHE_HOME", home / ".cache")
    hub, torch = _named("HF_HOME", base / "huggingface"), _named("TORCH_HOME", base / "torch")
    mxnet = _named("MXNET_HOME", home / ".mxnet")
    # These are made, or a first download would be repeated at every launch.
    needed = [hub / name for name in ("hub", "datasets", "xet", "modules")]
    needed += [torch / "hub", torch / "kernels", base / "torch_extensions"]
    needed += [cache_dir() / "compiled", inductor_cache()]
    needed += [_named(name, base) for name in VARIABLES if os.getenv(name)]
    for path in needed:
        with suppress(OSError):
            path.mkdir(parents=True, exist_ok=True)
    others = [home / ".triton", home / ".nv", mxnet / "models", mxnet / "datasets"]
    others += [base / "uv", base / "pip", temporary / "data-gym-cache", Path("/tmp/nvidia-mps")]
    found = {path.resolve() for path in needed + others if os.path.isdir(path)}
    # A variable may name the project's own folder, or the whole home.
    projects = (Path.cwd(), home.resolve())
    return sorted(path for path in found if not any(p.is_relative_to(path) for p in projects))


def inductor_cache() -> Path:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        # A container's user may have no name.
        user = f"uid_{os.getuid()}"
    usual = Path(tempfile.gettempdir(), f"torchinductor_{user}")
    return _named("TORCHINDUCTOR_CACHE_DIR", usual)


def _named(variable: str, default: Path) -> Path:
    return Path(os.path.expanduser(os.getenv(variable) or default))
