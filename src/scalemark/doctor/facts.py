"""What the doctor learns about a machine, and the form of what it concludes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from scalemark.machine.survey import Machine


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "warning", "error"]
    topic: str
    message: str
    remedy: str = ""


@dataclass(frozen=True)
class Card:
    """A GPU's present state. None is something that NVML would not say."""

    index: int
    reachable: bool = True
    compute_mode: int | None = None
    throttled: bool | None = None
    pcie_lanes: int | None = None
    max_pcie_lanes: int | None = None
    # NVML's peer-to-peer status with each later card.
    peers: dict[int, int | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Transfer:
    """An all-reduce of one size, with its bandwidths as nccl-tests defines them."""

    bytes: int
    latency_us: float
    algorithm_gb_per_sec: float
    bus_gb_per_sec: float

    @classmethod
    def of(cls, size: int, seconds: float, ranks: int) -> Transfer:
        rate = size / seconds / 1e9
        return cls(size, seconds * 1e6, rate, rate * 2 * (ranks - 1) / ranks)


@dataclass(frozen=True)
class Collective:
    ranks: int
    library: str = ""
    correct: bool = False
    failure: str = ""
    # If time ran out: where each rank was ("" for still importing), and since when none had moved.
    stages: tuple[str, ...] = ()
    stalled_seconds: float = 0.0
    sweep: tuple[Transfer, ...] = ()


@dataclass(frozen=True)
class Facts:
    # With both frameworks. MXNet has no interpreter if its environment is not built.
    machine: Machine
    cpu: str
    host_cores: int
    memory_gb: float
    free_memory_gb: float
    # None where there is no /dev/shm that can be written.
    free_shm_gb: float | None
    limit_seconds: float
    variables: dict[str, str] = field(default_factory=dict)
    tenants: tuple[str, ...] = ()
    cards: tuple[Card, ...] = ()
    collective: Collective | None = None
    # The message sizes that --bandwidth asked for.
    sizes: tuple[int, ...] = ()
