"""Runs an agent once: a program in a process of its own, or a function in a worker."""

import secrets
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rl_core.config.secrets import scrub
from rl_core.config.user_code import Agent
from rl_core.envs.protocol import CodeFailed, RolloutFailed
from rl_core.envs.workers.calls import FunctionCalls
from rl_core.envs.workers.failures import Blame, Doubt, blame_of_program
from rl_core.envs.workers.pool import TimedOut, WorkerPool
from rl_core.errors import BadInput
from rl_core.system.files import hash_content, hash_json, write_text
from rl_core.system.machine import Places

PROGRAM_HOST = "rl_core.envs.agents.program:run_program"
_CLEANUP_SECONDS = 60
_QUOTED_CHARACTERS = 500


class AgentCrashed(CodeFailed):
    """An agent ended with an error. A reply may have caused that."""

    def __init__(self, message: str, blame: Blame, doubt: Doubt | None = None, output: str = "") -> None:
        super().__init__(message, blame, doubt)
        self.output = output


@dataclass(frozen=True)
class Assignment:
    """What an agent gets for one rollout."""

    row: Mapping[str, Any]
    variables: Mapping[str, str]
    seed: int
    replies: Callable[[], str]
    """Returns what the policy has said to it so far."""


class Runner(Protocol):
    async def run(self, assignment: Assignment, *, alone: bool) -> str:
        """Returns the agent's answer, or raises `RolloutFailed`. Unless it runs `alone`, it may raise `WorkerLost`."""


@dataclass(frozen=True)
class ProgramRunner:
    pool: WorkerPool
    settings: Agent
    failures: Path
    """The folder that keeps the output of each program that failed."""

    async def run(self, assignment: Assignment, *, alone: bool) -> str:
        limit = self.settings.timeout_s
        given = {"row": assignment.row, "variables": assignment.variables}
        arguments = {"command": self.settings.command, "time_limit": limit, **given}
        try:
            async with self.pool.worker() as worker:
                result = await worker.call(do="call", arguments=arguments, time_limit=limit + _CLEANUP_SECONDS)
        except CodeFailed as error:
            raise RolloutFailed(f"the agent could not be run: {error}") from None
        output = str(result["output"]).removesuffix("\n")
        if result["failure"] is None:
            return output
        log = self.failures / f"{secrets.token_hex(6)}.log"
        write_text(log, scrub(f"Standard output:\n{output}\n\nStandard error:\n{result['errors']}"))
        _, _, last_words = result["errors"].strip().rpartition("\n")
        quoted = f": {last_words[:_QUOTED_CHARACTERS].removesuffix('.')}" if last_words else ""
        cause = f"the agent {result['failure']}{quoted}. Its output is in {log}"
        if result["stopped"]:
            raise RolloutFailed(cause, "timeout")
        raise AgentCrashed(cause, blame_of_program(last_words, assignment.replies()), output=output)


@dataclass(frozen=True)
class FunctionRunner:
    pool: WorkerPool
    shared: FunctionCalls | None
    """The workers that the rollouts of an asynchronous function share."""

    async def run(self, assignment: Assignment, *, alone: bool) -> str:
        request: dict[str, Any] = {"do": "act", "row": assignment.row, "variables": assignment.variables}
        try:
            if self.shared and not alone:
                return str(await self.shared.call_once(**request))
            async with self.pool.worker() as worker:
                return str(await worker.call(**request, seed=assignment.seed))
        except TimedOut:
            raise RolloutFailed(f"the agent timed out after {self.pool.timeout:g} s", "timeout") from None
        except CodeFailed as error:
            raise AgentCrashed(f"the agent failed: {error}", error.blame, error.doubt) from None


def check_program(key: str, settings: Agent, environment: Mapping[str, str]) -> str:
    """Refuses a program that cannot be found. Returns a hash of the files that the arguments name."""
    folder = Path(settings.folder or Places().project)
    program, *_ = settings.command
    if not shutil.which(folder / program if "/" in program else program, path=environment["PATH"]):
        raise BadInput(f"{key}.command: {program} is not a program that can be run. Give each argument by itself.")
    files = [folder / argument for argument in settings.command if _is_file_in(folder, argument)]
    return hash_json(list(map(hash_content, files)))


def _is_file_in(folder: Path, argument: str) -> bool:
    """An interpreter that is linked into a virtual environment in the folder does not count."""
    try:
        path = (folder / argument).resolve()
        return path.is_file() and path.is_relative_to(folder.resolve())
    except (OSError, ValueError):  # The argument may be a whole script.
        return False
