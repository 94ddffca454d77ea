"""Has a verifiers environment run each rollout, in the process of `verifiers_host.py`, and reads its rewards."""

import asyncio
import json
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from statistics import fmean
from typing import Any

from rl_core.cluster.children import Child, ProcessMonitor
from rl_core.config.user_code import Verifiers
from rl_core.envs.agents.inputs import agent_environment
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.endpoint.rollout import require_turns
from rl_core.envs.endpoint.server import Endpoint
from rl_core.envs.function import NAMED_FOR_CORRECTNESS
from rl_core.envs.protocol import RolloutFailed
from rl_core.envs.workers.failures import blame_of_program
from rl_core.errors import BadInput, RunFailed
from rl_core.system.concurrency import gather
from rl_core.system.files import atomic, hash_content, hash_json
from rl_core.system.machine import Places
from rl_core.system.open_files import connected_rollouts

_STARTUP_SECONDS = 600
_MAX_REPLY_BYTES = 2**26
_TASK_COLUMN = "task_index"


class VerifiersEnvironment:
    def __init__(
        self, socket: Path, endpoint: Endpoint, monitor: ProcessMonitor, time_limit: float, code_version: str
    ) -> None:
        self.socket = socket
        self.endpoint = endpoint
        self.monitor = monitor
        self.time_limit = time_limit
        self.code_version = code_version
        self._running = asyncio.Semaphore(connected_rollouts())

    async def roll_out_group(self, conversations: Sequence[Conversation]) -> list[Outcome]:
        return await gather(map(self._roll_out, conversations))

    async def act(self, conversation: Conversation) -> Outcome:
        task = conversation.prompt.row.get(_TASK_COLUMN)
        if not str(task).isdecimal():
            raise RolloutFailed(f"the row has no {_TASK_COLUMN}, so it is not one of those in `tasks_file`")
        async with self._running, self.endpoint.expecting(conversation) as rollout:
            address = self.endpoint.variables(rollout)["ANTHROPIC_BASE_URL"]
            episode = await self._run_episode({"task": int(str(task)), "address": address, "key": rollout.key})
        if episode["failure"]:  # Its traces have a reward of 0, which says nothing about the replies.
            blame = blame_of_program(episode["failure"], conversation.all_replies())
            raise RolloutFailed(f"the episode failed: {episode['failure']}", blame)
        require_turns(conversation, "in a role that is trained")
        conversation.truncated |= any(trace["is_truncated"] for trace in episode["traces"])
        return _outcome(episode["traces"])

    async def _roll_out(self, conversation: Conversation) -> Outcome:
        try:
            return await self.act(conversation)
        except RolloutFailed as error:
            return error.outcome()

    async def _run_episode(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """The host cancels an episode when its connection closes."""
        try:
            async with asyncio.timeout(self.time_limit):
                reader, writer = await asyncio.open_unix_connection(self.socket, limit=_MAX_REPLY_BYTES)
                with closing(writer):
                    writer.write(json.dumps(request).encode() + b"\n")
                    return dict(json.loads(await reader.readline()))
        except TimeoutError:
            raise RolloutFailed(f"the episode timed out after {self.time_limit:g} s", "timeout") from None
        except (OSError, ValueError):
            self.monitor.check()
            raise RolloutFailed("the process of verifiers gave no result", "outage") from None


def _outcome(traces: Sequence[Mapping[str, Any]]) -> Outcome:
    """Averages over the traces of the roles that are trained. Most episodes have one."""
    parts = _averages([trace["rewards"] for trace in traces])
    if not parts:
        raise RolloutFailed("the episode gave no reward to a role that is trained")
    scores = _averages([trace["scores"] for trace in traces])
    deciding = [score for name, score in scores.items() if NAMED_FOR_CORRECTNESS.search(name)]
    correct = all(score == 1 for score in deciding) if deciding else None
    metrics = _averages([trace["metrics"] for trace in traces])
    return Outcome(sum(parts.values()), correct=correct, parts=parts, info=metrics)


def _averages(values: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for each in values for name in each)
    return {name: fmean(each.get(name, 0.0) for each in values) for name in names}


@asynccontextmanager
async def start_verifiers(name: str, settings: Verifiers, logs: Path) -> AsyncIterator[VerifiersEnvironment]:
    """Loads the environment, writes its tasks to `tasks_file`, and serves episodes while the block runs."""
    key = f"env.{name}.verifiers"
    python = shutil.which(settings.python)
    if python is None:
        raise BadInput(f"{key}.python: there is no interpreter {settings.python}.")
    async with AsyncExitStack() as stack:
        endpoint = await stack.enter_async_context(Endpoint().serving())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="winnow-")))  # Only this user opens it.
        for_host = {"taskset": settings.taskset, "max_tasks": settings.max_tasks, "config": settings.config}
        (scratch / "settings.json").write_text(json.dumps(for_host))
        environment = agent_environment(key, settings, python)
        # A judge that the environment's code makes without an address would otherwise call Prime's hosted models.
        environment["PRIME_INFERENCE_URL"] = endpoint.variables(None)["OPENAI_BASE_URL"]
        command = [python, "-P", str(Path(__file__).with_name("verifiers_host.py")), str(scratch)]
        log = logs / f"env-{name.replace('/', '_')}-verifiers.log"
        folder = Path(settings.folder or Places().project)
        monitor = stack.enter_context(closing(ProcessMonitor()))
        monitor.add(Child(f"The process of {key}", command, log, environment, cwd=folder, withheld=set(os.environ)))
        try:
            await asyncio.to_thread(monitor.wait_for, (scratch / "ready").exists, _STARTUP_SECONDS, "verifiers")
        except RunFailed as error:
            raise BadInput(f"{key} cannot be loaded. {error}") from None
        _publish_tasks(scratch / "tasks.jsonl", Path(settings.tasks_file), key)
        code_version = hash_json(
            [hash_content(Path(file)) for file in json.loads((scratch / "files.json").read_text())]
        )
        yield VerifiersEnvironment(scratch / "socket", endpoint, monitor, settings.timeout_s, code_version)


def _publish_tasks(written: Path, target: Path, key: str) -> None:
    """Replaces the file of tasks if they have changed. It refuses to replace a file of anything else."""
    try:
        if target.exists():
            if hash_content(target) == hash_content(written):
                return
            with target.open("rb") as file:
                if not file.readline().startswith(f'{{"{_TASK_COLUMN}": 0,'.encode()):
                    raise BadInput(f"{key}.tasks_file: {target} holds other data, so Winnow will not replace it.")
        with atomic(target) as partial:
            shutil.copyfile(written, partial)
    except OSError as error:
        raise BadInput(f"{key}.tasks_file: cannot write {target}: {error.strerror}.") from None
