"""Starts and calls the processes of `rl_core.envs.workers.worker`. A worker is killed if a call overruns."""

import asyncio
import json
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import psutil

from rl_core.chat.marks import MARK, mark_of
from rl_core.cluster.children import Child, ProcessMonitor
from rl_core.config.secrets import tracking_credentials
from rl_core.config.user_code import Agent, Scoring, UserCalls
from rl_core.envs.protocol import CodeFailed, RolloutFailed
from rl_core.envs.workers.failures import Doubt
from rl_core.envs.workers.images import IMAGE_FILES
from rl_core.envs.workers.pickled import PICKLED
from rl_core.envs.workers.process_tree import kill_tree, waits_on_network
from rl_core.errors import BadInput, RunFailed
from rl_core.system.files import hash_content, hash_json
from rl_core.system.images import image_cache
from rl_core.system.machine import Places, python_module

_IMPORT_TIMEOUT_SECONDS = 600
_MAX_REPLY_BYTES = 2**26
_DIED = f"the worker process died, or its reply was over {_MAX_REPLY_BYTES // 2**20} MiB"


class WorkerDied(CodeFailed):
    """A worker ended without a reply."""


class TimedOut(CodeFailed):
    """A call overran its time limit."""


def request_line(request: Mapping[str, Any], number: int) -> bytes:
    """Writes a request for a worker. If it has marks of stored images, it also names their files."""
    fields = {**request, "number": number}
    line = json.dumps(fields)
    if hashes := set(MARK.findall(line)):
        store = image_cache()
        files = {mark_of(name): str(store.path(name)) for name in hashes if name in store}
        line = json.dumps(fields | {IMAGE_FILES: files})
    return line.encode() + b"\n"


class WorkerClient:
    """Holds the connection to one worker process."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout: float) -> None:
        self.reader = reader
        self.writer = writer
        self.timeout = timeout
        self.process: psutil.Process | None = None
        self.calls_made = 0

    @property
    def usable(self) -> bool:
        return not self.writer.is_closing()

    async def call(self, *, time_limit: float | None = None, **request: Any) -> Any:
        """Sends a request and returns its result. Raises `CodeFailed` if the user's code or the worker fails.

        A worker that gives no reply is killed with the programs that it started, also when the call is cancelled.
        """
        time_limit = time_limit or self.timeout
        self.calls_made += 1
        reply = None
        try:
            async with asyncio.timeout(time_limit):
                self.writer.write(request_line(request, self.calls_made))
                if self.process is None:  # a new worker sends its process id first
                    greeting = json.loads(await self.reader.readline())
                    self.process = psutil.Process(greeting["result"])
                reply = self._checked(json.loads(await self.reader.readline()))
        except TimeoutError:
            raise self.timed_out(time_limit) from None
        except (OSError, ValueError, psutil.Error):
            raise WorkerDied(_DIED) from None
        finally:
            if reply is None:
                self.kill()
        if "error" in reply:
            raise CodeFailed(reply["error"], reply["blame"], Doubt(**reply["doubt"]))
        return reply["result"]

    def timed_out(self, seconds: float, *, is_responsive: bool = False) -> TimedOut:
        """Explains a call that overran. Call it before the worker is killed."""
        if self.process and waits_on_network(self.process, is_responsive=is_responsive):
            return TimedOut(f"timed out after {seconds:g} s, while it waited for a server", "outage")
        return TimedOut(f"timed out after {seconds:g} s", "timeout")

    def _checked(self, reply: Any) -> dict[str, Any]:
        if not isinstance(reply, dict) or reply.get("number") != self.calls_made:
            raise ValueError("the reply is to another request")
        return reply

    def kill(self) -> None:
        if self.process:
            kill_tree(self.process)
        self.writer.close()


class WorkerPool:
    """Manages the processes that run one environment's code."""

    def __init__(
        self,
        key: str,
        target: str,
        settings: Scoring | Agent,
        log: Path,
        environment: Mapping[str, str] | None = None,
        host: Sequence[str] = (),
    ) -> None:
        """Starts to import `target`, and returns at once. `describe` waits for the import.

        `key` is the environment's key in the recipe, for messages. With `environment`, the code gets no other variable.
        `host` is the command of another kind of worker.
        """
        self.key = key
        self.timeout = settings.timeout_s
        location, _, _ = target.rpartition(":")
        if location.endswith((".py", PICKLED)) and not Path(location).is_file():
            raise BadInput(f"{key}: there is no file {location}.")
        self._socket = Path(tempfile.mkdtemp(prefix="winnow-")) / "socket"  # the folder is this user's alone
        command = [*(host or python_module("rl_core.envs.workers.worker")), target, str(self._socket)]
        self._monitor = ProcessMonitor()
        withheld = tracking_credentials() - set(settings.inherit_env if isinstance(settings, UserCalls) else ())
        if environment is not None:
            withheld = set(os.environ)
        folder = Path(settings.folder) if isinstance(settings, Agent) and settings.folder else Places().project
        self._monitor.add(Child(f"The process of {key}", command, log, environment, cwd=folder, withheld=withheld))
        self._idle: list[WorkerClient] = []
        self.sources: dict[Path, bytes] = {}
        """The content of the user's own files, once they are imported. A pickle is left out: it may hold keys."""

    async def describe(self) -> dict[str, Any]:
        """Waits for the import, and returns the code's `hash`, its `signature` and the schemas of its `tools`."""
        try:
            await asyncio.to_thread(self._monitor.wait_for, self._socket.exists, _IMPORT_TIMEOUT_SECONDS, "its import")
            await asyncio.sleep(0.01)  # the socket exists an instant before it listens
            async with self.worker() as worker:
                description = dict(await worker.call(do="describe", time_limit=_IMPORT_TIMEOUT_SECONDS))
        except (RunFailed, RolloutFailed) as error:
            raise BadInput(f"{self.key} cannot be loaded. {error}") from None
        files = dict.fromkeys(Path(file).resolve() for file in description.pop("files") if Path(file).is_file())
        hashes = list(map(hash_content, files))
        if helpers := {Path(file).resolve() for file in description.pop("helpers")}.difference(files):
            hashes.append(hash_json(sorted(map(hash_content, helpers))))
        description["hash"] = "+".join(hashes)
        self.sources = {file: file.read_bytes() for file in [*files, *helpers] if file.suffix == ".py"}
        return description

    @asynccontextmanager
    async def worker(self, *, reuse: bool = False) -> AsyncIterator[WorkerClient]:
        """Yields a new worker, which is killed afterwards with all that it has started.

        With `reuse`, it may have served before, and is kept.
        """
        worker = self._idle.pop() if reuse and self._idle else await self.connect()
        try:
            yield worker
        finally:
            if reuse and worker.usable:
                self._idle.append(worker)
            else:
                worker.kill()

    def close(self) -> None:
        for worker in self._idle:
            worker.writer.close()
        self._monitor.close()
        shutil.rmtree(self._socket.parent, ignore_errors=True)

    async def connect(self) -> WorkerClient:
        try:
            reader, writer = await asyncio.open_unix_connection(self._socket, limit=_MAX_REPLY_BYTES)
        except OSError as error:
            self._monitor.check()
            raise RunFailed(f"Cannot reach the process of {self.key}: {error}") from None
        return WorkerClient(reader, writer, self.timeout)
