"""The flow's handle on a trainer whose ranks torchrun has started, on one node or several."""

import secrets
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from pathlib import Path
from typing import Any

from rl_core.algorithm.updates import Tokens, Update
from rl_core.cluster.jobs import Job, Jobs
from rl_core.cluster.layout import Slot
from rl_core.errors import RunFailed
from rl_core.trainer import wire
from rl_core.trainer.protocol import Logprobs, OptimizerStep, TrainerInfo, TrainerSpec

_TORCHRUN_EXIT_SECONDS = 10
_OTHER_ERRORS_SECONDS = 2


class RemoteTrainer:
    def __init__(self, spec: TrainerSpec, nodes: Sequence[Slot], jobs: Jobs) -> None:
        """Starts torchrun on each node and returns. The first command waits for the ranks to connect."""
        self.jobs = jobs
        self.size = sum(len(node.gpus) for node in nodes)
        self.folder = jobs.folder
        self.batch = jobs.folder / "batch.safetensors"
        self.connections: dict[int, Connection] = {}
        self._ready = False
        self._token = secrets.token_hex(32).encode()
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "token").touch(mode=0o600)
        (self.folder / "token").write_bytes(self._token)
        (self.folder / "spec.json").write_text(spec.model_dump_json())
        try:
            self.listener = socket.create_server((jobs.cluster.address, 0))
        except OSError as error:
            raise RunFailed(f"cluster.address ({jobs.cluster.address}) is not this host's: {error.strerror}") from None
        threading.Thread(target=self._accept, daemon=True).start()
        self._launch(nodes)

    def info(self) -> TrainerInfo:
        return TrainerInfo(**self._command(do="info")[0])

    def score(self, sequences: Mapping[int, Tokens], *, reference: bool = False) -> Logprobs:
        wire.write_sequences(self.batch, sequences)
        return self._read_logprobs(self._command(do="score", path=str(self.batch), reference=reference))

    def forward_backward(self, update: Update) -> Logprobs:
        wire.write_update(self.batch, update)
        return self._read_logprobs(
            self._command(do="forward_backward", path=str(self.batch), denominators=asdict(update.denominators))
        )

    def step(self) -> OptimizerStep:
        return OptimizerStep(**self._command(do="step")[0])

    def publish(self, folder: Path, *, gradient: bool = False) -> None:
        self._command(do="publish", path=str(folder), gradient=gradient)

    def offload(self) -> None:
        self._command(do="offload")

    def restore(self) -> None:
        self._command(do="restore")

    def save(self, folder: Path) -> None:
        self._command(do="save", path=str(folder))

    def load(self, folder: Path, *, weights_only: bool = False) -> None:
        self._command(do="load", path=str(folder), weights_only=weights_only)

    def close(self) -> None:
        with suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread that waits in accept().
        self.listener.close()
        for connection in list(self.connections.values()):
            connection.close()

    def _launch(self, nodes: Sequence[Slot]) -> None:
        flow = f"{self.jobs.cluster.address}:{self.listener.getsockname()[1]}"
        # The first node chooses its own address for the rendezvous, and the others are told what it chose.
        host = "{host}"
        port = "{port}"
        for number, node in enumerate(nodes):
            command = ["{python}", "-P", "-m", "torch.distributed.run", f"--nproc-per-node={len(node.gpus)}"]
            command += [f"--nnodes={len(nodes)}", f"--node-rank={number}"]
            command += [f"--master-addr={host}", f"--master-port={port}"]
            command += ["-m", "rl_core.trainer.rank", str(self.folder), flow]
            environment = {"PYTHONSAFEPATH": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
            name = f"trainer-{number}"
            self.jobs.start(Job(name=name, role="trainer", **asdict(node), command=command, environment=environment))
            if number == 0:
                host, port = self.jobs.address(name).rsplit(":", 1)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:  # Each caller gets a thread, so that a silent one keeps no rank waiting.
                connection = Connection(self.listener.accept()[0].detach())
                threading.Thread(target=self._admit, args=[connection], daemon=True).start()

    def _admit(self, connection: Connection) -> None:
        """Keeps the connection if the caller has the token."""
        try:
            deliver_challenge(connection, self._token)
            answer_challenge(connection, self._token)
            self.connections[wire.receive(connection)["rank"]] = connection
        except (AuthenticationError, OSError, EOFError):
            connection.close()

    def _command(self, **command: Any) -> list[Any]:
        """Sends a command to every rank, and returns their results in the order of their numbers."""
        if not self._ready:
            timeout = self.jobs.cluster.startup_timeout_s
            self.jobs.monitor.wait_for(
                lambda: len(self.connections) == self.size, timeout, "the trainer's ranks to join"
            )
            self._results()
            self._ready = True
        for connection in self.connections.values():
            with suppress(OSError):  # `_results` reports a dead rank.
                wire.send(connection, **command)
        return self._results()

    def _results(self) -> list[Any]:
        replies: dict[int, dict[str, Any]] = {}
        deadline = float("inf")
        while len(replies) < self.size and time.monotonic() < deadline:
            pending = {connection: rank for rank, connection in self.connections.items() if rank not in replies}
            arrived = wait(list(pending), timeout=0.5)
            for connection in filter(arrived.__contains__, pending):
                try:
                    replies[pending[connection]] = wire.receive(connection)
                except (EOFError, OSError):
                    replies[pending[connection]] = {"error": "it died without an error message"}
            if any("error" in reply for reply in replies.values()):
                # The first error may only be the effect of another rank's, so the others get a moment to report.
                deadline = min(deadline, time.monotonic() + _OTHER_ERRORS_SECONDS)
            elif not arrived:
                self.jobs.monitor.check()
        failed = {rank: reply["error"] for rank, reply in replies.items() if "error" in reply}
        if failed:
            errors = [f"Trainer rank {rank} failed: {error}" for rank, error in failed.items()]
            raise RunFailed("\n".join([*errors[:4], self._torchrun_error()]))
        return [replies[rank]["result"] for rank in sorted(replies)]

    def _torchrun_error(self) -> str:
        """Waits for torchrun to end and returns its last error, which names the signal if one killed a rank."""
        try:
            self.jobs.monitor.wait_for(lambda: False, _TORCHRUN_EXIT_SECONDS, "torchrun to end")
        except RunFailed as error:
            return str(error)
        return ""

    def _read_logprobs(self, paths: Sequence[str]) -> Logprobs:
        logprobs: Logprobs = {}
        for path in map(Path, paths):
            logprobs |= wire.read_logprobs(path)
            path.unlink()
        self.batch.unlink()
        return logprobs
