"""What is known of a machine. `machine/` finds it out; this only describes it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Obstacle:
    """Why a framework, or the cards, cannot be used."""

    # "slow": it was still importing when time ran out.
    kind: Literal["absent", "slow", "broken"]
    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}".strip()


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_mb: int
    capability: tuple[int, int]
    near_cores: tuple[int, ...]
    # A MIG slice, not a whole card.
    mig: bool = False
    # It admits one process at a time.
    exclusive: bool = False
    # CUDA's number for it, in the order of the PCI bus. MIG anywhere leaves only the UUID sure.
    index: int | None = None


@dataclass(frozen=True)
class Inventory:
    """The cards that a run may use, in the order in which it takes them.

    `topology[i][j]` names the link between two of them. `obstacle` says why cards that are there
    cannot be used, and `hidden` that CUDA_VISIBLE_DEVICES asks for none.
    """

    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    topology: list[list[str]] = field(default_factory=list)
    obstacle: Obstacle | None = None
    hidden: bool = False
    # The UUIDs of each pair that the driver says has no peer access.
    without_peer_access: frozenset[frozenset[str]] = frozenset()

    @property
    def fault(self) -> str:
        return str(self.obstacle or "")


@dataclass(frozen=True)
class Interpreter:
    """A Python, and the environment variables that it must be started with."""

    python: Path
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Framework:
    interpreter: Interpreter | None = None
    versions: dict[str, str] = field(default_factory=dict)
    features: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    obstacle: Obstacle | None = None
    cannot_use_gpus: bool = False

    @property
    def problem(self) -> str:
        return str(self.obstacle or "")


@dataclass(frozen=True)
class Machine:
    device_type: str
    # Best first. On CPU each is a device, so there are no more than the quota can feed.
    cores: tuple[int, ...]
    gpus: Inventory
    # Only those that have been probed.
    frameworks: dict[str, Framework] = field(default_factory=dict)
    # GPUs were wanted if there were any, and there were none.
    fell_back: bool = False
    nodes: int = 1
    # The whole cores that a container's quota allows.
    quota: int | None = None
    memory_gb: float = math.inf
    free_shm_mb: float = math.inf
    variables: dict[str, str] = field(default_factory=dict)
    # The user's choice of an interpreter for PyTorch, and for a script.
    python: str | None = None

    @property
    def core_budget(self) -> int:
        """How many cores can be busy at once."""
        return len(self.cores[: self.quota])

    @property
    def cards(self) -> tuple[Gpu, ...]:
        """Those that a run would use."""
        return self.gpus.gpus if self.device_type == "cuda" else ()

    @property
    def has_tf32(self) -> bool:
        """Every card is Ampere or later."""
        return bool(self.cards) and all(card.capability >= (8, 0) for card in self.cards)

    @property
    def capacity(self) -> int:
        """Devices on this node."""
        return len(self.gpus.gpus if self.device_type == "cuda" else self.cores)


def why_no_gpu(found: Inventory) -> str:
    return "CUDA_VISIBLE_DEVICES hides every GPU" if found.hidden else "no NVIDIA GPU was found"


def has_code_for(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """Whether a build for these targets runs on a card. A build that lists none is trusted."""
    return not architectures or any(_runs_on(target, capability) for target in architectures)


def _runs_on(target: str, card: tuple[int, int]) -> bool:
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", target)
    if not match:
        return False
    kind, major, minor, suffix = match.groups()
    built = int(major), int(minor)
    if suffix == "a":
        return built == card
    # Machine code stays within its major version; plain PTX compiles for any later card.
    return built <= card and (built[0] == card[0] or (kind == "compute" and not suffix))
