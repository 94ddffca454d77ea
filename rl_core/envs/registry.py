"""Starts the environments that a recipe uses."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_core.chat.messages import Tool
from rl_core.config.environments import CustomEnv, EnvSection, NemoGym
from rl_core.config.recipe import Recipe
from rl_core.config.user_code import BUILT_IN_GRADERS, CustomGate, Scoring, UserCalls
from rl_core.envs.forms import form_of
from rl_core.envs.function import FunctionEnvironment, RewardFunction
from rl_core.envs.own_gates import OwnGates
from rl_core.envs.protocol import Environment
from rl_core.envs.tools import ToolEnvironment
from rl_core.envs.workers.calls import FunctionCalls
from rl_core.envs.workers.pool import WorkerPool
from rl_core.envs.workers.sandbox.run import require_sandbox
from rl_core.errors import BadInput

if TYPE_CHECKING:
    from rl_core.envs.agents.environment import Agents
    from rl_core.envs.gym.environment import GymEnvironment

GRADER_VERSIONS = {"math": 3, "multiple_choice": 3, "dapo_math": 1, "code": 1}
"""Raise a built-in grader's version whenever some reply would get another reward. A resumed run then warns."""


@dataclass
class Environments:
    by_name: dict[str, Environment] = field(default_factory=dict)
    tools: dict[str, list[Tool]] = field(default_factory=dict)
    for_trl: set[str] = field(default_factory=set)
    """The environments that have a reward in TRL's form."""
    code_versions: dict[str, str] = field(default_factory=dict)
    """For each environment or part of a reward, its built-in grader's version or the hashes of its files."""
    sources: dict[str, dict[Path, bytes]] = field(default_factory=dict)
    """The files of the user's rewards and tool classes, by the recipe's key."""
    gym: "GymEnvironment | None" = None
    agents: "dict[str, Agents]" = field(default_factory=dict)
    """The environments whose rollouts a program, a function or verifiers runs."""
    gates: OwnGates = field(default_factory=OwnGates)


@asynccontextmanager
async def start_environments(recipe: Recipe, logs: Path, *, gym: bool = True) -> AsyncIterator[Environments]:
    """Starts every environment that a dataset names and the user's gates, and stops them all when the block ends."""
    environments = Environments()
    async with AsyncExitStack() as stack:
        sections = {name: recipe.env.sections[name] for name in recipe.environments}
        # All pools start first, so that they import their code at the same time.
        pools = {name: _start_pools(name, section, logs, stack) for name, section in sections.items()}
        environments.gates = await stack.enter_async_context(start_gates(recipe.course.gates, logs, recipe.course.key))
        for name, section in sections.items():
            if isinstance(section, CustomEnv) and section.is_stepped:
                if gym or not section.openenv:
                    await _add_stepped(environments, name, recipe, logs, stack)
            elif section.functions:
                await _add_functions(environments, name, pools[name], recipe, stack)
            elif isinstance(section, CustomEnv) and section.tools:
                await _add_tools(environments, name, pools[name][""], recipe)
            elif isinstance(section, NemoGym) and gym:
                from rl_core.envs.gym.environment import connect_gym  # It loads a web server.

                environments.gym = await stack.enter_async_context(connect_gym(section, logs))
                environments.by_name[name] = environments.gym
            if isinstance(section, CustomEnv) and (section.agent or section.verifiers):
                await _add_agents(environments, name, section, logs, stack)
        yield environments


@asynccontextmanager
async def start_rewards(recipe: Recipe, logs: Path) -> AsyncIterator[Environments]:
    """Starts only the reward functions, which can grade a reply without a rollout."""
    environments = Environments()
    async with AsyncExitStack() as stack:
        for name in recipe.environments:
            section = recipe.env.sections[name]
            if section.functions:
                await _add_functions(environments, name, _start_pools(name, section, logs, stack), recipe, stack)
        yield environments


@asynccontextmanager
async def start_gates(settings: Mapping[str, CustomGate], logs: Path, section: str = "grpo") -> AsyncIterator[OwnGates]:
    gates = OwnGates()
    async with AsyncExitStack() as stack:
        pools = {}
        for name, gate in settings.items():
            pool = WorkerPool(f"{section}.gates.{name}", gate.function, gate, logs / f"gate-{name}.log")
            pools[name] = stack.enter_context(closing(pool))
        for name, pool in pools.items():
            gates.calls[name], description = await _open_function(pool, settings[name], stack)
            gates.hashes[name] = description["hash"]
            gates.sources[pool.key] = pool.sources
        yield gates


def is_grader_version(code_version: str) -> bool:
    return code_version.startswith(("version ", "DAPO "))


