"""Which node this is, from the options or from Slurm, and its address."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from scalemark.errors import UsageError

DEFAULT_PORT = 29400
MAX_NODES = 1024


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    rank: int = 0
    master_addr: str = ""
    master_port: int = DEFAULT_PORT
    interface: str | None = None


def nodes_from(
    variables: Mapping[str, str],
    nnodes: int | None = None,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    interface: str | None = None,
) -> Nodes:
    """Under srun, each task is a node.

    A batch script's own shell is no step, and under `srun --pty` only one task has the terminal
    and runs this. Both are one node.
    """
    tasks = 1 if _in_pty_shell(variables) else int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if nnodes is None and tasks > 1:
        nnodes = tasks
        node_rank = int(variables["SLURM_PROCID"]) if node_rank is None else node_rank
        master_addr = master_addr or first_host(variables["SLURM_STEP_NODELIST"])
        # Two jobs may share their first node.
        master_port = master_port or 20_000 + int(variables["SLURM_JOB_ID"]) % 10_000
    if nnodes is None and (node_rank or master_addr):
        raise UsageError("--node-rank and --master-addr need --nnodes.")
    if nnodes is None or (nnodes == 1 and not node_rank):
        return Nodes()
    if not 1 <= nnodes <= MAX_NODES:
        raise UsageError(f"--nnodes must be from 1 to {MAX_NODES}, not {nnodes}.")
    if node_rank is None or not 0 <= node_rank < nnodes:
        raise UsageError(f"--nnodes {nnodes} needs a --node-rank from 0 to {nnodes - 1}.")
    if not master_addr:
        raise UsageError(f"--nnodes {nnodes} needs --master-addr, the address of node 0.")
    if master_port is not None and not 0 < master_port < 65_536:
        raise UsageError(f"--master-port must be from 1 to 65535, not {master_port}.")
    if interface:
        address_of(interface)
    return Nodes(nnodes, node_rank, master_addr, master_port or DEFAULT_PORT, interface)


def _in_pty_shell(variables: Mapping[str, str]) -> bool:
    """An srun started from that shell passes SLURM_PTY_PORT on, but not the terminal."""
    started_by_srun = variables.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" not in variables or started_by_srun:
        return False
    # Slurm's own task keeps the terminal, even where this process has left it by setsid.
    pids = os.getpid(), int(variables.get("SLURM_TASK_PID", os.getpid()))
    return any(map(_has_terminal, pids))


def _has_terminal(pid: int) -> bool:
    try:
        return psutil.Process(pid).terminal() is not None
    except psutil.Error:
        return False


def first_host(node_list: str) -> str:
    """The first name in Slurm's notation: gpu[07-09,12],cpu1 gives gpu07."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).split(",")[0]


def _addresses() -> dict[str, list[str]]:
    return {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }


def address_of(interface: str) -> str:
    usable = {name: found for name, found in _addresses().items() if found}
    if interface not in usable:
        raise UsageError(
            f'--interface: "{interface}" has no IPv4 address here. Choose from {", ".join(usable)}.'
        )
    return usable[interface][0]


def interface_of(address: str) -> str:
    return next((name for name, found in _addresses().items() if address in found), "lo")
