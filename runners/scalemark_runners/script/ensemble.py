"""The processes that train, on every node, as node 0's conductor directs them.

Each connects at its first update, and from then on trains only when it is told to.
"""

from __future__ import annotations

import queue
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from scalemark_runners import pulse
from scalemark_runners.protocol import InputError, Job
from scalemark_runners.protocol.files import decode
from scalemark_runners.protocol.lines import Line, Listener, join
from scalemark_runners.protocol.scripts import Briefing, Member, Stretch
from scalemark_runners.script.processes import Copies

T = TypeVar("T")
POLL_SECONDS = 0.1
UNEXPECTED = (
    "more processes train than were expected. If the script starts its own ranks, give it "
    "their number with {devices}, and have them join one process group"
)


@dataclass
class Rank:
    line: Line
    member: Member
    # What it has sent unasked.
    notes: list[Any] = field(default_factory=list)


class Ensemble:
    def __init__(self, job: Job, copies: Copies, master_port: int) -> None:
        assert job.command and job.seat.store_fd is not None
        self.ranks: list[Rank] = []
        self._least = job.seat.ranks
        self._copies, self._master_port = copies, master_port
        self._followers: list[Line] = []
        self._inbox: queue.SimpleQueue[tuple[Line, Any]] = queue.SimpleQueue()
        listener = socket.socket(fileno=job.seat.store_fd)
        Listener(listener, job.seat.key, lambda connection: self._listen(Line(connection)))

    @property
    def updates(self) -> int:
        return pulse.updates()

    def _listen(self, line: Line) -> None:
        message = line.receive()
        if message == "follower":
            self._followers.append(line)
            line.send(self._master_port)
        elif isinstance(message, dict):
            while message:
                self._inbox.put((line, message))
                message = line.receive()
            self._inbox.put((line, None))

    def _next(self, deadline: float | None = None) -> tuple[Line, Any]:
        while deadline is None or time.monotonic() < deadline:
            try:
                line, message = self._inbox.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if not self._copies.have_ended():
                    continue
                message = None
            if message is None:
                raise self._copies.why_ended()
            if "answer" in message:
                return line, message["answer"]
            next(rank for rank in self.ranks if rank.line is line).notes.append(message["note"])
        raise TimeoutError

    def _arrival(self) -> tuple[Line, Any]:
        try:
            return self._next()
        except InputError as error:
            if self._copies.start_plainly(error):
                # A script that needs the variables fails now for the want of them.
                with suppress(InputError):
                    return self._next()
            raise

    def gather(self) -> None:
        """Wait until every process has made its first update."""
        while len(self.ranks) < max([self._least, *(rank.member.ranks for rank in self.ranks)]):
            line, answer = self._arrival()
            self.ranks.append(Rank(line, decode(Member, answer)))
        self.ranks.sort(key=lambda rank: rank.member.rank)
        pids = [rank.member.pid for rank in self.ranks]
        self._copies.pin(pids)
        # The manager asks a hung launch for its stacks before ending it.
        signal.signal(signal.SIGUSR1, lambda *_: self._copies.dump_stacks(pids))

    def ask(
        self,
        kind: type[T],
        name: str,
        *arguments: Any,
        of: Sequence[Rank] | None = None,
        patience: float | None = None,
    ) -> list[T]:
        """Have the ranks call a method of their watcher. After `patience`, raise TimeoutError."""
        asked = self.ranks if of is None else of
        for rank in asked:
            rank.line.send([name, arguments])
        deadline = patience and time.monotonic() + patience
        answers: dict[Line, Any] = {}
        while len(answers) < len(asked):
            line, answers[line] = self._next(deadline)
            if all(line is not rank.line for rank in asked):
                raise InputError(UNEXPECTED)
            pulse.beat()
        return [decode(kind, answers[rank.line]) for rank in asked]

    def tell(self, name: str, *arguments: Any, of: Sequence[Rank] | None = None) -> None:
        self.ask(type(None), name, *arguments, of=of)

    def train(self, count: int, patience: float | None = None) -> list[Stretch]:
        return self.ask(Stretch, "train", count, patience=patience)

    def describe(self) -> list[Member]:
        return self.ask(Member, "describe")

    def dismiss(self) -> None:
        for line in self._followers:
            line.send("done")


def conduct(
    job: Job, purpose: str, work: Callable[[Ensemble], list[T]], folder: str = ""
) -> list[T]:
    """Node 0 does the work, and has all the results. Other nodes only keep their ranks alive."""
    command, seat = job.command, job.seat
    assert command
    leader = None
    if seat.rank:
        leader = join(seat.store_host, seat.store_port, seat.key)
        leader.send("follower")
        port = leader.receive()
    else:
        with socket.create_server((seat.store_host, 0)) as unused:
            port = unused.getsockname()[1]
    where = seat.store_host, seat.store_port, seat.key
    copies = Copies(command, Briefing(purpose, str(pulse.job_path), *where, port, folder), port)
    try:
        copies.start()
        if leader:
            _follow(leader, copies)
            return []
        ensemble = Ensemble(job, copies, port)
        ensemble.gather()
        results = work(ensemble)
        ensemble.dismiss()
        return results
    finally:
        copies.end()


def _follow(leader: Line, copies: Copies) -> None:
    heard: list[Any] = []
    listening = threading.Thread(target=lambda: heard.append(leader.receive()), daemon=True)
    listening.start()
    while listening.is_alive() and not copies.have_ended():
        listening.join(POLL_SECONDS)
    # Its ranks go when node 0's conductor does, which may be just before its word is read.
    listening.join(1)
    if heard != ["done"]:
        raise InputError("the connection closed on node 0") if heard else copies.why_ended()