def _grader_version(grader: str) -> str:
    """DAPO's grader serves the environment `math` too, so its version must not be taken for the other's."""
    return f"{'DAPO' if grader == 'dapo_math' else 'version'} {GRADER_VERSIONS[grader]}"


def _start_pools(name: str, section: EnvSection, logs: Path, stack: AsyncExitStack) -> dict[str, WorkerPool]:
    """Starts a pool for each of an environment's functions, or one for its tool class."""
    if not isinstance(section, Scoring):  # Its code runs in servers of its own.
        return {}
    if "code" in section.graders:
        require_sandbox()
    targets = {"": section.tools} if isinstance(section, CustomEnv) and section.tools else section.functions
    pools = {}
    for part, target in targets.items():
        key = f"env.{name}.rewards.{part}" if part else f"env.{name}"
        location = f"rl_core.envs.grading.{target}:reward" if target in BUILT_IN_GRADERS else target
        log = logs / f"{'-'.join(filter(None, ['env', name.replace('/', '_'), part]))}.log"
        pools[part] = stack.enter_context(closing(WorkerPool(key, location, section, log)))
    return pools


async def _open_function(
    pool: WorkerPool, settings: Scoring, stack: AsyncExitStack
) -> tuple[FunctionCalls, dict[str, Any]]:
    """Waits for a function's import. Returns the means to call it, and its description."""
    description = await pool.describe()
    if description["tools"]:
        raise BadInput(f"{pool.key}: `function` takes a function, and `tools` a class.")
    at_once = None
    if isinstance(settings, UserCalls) and description["signature"]["is_async"]:
        at_once = settings.max_concurrent_calls
    return stack.enter_context(closing(FunctionCalls(pool, settings.num_workers, at_once))), description


async def _add_functions(
    environments: Environments, name: str, pools: Mapping[str, WorkerPool], recipe: Recipe, stack: AsyncExitStack
) -> None:
    section = recipe.env.sections[name]
    assert isinstance(section, Scoring)
    functions = {}
    for part, target in section.functions.items():
        calls, description = await _open_function(pools[part], section, stack)
        is_built_in = target in BUILT_IN_GRADERS
        form = form_of(description["signature"]["names"])
        functions[part] = RewardFunction(calls, form, is_built_in, bool(part), recipe.data.rules_version)
        if form == "trl":
            environments.for_trl.add(name)
        label = f"{name}.rewards.{part}" if part else name
        environments.code_versions[label] = _grader_version(target) if is_built_in else description["hash"]
        environments.sources[pools[part].key] = {} if is_built_in else pools[part].sources
    custom = recipe.env.custom.get(name)
    environments.by_name[name] = FunctionEnvironment(
        functions,
        section.weights,
        correctness=custom.correctness if custom else None,
        correct_at=custom.correct_at if custom else None,
        group_size=recipe.grpo.num_generations_per_prompt,
    )


async def _add_stepped(
    environments: Environments, name: str, recipe: Recipe, logs: Path, stack: AsyncExitStack
) -> None:
    from rl_core.envs.stepped.start import start_stepped  # It loads a web client.

    started = await start_stepped(name, recipe, logs, stack)
    environments.by_name[name] = started.environment
    if started.tools:
        environments.tools[name] = started.tools
    if started.code_hash:
        environments.code_versions[name] = started.code_hash
    environments.sources[f"env.{name}"] = started.sources


async def _add_agents(
    environments: Environments, name: str, section: CustomEnv, logs: Path, stack: AsyncExitStack
) -> None:
    """Starts an environment's agent. The reward functions that grade its answers have started already."""
    from rl_core.envs.agents.environment import start_agent  # These load a web server.
    from rl_core.envs.agents.verifiers import start_verifiers

    agents: Agents
    if section.verifiers:
        agents = await stack.enter_async_context(start_verifiers(name, section.verifiers, logs))
    else:
        rewards = environments.by_name[name]
        assert section.agent and isinstance(rewards, FunctionEnvironment)
        agents = await stack.enter_async_context(start_agent(name, section.agent, rewards, logs))
    environments.by_name[name] = agents
    environments.agents[name] = agents
    environments.code_versions[f"{name}.{'verifiers' if section.verifiers else 'agent'}"] = agents.code_version


async def _add_tools(environments: Environments, name: str, pool: WorkerPool, recipe: Recipe) -> None:
    description = await pool.describe()
    tools = description["tools"]
    if not tools:
        raise BadInput(f"{pool.key}: `function` takes a function, and `tools` a class.")
    environments.code_versions[name] = description["hash"]
    environments.sources[pool.key] = pool.sources
    environments.tools[name] = tools
    shows_errors = recipe.env.sections[name].penalises_errors
    environments.by_name[name] = ToolEnvironment(pool, tools, recipe.grpo.max_rollout_turns, shows_errors)
