"""The machine, its frameworks and the prepared data: what every command launches cells on."""

from __future__ import annotations

import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from scalemark.catalog import RUNNERS, workload_named
from scalemark.data.prepare import Prepared, prepare
from scalemark.launch.orders import LOOPBACK, Rendezvous, job_for, orders_for
from scalemark.launch.processes import Outcome, run_processes
from scalemark.machine import frameworks
from scalemark.machine.survey import Machine
from scalemark.plan.cells import Cell
from scalemark.plan.support import obstacle
from scalemark_runners.protocol import Job

Say = Callable[[str], None]


class Bench:
    def __init__(self, machine: Machine, scratch: Path, say: Say) -> None:
        self.machine = machine
        self.scratch = scratch
        self.say = say
        self._data: dict[tuple[str, str], Prepared] = {}

    def prepare_data(self, cells: Iterable[Cell], splits: tuple[str, ...] = ("train",)) -> None:
        """Read and check each data set once, however many launches use it."""
        for cell in cells:
            key = _data_key(cell)
            if cell.data not in ("synthetic", "custom") and key not in self._data:
                self.say(f"Reading {cell.data}")
                into = self.scratch / f"data-{len(self._data)}"
                self._data[key] = prepare(key[0], Path(cell.data), into, splits)

    def use_data(self, cell: Cell, prepared: Prepared) -> None:
        self._data[_data_key(cell)] = prepared

    def train_samples(self, cell: Cell) -> int | None:
        prepared = self._data.get(_data_key(cell))
        family = workload_named(cell.workload).family
        return prepared.counts["train"] if prepared else family.train_samples

    def find_frameworks(self, cells: Iterable[Cell], mxnet_python: str | None) -> None:
        """Set up and probe the frameworks of those cells that could otherwise run."""
        machine = self.machine
        names = {RUNNERS[cell.runner].framework for cell in cells if not obstacle(cell, machine)}
        located = {
            name: frameworks.locate(name, machine.device_type, mxnet_python, self.say)
            for name in sorted(names, reverse=True)
        }
        cards = machine.gpus.gpus if machine.device_type == "cuda" else ()
        with ThreadPoolExecutor() as pool:
            probes = {
                name: pool.submit(frameworks.probe, name, found, machine.device_type, cards)
                for name, found in located.items()
            }
        self.machine = replace(machine, frameworks={n: p.result() for n, p in probes.items()})

    def job(self, cell: Cell, task: str) -> Job:
        job = job_for(cell, task)
        prepared = self._data.get(_data_key(cell))
        if prepared is None:
            return job
        return replace(job, data_kind=prepared.kind, data_folder=str(prepared.folder))

    def launch(self, cell: Cell, job: Job, logs: Path, timeout: float | None) -> Outcome:
        """Run the job in fresh processes, laid out as the cell says."""
        with (
            socket.create_server((LOOPBACK, 0), backlog=4096) as listener,
            tempfile.TemporaryDirectory(dir=self.scratch) as scratch,
        ):
            port = listener.getsockname()[1]
            if job.strategy != "ddp":
                # MXNet's scheduler binds the port itself.
                listener.close()
            meeting = Rendezvous(port, listener.fileno() if job.strategy == "ddp" else None)
            orders = orders_for(cell, job, self.machine, meeting)
            return run_processes(orders, Path(scratch), logs, timeout)


def _data_key(cell: Cell) -> tuple[str, str]:
    return workload_named(cell.workload).family.name, cell.data


@contextmanager
def open_bench(machine: Machine, say: Say) -> Iterator[Bench]:
    scratch = Path(tempfile.mkdtemp(prefix="scalemark-"))
    try:
        yield Bench(machine, scratch, say)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
