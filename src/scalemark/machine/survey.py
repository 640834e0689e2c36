"""Choose the type of device, and describe the machine for a run's records."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scalemark import __version__
from scalemark.errors import UsageError
from scalemark.machine import cpus, gpus
from scalemark.machine.frameworks import Framework

# Variables that change a figure and hold no secret. Nothing else is recorded.
RECORDED_VARIABLES = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "MXNET_ENGINE_TYPE",
    "MXNET_EXEC_BULK_EXEC_TRAIN",
    "MXNET_GPU_MEM_POOL_TYPE",
    "MXNET_KVSTORE_BIGARRAY_BOUND",
    "MXNET_KVSTORE_USETREE",
    "MXNET_UPDATE_ON_KVSTORE",
    "NCCL_ALGO",
    "NCCL_IB_DISABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_PROTO",
    "NCCL_SHM_DISABLE",
    "OPENBLAS_CORETYPE",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCH_NCCL_BLOCKING_WAIT",
)


@dataclass(frozen=True)
class Machine:
    device_type: str
    cores: tuple[int, ...]
    gpus: gpus.Inventory
    # Only those that have been probed.
    frameworks: dict[str, Framework] = field(default_factory=dict)
    # GPUs were wanted if there were any, and there were none.
    fell_back: bool = False
    nodes: int = 1

    @property
    def capacity(self) -> int:
        """Devices on this node."""
        return len(self.gpus.gpus if self.device_type == "cuda" else self.cores)


def survey(asked: str) -> Machine:
    """A machine whose cards are there but unusable stays "cuda", so that its cells fail."""
    found = gpus.inventory()
    has_cards = bool(found.gpus or found.fault)
    if asked == "cuda" and not has_cards:
        raise UsageError(f"--device-type cuda, but {why_no_gpu(found)}. Use --device-type cpu.")
    device_type = "cuda" if has_cards and asked != "cpu" else "cpu"
    fell_back = asked == "auto" and not has_cards
    return Machine(device_type, tuple(cpus.usable_cores()), found, fell_back=fell_back)


def why_no_gpu(found: gpus.Inventory) -> str:
    return "CUDA_VISIBLE_DEVICES hides every GPU" if found.hidden else "no NVIDIA GPU was found"


def environment(machine: Machine) -> dict[str, Any]:
    versions = {"scalemark": __version__}
    for name, framework in machine.frameworks.items():
        prefix = "torch" if name == "pytorch" else "mxnet"
        for key, version in framework.versions.items():
            if key not in ("python", "cuda", "cudnn", "nccl"):
                versions[key] = version
            elif key == "python" or machine.device_type == "cuda":
                versions[f"{key} ({prefix})"] = version
    if machine.gpus.driver:
        versions["driver"] = machine.gpus.driver
    names = [gpu.name for gpu in machine.gpus.gpus]
    return {
        "hardware": {**cpus.describe(), "gpus": names, "topology": machine.gpus.topology},
        "versions": versions,
        "commit": _commit(),
        "variables": {name: os.environ[name] for name in RECORDED_VARIABLES if name in os.environ},
        "nodes": machine.nodes,
    }


def _commit() -> str | None:
    checkout = Path(__file__).resolve().parents[3]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
