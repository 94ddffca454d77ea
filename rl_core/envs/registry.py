"""Starts the environments that a recipe uses."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rl_core.config.recipe import Recipe
from rl_core.envs.function import FunctionEnvironment
from rl_core.envs.protocol import Environment
from rl_core.envs.tools import ToolEnvironment
from rl_core.envs.workers import WorkerPool
from rl_core.errors import BadInput
from rl_core.model.messages import Tool
from rl_core.system.files import hash_content

if TYPE_CHECKING:
    from rl_core.envs.gym.environment import GymEnvironment


@dataclass
class Environments:
    by_name: dict[str, Environment] = field(default_factory=dict)
    tools: dict[str, list[Tool]] = field(default_factory=dict)
    code_hashes: dict[str, str] = field(default_factory=dict)
    """Of the file that defines each reward function or tool class."""
    gym: "GymEnvironment | None" = None


@asynccontextmanager
async def start_environments(recipe: Recipe, logs: Path, *, gym: bool = True) -> AsyncIterator[Environments]:
    environments = Environments()
    async with AsyncExitStack() as stack:
        started = {
            name: stack.enter_context(closing(_start_workers(name, recipe, logs)))
            for name in recipe.environments
            if name != "nemo_gym"
        }
        for name, workers in started.items():
            description, custom = await workers.describe(), recipe.env.custom.get(name)
            if bool(description["tools"]) != bool(custom and custom.tools):
                raise BadInput(f"{workers.key}: `function` takes a function, and `tools` a class.")
            if description["file"]:
                environments.code_hashes[name] = hash_content(Path(description["file"]))
            if tools := description["tools"]:
                environments.tools[name] = tools
                environments.by_name[name] = ToolEnvironment(workers, tools, recipe.grpo.max_rollout_turns)
            else:
                count = (custom or getattr(recipe.env, name)).num_workers
                environments.by_name[name] = FunctionEnvironment(workers, count, built_in=custom is None)
        if gym and "nemo_gym" in recipe.environments:
            from rl_core.envs.gym.environment import connect_gym  # loads a web server

            environments.gym = await stack.enter_async_context(connect_gym(recipe.env.nemo_gym, logs))
            environments.by_name["nemo_gym"] = environments.gym
        yield environments


def _start_workers(name: str, recipe: Recipe, logs: Path) -> WorkerPool:
    custom = recipe.env.custom.get(name)
    target = custom.target if custom else f"rl_core.envs.{name}:reward"
    settings = custom or getattr(recipe.env, name)
    return WorkerPool(f"env.{name}", target, settings.timeout_s, logs / f"env-{name.replace('/', '_')}.log")
