"""The line between the nodes' managers, which keeps them in step. Training does not use it.

Every node runs the same code, and posts one value a round. Node 0 passes each on to the rest.
Only a manager that holds the user's key can join.
"""

from __future__ import annotations

import errno
import json
import queue
import socket
import threading
import time
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import asdict
from multiprocessing import AuthenticationError
from typing import Any, BinaryIO

from scalemark.errors import ScalemarkError, UsageError
from scalemark.launch import node_key
from scalemark.launch.nodes import Nodes, address_of
from scalemark_runners.protocol import lines

CALL_SECONDS = 5
HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 20
MAX_MESSAGE_BYTES = 1 << 28


class NodeLost(ScalemarkError):
    """Another node has stopped, or cannot be reached."""


class Link:
    def __init__(self, nodes: Nodes, timeout: float) -> None:
        self.nodes = nodes
        self.lost: str | None = None
        self._silence = max(3 * HEARTBEAT_SECONDS, min(SILENCE_SECONDS, timeout))
        self._round = 0
        self._posts: dict[int, dict[int, Any]] = defaultdict(dict)
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self._peers: dict[int, socket.socket] = {}
        self.address = "127.0.0.1"
        if nodes.count == 1:
            return
        self._key = node_key.load()
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            (self._call if nodes.rank else self._answer)(time.monotonic() + timeout)
        except BaseException as error:
            self.close(str(error))
            raise

    def _answer(self, deadline: float) -> None:
        nodes = self.nodes
        host = address_of(nodes.interface) if nodes.interface else nodes.master_addr
        try:
            listening = socket.create_server((host, nodes.master_port), backlog=socket.SOMAXCONN)
        except OSError as error:
            busy = error.errno == errno.EADDRINUSE
            remedy = (
                "Choose another --master-port" if busy else "--master-addr must be node 0's own"
            )
            cause = "the port is in use" if busy else error.strerror
            raise UsageError(
                f"cannot listen on {host}:{nodes.master_port}: {cause}. {remedy}."
            ) from None
        callers: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        with closing(lines.Listener(listening, self._key, callers.put)) as listener:
            while missing := sorted(set(range(1, nodes.count)) - self._peers.keys()):
                try:
                    peer = callers.get(timeout=max(0.01, deadline - time.monotonic()))
                except queue.Empty:
                    remedy = "Start it with the same --master-addr, and check the firewall."
                    if listener.refused:
                        remedy = (
                            f"A caller at {listener.refused} had another key. "
                            + node_key.how_to_copy(nodes.master_addr)
                        )
                    raise NodeLost(
                        f"node {missing[0]} did not reach {host}:{nodes.master_port} within "
                        f"--timeout. {remedy}"
                    ) from None
                self._admit(peer, missing)

    def _admit(self, peer: socket.socket, missing: list[int]) -> None:
        peer.settimeout(CALL_SECONDS)
        stream = peer.makefile("rb")
        try:
            rank, count = json.loads(stream.readline(100))
        except (OSError, ValueError, TypeError):
            peer.close()
            return
        # Not the listener's own, which may be 0.0.0.0: MXNet would then listen everywhere too.
        self.address = peer.getsockname()[0]
        self._add(rank if rank in missing else -1, peer, stream)
        if count != self.nodes.count:
            raise UsageError(f"node {rank} has --nnodes {count}, and node 0 {self.nodes.count}.")
        if rank not in missing:
            raise UsageError(f"two nodes have --node-rank {rank}.")

    def _call(self, deadline: float) -> None:
        nodes = self.nodes
        while True:
            try:
                peer = lines.call(nodes.master_addr, nodes.master_port, self._key, CALL_SECONDS)
                break
            except AuthenticationError:
                raise UsageError(
                    f"node 0 at {nodes.master_addr}:{nodes.master_port} has another key. "
                    + node_key.how_to_copy(nodes.master_addr)
                ) from None
            except OSError as error:
                if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                    raise NodeLost(
                        f"cannot reach node 0 at {nodes.master_addr}:{nodes.master_port}: "
                        f"{error.strerror or error}. Check --master-addr and the firewall."
                    ) from None
                time.sleep(0.5)
        self.address = address_of(nodes.interface) if nodes.interface else peer.getsockname()[0]
        # The thread that listens to node 0 reports its loss.
        with suppress(OSError):
            peer.sendall(json.dumps([nodes.rank, nodes.count]).encode() + b"\n")
        self._add(0, peer, peer.makefile("rb"))

    def _add(self, rank: int, peer: socket.socket, stream: BinaryIO) -> None:
        peer.settimeout(self._silence)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers[rank] = peer
        threading.Thread(target=self._listen, args=(rank, stream), daemon=True).start()

    def _listen(self, rank: int, stream: BinaryIO) -> None:
        try:
            while "lost" not in (message := json.loads(stream.readline(MAX_MESSAGE_BYTES))):
                if message:
                    self._send(message, skip=rank)
                    self._receive(message)
            why = message["lost"]
        except TimeoutError:
            why = f"node {rank} was lost: nothing came from it for {self._silence:g} s"
        except (OSError, ValueError, TypeError, KeyError):
            why = f"node {rank} was lost: its connection ended"
        self._send({"lost": why}, skip=rank)
        with self._changed:
            self.lost = self.lost or why
            self._changed.notify_all()

    def _receive(self, message: dict[str, Any]) -> None:
        with self._changed:
            self._posts[message["round"]][message["node"]] = message["value"]
            self._changed.notify_all()

    def _send(self, message: dict[str, Any], skip: int | None = None) -> None:
        line = json.dumps(message, default=asdict).encode() + b"\n"
        with self._sending:
            for rank, peer in list(self._peers.items()):
                # The thread that listens to a peer reports its loss.
                with suppress(OSError):
                    if rank != skip:
                        peer.sendall(line)

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            self._send({})

    def posted(self) -> dict[int, Any]:
        """This round's values so far, by node."""
        with self._changed:
            return dict(self._posts[self._round])

    def post(self, value: Any) -> None:
        """Give this node's value for the round, unless it already has."""
        if self.nodes.rank not in self.posted():
            message = {"round": self._round, "node": self.nodes.rank, "value": value}
            self._receive(json.loads(json.dumps(message, default=asdict)))
            self._send(message)

    def gather(self, value: Any = None) -> list[Any]:
        """Post, wait for every node's value, and end the round."""
        self.post(value)
        with self._changed:
            posts = self._posts[self._round]
            self._changed.wait_for(lambda: len(posts) == self.nodes.count or self.lost)
            if len(posts) < self.nodes.count:
                raise NodeLost(self.lost)
            del self._posts[self._round]
            self._round += 1
        return [posts[node] for node in range(self.nodes.count)]

    def close(self, why: str = "") -> None:
        self._closed.set()
        if not self.lost:
            self._send({"lost": f"node {self.nodes.rank} stopped" + (f": {why}" if why else "")})
        for peer in self._peers.values():
            with suppress(OSError):
                peer.shutdown(socket.SHUT_WR)
            peer.close()
