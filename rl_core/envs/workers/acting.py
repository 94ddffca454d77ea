"""Runs an agent's function with its rollout's address and key in `os.environ`. This runs in a worker."""

import asyncio
import inspect
import json
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from rl_core.envs.workers.process_tree import end_descendants
from rl_core.envs.workers.results import as_json
from rl_core.envs.workers.seeding import seed_generators

_variables: ContextVar[Mapping[str, str] | None] = ContextVar("variables", default=None)


class _RolloutEnviron(os._Environ):  # type: ignore[type-arg]
    """Shows each asyncio task the variables of the rollout that started it."""

    def __getitem__(self, name: str) -> Any:
        own = _variables.get()
        return own[name] if own and name in own else super().__getitem__(name)


def act_alone(function: Callable[..., Any], row: dict[str, Any], variables: Mapping[str, str], seed: int) -> Any:
    """Runs a rollout that has this process to itself, and ends whatever it leaves running."""
    os.environ.update(variables)
    seed_generators(seed, function)
    try:
        result = function(row)
        return asyncio.run(result) if inspect.iscoroutine(result) else result
    finally:
        end_descendants()


async def act_beside_others(function: Callable[..., Any], row: dict[str, Any], variables: Mapping[str, str]) -> Any:
    """Runs one of the rollouts that share this process. It must be in a task of its own."""
    os.environ.__class__ = _RolloutEnviron
    _variables.set(variables)
    return await function(row)


def read_answer(result: Any) -> str:
    """Returns an agent's result as the text that is graded."""
    if result is None or isinstance(result, str):
        return result or ""
    return json.dumps(as_json(result), ensure_ascii=False)
