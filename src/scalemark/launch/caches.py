"""The download and compile caches, which a user's code may really write to."""

from __future__ import annotations

import getpass
import os
import re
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
CACHE_NAME = re.compile(
    r"cache|hugging|triton|inductor|extensions|(^|[\W_])(hf|hub|torch|mxnet|mps|uv|pip)($|[\W_])",
    re.IGNORECASE,
)


def caches() -> list[Path]:
    """Never all of ~/.cache, because some projects keep their checkpoints there."""
    home, temporary = Path.home(), Path(tempfile.gettempdir())
    base = _named("XDG_CACHE_HOME", home / ".cache")
    hub, torch = _named("HF_HOME", base / "huggingface"), _named("TORCH_HOME", base / "torch")
    # These are made, or a first download would be repeated at every launch.
    needed = _within(hub, "hub", "datasets", "xet", "modules") + _within(torch, "hub", "kernels")
    needed += [base / "torch_extensions", cache_dir() / "compiled"]
    named = [inductor_cache(), *(_named(name, base) for name in VARIABLES if os.getenv(name))]
    needed += filter(_is_only_a_cache, named)
    if os.path.exists("/dev/nvidiactl"):
        needed += [_named("TRITON_HOME", home) / ".triton", home / ".nv"]
    for path in needed:
        if not path.resolve().is_relative_to(Path.cwd()) or path.is_relative_to(base):
            with suppress(OSError):
                path.mkdir(parents=True, exist_ok=True)
    others = _within(_named("MXNET_HOME", home / ".mxnet"), "models", "datasets")
    others += [base / "uv", base / "pip", temporary / "data-gym-cache", Path("/tmp/nvidia-mps")]
    return sorted({path.resolve() for path in needed + others if os.path.isdir(path)})


def _within(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names] if _is_only_a_cache(folder) else []


def _is_only_a_cache(folder: Path) -> bool:
    """A variable may name a whole disk, or the project's own folder, with checkpoints in it."""
    own = (Path.cwd(), Path.home().resolve(), Path(tempfile.gettempdir()).resolve())
    if any(each.is_relative_to(folder.resolve()) for each in own):
        return False
    return bool(CACHE_NAME.search(folder.name)) or not os.path.exists(folder)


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
