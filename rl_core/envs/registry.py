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

GRADER_VERSIONS = {"math": 2, "multiple_choice": 2}
"""Raise a built-in grader's version whenever some reply would get another reward. A resumed run then warns."""


@dataclass
class Environments:
    by_name: dict[str, Environment] = field(default_factory=dict)
    tools: dict[str, list[Tool]] = field(default_factory=dict)
    code_versions: dict[str, str] = field(default_factory=dict)
    """For each environment, the version of its built-in grader or the hash of the user's file."""
    gym: "GymEnvironment | None" = None


@asynccontextmanager
async def start_environments(recipe: Recipe, logs: Path, *, gym: bool = True) -> AsyncIterator[Environments]:
    """Starts every environment that a dataset names, and stops them all when the block ends."""
    environments = Environments()
    async with AsyncExitStack() as stack:
        pools = {}
        for name in recipe.environments:  # All pools start first, so that they import their code at the same time.
            if name != "nemo_gym":
                pools[name] = stack.enter_context(closing(_start_pool(name, recipe, logs)))
        for name, pool in pools.items():
            await _add_environment(environments, name, pool, recipe)
        if gym and "nemo_gym" in recipe.environments:
            from rl_core.envs.gym.environment import connect_gym  # It loads a web server.

            environments.gym = await stack.enter_async_context(connect_gym(recipe.env.nemo_gym, logs))
            environments.by_name["nemo_gym"] = environments.gym
        yield environments


def _start_pool(name: str, recipe: Recipe, logs: Path) -> WorkerPool:
    custom = recipe.env.custom.get(name)
    target = custom.target if custom else f"rl_core.envs.{name}:reward"
    settings = custom or getattr(recipe.env, name)
    return WorkerPool(f"env.{name}", target, settings.timeout_s, logs / f"env-{name.replace('/', '_')}.log")


async def _add_environment(environments: Environments, name: str, pool: WorkerPool, recipe: Recipe) -> None:
    description = await pool.describe()
    tools = description["tools"]
    custom = recipe.env.custom.get(name)
    if bool(tools) != bool(custom and custom.tools):
        raise BadInput(f"{pool.key}: `function` takes a function, and `tools` a class.")

    if custom is None:
        environments.code_versions[name] = f"version {GRADER_VERSIONS[name]}"
    elif description["file"]:
        environments.code_versions[name] = hash_content(Path(description["file"]))

    if tools:
        environments.tools[name] = tools
        environments.by_name[name] = ToolEnvironment(pool, tools, recipe.grpo.max_rollout_turns)
    else:
        settings = custom or getattr(recipe.env, name)
        environments.by_name[name] = FunctionEnvironment(pool, settings.num_workers, built_in=custom is None)
