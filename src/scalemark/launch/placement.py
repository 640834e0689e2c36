"""Which cores and GPUs each process of a cell gets on this node."""

from __future__ import annotations

from dataclasses import dataclass

from scalemark.catalog import runner_named
from scalemark.machine.survey import Machine
from scalemark.plan.cells import Cell

# For each GPU: more decode JPEGs no faster than it can take them.
MAX_LOADER_WORKERS = 32
# What most scripts pass to DataLoader.
ORDINARY_LOADER_WORKERS = 4


@dataclass(frozen=True)
class Seat:
    """One worker's place."""

    device_ids: tuple[int, ...]
    cores: tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    seats: list[Seat]
    gpu_uuids: list[str]
    # Where the scheduler and servers may run.
    cores: tuple[int, ...]


def place(cell: Cell, machine: Machine) -> Placement:
    count = cell.devices // cell.nodes
    layout = runner_named(cell.runner).layout
    size = count if layout == "single" else cell.devices_per_worker or 1
    # Counting round again is what oversubscribes.
    slots = [device % machine.capacity for device in range(count)]
    groups = [slots[start : start + size] for start in range(0, count, size)]
    if cell.device_type == "cpu":
        seats = [
            Seat(tuple(range(size)), tuple(sorted({machine.cores[slot] for slot in group})))
            for group in groups
        ]
        return Placement(seats, [], machine.cores[:count])
    cards = machine.gpus.gpus[:count]
    nearby = [
        tuple(core for core in machine.cores if any(core in cards[s].near_cores for s in group))
        or machine.cores
        for group in groups
    ]
    seats = []
    for index, (group, cores) in enumerate(zip(groups, nearby, strict=True)):
        # Workers near the same cores share them out.
        share = cores[nearby[:index].count(cores) :: nearby.count(cores)]
        seats.append(Seat(tuple(group), share or cores))
    return Placement(seats, [card.uuid for card in cards], machine.cores)


def loader_workers(cell: Cell, seat: Seat) -> int:
    """A CPU device is one core, which loads its own data. A GPU's spare cores load for it."""
    if cell.loader_workers is not None:
        return cell.loader_workers
    if cell.device_type == "cpu":
        return 0
    ordinary = cell.stock or cell.data == "custom"
    most = (ORDINARY_LOADER_WORKERS if ordinary else MAX_LOADER_WORKERS) * len(seat.device_ids)
    return max(1, min(most, len(seat.cores) - 1))
