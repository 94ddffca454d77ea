"""Starts a stepped environment of any kind."""

from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from rl_core.chat.messages import Tool
from rl_core.config.recipe import Recipe
from rl_core.envs.stepped.classes import HostedClass
from rl_core.envs.stepped.environment import SteppedEnvironment
from rl_core.envs.stepped.openenv import OpenEnvServers, connect_openenv


@dataclass(frozen=True)
class Started:
    environment: SteppedEnvironment
    tools: list[Tool]
    code_hash: str | None
    """Winnow cannot see a server's code."""
    sources: dict[Path, bytes]


async def start_stepped(name: str, recipe: Recipe, logs: Path, stack: AsyncExitStack) -> Started:
    """The environment runs until the stack is closed."""
    settings = recipe.env.custom[name]
    log = logs / f"env-{name.replace('/', '_')}.log"
    source: HostedClass | OpenEnvServers
    if settings.openenv:
        source = await stack.enter_async_context(connect_openenv(f"env.{name}", settings, log))
        code_hash = None
    else:
        source = stack.enter_context(closing(HostedClass(f"env.{name}", settings, log)))
        code_hash = await source.load()
    grpo = recipe.grpo
    environment = SteppedEnvironment(source.open_episode, grpo.max_rollout_turns, grpo.seed, settings.correct_at)
    sources = source.pool.sources if isinstance(source, HostedClass) else {}
    return Started(environment, source.tools, code_hash, sources)
