"""The flow's handle on a trainer whose ranks torchrun has started, on one node or several."""

import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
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
from rl_core.generator.protocol import ChecksumRequest
from rl_core.system.files import write_text
from rl_core.system.machine import home
from rl_core.trainer.protocol import Broadcast, BucketOffer, Logprobs, OptimizerStep, Sender, TrainerInfo, TrainerSpec
from rl_core.trainer.ranks import wire
from rl_core.trainer.ranks.hangs import all_stacks, describe_hang, look_at_ranks
from rl_core.trainer.ranks.saving import save_on_ranks

_RANK_MODULE = "rl_core.trainer.ranks.rank"
_RANK_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # It would abort a stuck rank before `cluster.hang_timeout_s` is over.
}
_DIED = "it died without an error message"
_TORCHRUN_EXIT_SECONDS = 10
_OTHER_ERRORS_SECONDS = 2


class RemoteTrainer:
    def __init__(self, spec: TrainerSpec, nodes: Sequence[Slot], jobs: Jobs) -> None:
        """Starts torchrun on each node and returns. The first command waits for the ranks to connect."""
        self.jobs = jobs
        self.size = sum(len(node.gpus) for node in nodes)
        self.folder = jobs.folder
        self.connections: dict[int, Connection] = {}
        self._watchers: dict[int, Connection] = {}
        self._savers: dict[int, Connection] = {}
        self._ready = False
        self._is_in_command = False
        self._name = secrets.token_hex(4)  # A trainer that is started again has the same folder.
        self._commands_sent = 0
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
        infos = [TrainerInfo(**info) for info in self._command(do="info")]
        return min(infos, key=lambda info: info.free_gib or 0)

    def score(self, sequences: Mapping[int, Tokens], *, reference: bool = False, teacher: bool = False) -> Logprobs:
        return self._run_batch(wire.write_sequences, sequences, do="score", reference=reference, teacher=teacher)

    def forward_backward(self, update: Update) -> Logprobs:
        denominators = asdict(update.denominators)
        return self._run_batch(wire.write_update, update, do="forward_backward", denominators=denominators)

    def add_gradient(self, update: Update, *, is_first: bool) -> Logprobs:
        arguments = {"denominators": asdict(update.denominators), "is_first": is_first}
        return self._run_batch(wire.write_update, update, do="add_gradient", **arguments)

    def finish_gradient(self, factor: float) -> None:
        self._command(do="finish_gradient", factor=factor)

    def step(self) -> OptimizerStep:
        return OptimizerStep(**self._command(do="step")[0])

    def publish(self, folder: Path, *, gradient: bool = False, unrounded: bool = False) -> None:
        self._command(do="publish", path=str(folder), gradient=gradient, unrounded=unrounded)

    def publish_for_vllm(self, folder: Path) -> None:
        self._command(do="publish_for_vllm", path=str(folder))

    def publish_changes(self, folder: Path, *, from_base: bool) -> None:
        self._command(do="publish_changes", path=str(folder), from_base=from_base)

    def checksums(self, request: ChecksumRequest) -> dict[str, str]:
        by_rank = self._command(do="checksums", request=request.model_dump())
        return {place: checksum for checksums in by_rank for place, checksum in checksums.items()}

    def open_buckets(self, bucket_bytes: int) -> BucketOffer:
        return BucketOffer(**self._command(do="open_buckets", bucket_bytes=bucket_bytes)[0])

    def fill_bucket(self, number: int) -> None:
        self._command(do="fill_bucket", number=number)

    def publish_adapters(self, folder: Path) -> None:
        self._command(do="publish_adapters", path=str(folder))

    def publish_untrained(self, folder: Path) -> None:
        self._command(do="publish_untrained", path=str(folder))

    def describe_senders(self) -> list[Sender]:
        """Returns what each pipeline stage will send in a broadcast, in the order of the stages."""
        senders = [Sender(**result) for result in self._command(do="describe_sender") if result]
        return sorted(senders, key=lambda sender: sender.stage)

    def broadcast(self, request: Broadcast, abandoned: threading.Event) -> None:
        """Sends the weights to servers that are receiving.

        It raises once `abandoned` is set. The ranks may then still wait for the servers, and can only be closed.
        """
        path = self.folder / f"broadcast-{self._command_id}.json"
        write_text(path, request.model_dump_json())
        self._command(abandoned, do="broadcast", path=str(path))
        path.unlink()

    def offload(self, *, keep_weights: bool = False, keep_state: bool = False) -> None:
        self._command(do="offload", keep_weights=keep_weights, keep_state=keep_state)

    def try_packs(self, pack_tokens: int, most_bytes: int | None = None) -> None:
        self._command(do="try_packs", pack_tokens=pack_tokens, most_bytes=most_bytes)

    def restore(self) -> None:
        self._command(do="restore")

    def save(self, folder: Path) -> None:
        self._command(do="save", path=str(folder))

    def snapshot(self) -> str | None:
        reason: str | None = self._command(do="snapshot")[0]
        return reason

    def save_snapshot(self, folder: Path) -> None:
        save_on_ranks(self._savers, folder, self.jobs.cluster.hang_timeout_s)

    def load(self, folder: Path, *, weights_only: bool = False) -> None:
        self._command(do="load", path=str(folder), weights_only=weights_only)

    def close(self) -> None:
        with suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread that waits in accept().
        self.listener.close()
        for connection in [*self.connections.values(), *self._watchers.values(), *self._savers.values()]:
            connection.close()

    def _launch(self, nodes: Sequence[Slot]) -> None:
        flow = f"{self.jobs.cluster.address}:{self.listener.getsockname()[1]}"
        # The first node chooses its own address for the rendezvous, and the others are told what it chose.
        host = "{host}"
        port = "{port}"
        for number, node in enumerate(nodes):
            command = ["{python}", "-P", "-m", "rl_core.trainer.ranks.torchrun", f"--nproc-per-node={len(node.gpus)}"]
            command += [f"--nnodes={len(nodes)}", f"--node-rank={number}"]
            command += [f"--master-addr={host}", f"--master-port={port}"]
            command += ["-m", _RANK_MODULE, str(self.folder), flow]
            name = f"trainer-{number}"
            environment = _RANK_ENVIRONMENT | {"WINNOW_HOME": str(home())}  # Ranks read images from there.
            job = Job(name=name, role="trainer", **asdict(node), command=command, environment=environment)
            self.jobs.start(job)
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
            match wire.receive(connection):
                case {"rank": rank}:
                    self.connections[rank] = connection
                case {"watcher": rank}:
                    self._watchers[rank] = connection
                case {"saver": rank}:
                    self._savers[rank] = connection
        except (AuthenticationError, OSError, EOFError):
            connection.close()

    @property
    def _command_id(self) -> str:
        """Names the next command's files. No name comes twice, because NFS remembers that a file was missing."""
        return f"{self._name}-{self._commands_sent}"

    def _command(self, abandoned: threading.Event | None = None, **command: Any) -> list[Any]:
        """Sends a command to every rank, and returns their results in the order of their numbers."""
        if self._is_in_command:
            raise RunFailed("The trainer's last command did not succeed, so it cannot take another.")
        self._is_in_command = True
        if not self._ready:
            timeout = self.jobs.cluster.startup_timeout_s
            self.jobs.monitor.wait_for(
                lambda: len(self.connections) == len(self._watchers) == len(self._savers) == self.size,
                timeout,
                "the trainer's ranks to join",
            )
            self._results()
            self._ready = True
        for connection in self.connections.values():
            with suppress(OSError):  # `_results` reports a dead rank.
                wire.send(connection, id=self._command_id, **command)
        self._commands_sent += 1
        return self._results(abandoned)

    def _results(self, abandoned: threading.Event | None = None) -> list[Any]:
        replies: dict[int, dict[str, Any]] = {}
        deadline = float("inf")
        progressed_at = time.monotonic()
        while len(replies) < self.size and time.monotonic() < deadline:
            heard = self._listen(replies)
            if heard:
                progressed_at = time.monotonic()
            if any("error" in reply for reply in replies.values()):
                # The first error may only be the effect of another rank's, so the others get a moment to report.
                deadline = min(deadline, time.monotonic() + _OTHER_ERRORS_SECONDS)
            elif abandoned and abandoned.is_set():
                raise RunFailed("The trainer's command was abandoned.")
            elif not heard:
                self.jobs.monitor.check()
                if time.monotonic() - progressed_at > self.jobs.cluster.hang_timeout_s:
                    raise RunFailed(self._describe_hang(busy=self.connections.keys() - replies.keys()))
        failed = {rank: reply["error"] for rank, reply in replies.items() if "error" in reply}
        if failed:
            errors = [f"Trainer rank {rank} failed: {error}" for rank, error in failed.items()]
            more = self._torchrun_error() if _DIED in failed.values() else f"The traceback is in {self.jobs.logs}."
            raise RunFailed("\n".join([*errors[:4], more]))
        self._is_in_command = False
        return [replies[rank]["result"] for rank in sorted(replies)]

    def _listen(self, replies: dict[int, dict[str, Any]]) -> bool:
        """Waits a moment, and adds the replies that come. Tells whether any busy rank has made progress."""
        ranks = {connection: rank for rank, connection in self.connections.items() if rank not in replies}
        watchers = {line: rank for rank, line in self._watchers.items() if not line.closed}
        arrived = wait([*ranks, *watchers], timeout=0.5)
        progressed = False
        for connection in filter(arrived.__contains__, ranks):
            try:
                message = wire.receive(connection)
            except (EOFError, OSError):
                message = {"error": _DIED}
            if "progress" not in message:
                replies[ranks[connection]] = message
            progressed = True
        for line in filter(arrived.__contains__, watchers):
            try:
                wire.receive(line)
                progressed = progressed or watchers[line] not in replies
            except (EOFError, OSError):
                line.close()
        return progressed

    def _describe_hang(self, busy: set[int]) -> str:
        sightings = look_at_ranks(self._watchers)
        timeout = self.jobs.cluster.hang_timeout_s
        lines = [f"The trainer made no progress for {timeout:g} s (cluster.hang_timeout_s)."]
        lines.append(describe_hang(sightings, busy))
        with suppress(OSError):  # The disk may be the cause, and its error must not replace the report.
            log = self.jobs.logs / "trainer-stacks.log"
            write_text(log, all_stacks(sightings))
            lines.append(f"Every rank's stack is in {log}.")
        return "\n".join(lines)

    def _torchrun_error(self) -> str:
        """Waits for torchrun to end and returns its last error, which names the signal if one killed a rank."""
        try:
            self.jobs.monitor.wait_for(lambda: False, _TORCHRUN_EXIT_SECONDS, "torchrun to end")
        except RunFailed as error:
            return str(error)
        return ""

    def _run_batch[T](self, write: Callable[[Path, T], None], batch: T, **command: Any) -> Logprobs:
        """Writes a batch's file, has the ranks run a command on it, and returns the logprobs of all ranks."""
        file = self.folder / f"batch-{self._command_id}.safetensors"
        write(file, batch)
        logprobs: Logprobs = {}
        for path in map(Path, self._command(path=str(file), **command)):
            logprobs |= wire.read_logprobs(path)
            path.unlink()
        file.unlink()
        return logprobs
