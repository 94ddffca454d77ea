"""All that can be checked without loading weights. `winnow check` reports it, and every run begins with it."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_core.algorithm.masking import mask_batch
from rl_core.config.recipe import Algorithm, Recipe
from rl_core.data.prepare import Datasets, prepare_datasets
from rl_core.data.sampler import PromptSampler
from rl_core.envs.protocol import RolloutFailed
from rl_core.envs.registry import Environments, start_environments
from rl_core.run.event_loop import EventLoop
from rl_core.samples.gates import GATES
from rl_core.samples.sample import Sample, Turn
from rl_core.system.machine import home

if TYPE_CHECKING:
    from rl_core.run.plan import Plan

_ANY_LENGTH = 2**31 - 1


@dataclass(frozen=True)
class GateProbe:
    name: str
    key: str | None
    enabled: bool
    threshold: float
    catches: bool
    """A sample that was spoiled for this gate came out masked by it."""


@dataclass(frozen=True)
class RewardProbe:
    """The first prompt of a dataset, and what its environment gives the reference answer."""

    name: str
    split: str
    prompt: str
    reward: float | None
    problem: str | None


@dataclass(frozen=True)
class Preflight:
    plan: "Plan | None"
    """Null when offline."""
    environments: Environments
    datasets: Datasets
    prompts: PromptSampler
    gates: list[GateProbe]
    reward_probes: list[RewardProbe]
    warnings: list[str]


def preflight(recipe: Recipe, loop: EventLoop, logs: Path, *, model: bool = True, servers: bool = True) -> Preflight:
    """The environments stay up until the loop is closed. Without `model`, prompts are not rendered or measured."""
    environments = loop.enter(start_environments(recipe, logs, gym=servers))
    plan = None
    if model:
        from rl_core.run.plan import plan_run  # loads torch and transformers

        plan = plan_run(recipe)
    chat, context = (plan.chat, plan.model.context) if plan else (None, _ANY_LENGTH)
    datasets = prepare_datasets(recipe, environments.tools, chat, context)
    prompts = PromptSampler(datasets.train, recipe)
    reward_probes = list(_probe_rewards(datasets, environments, plan, loop))
    warnings = [*recipe.warnings(), *(plan.layout.warnings if plan else ()), *_warnings(recipe, plan, prompts, servers)]
    warnings += [warning for report in datasets.reports for warning in report.warnings()]
    warnings += [f"In {r.name} ({r.split}), {r.problem}." for r in reward_probes if r.problem]
    return Preflight(
        plan, environments, datasets, prompts, probe_gates(recipe), reward_probes, list(dict.fromkeys(warnings))
    )


def probe_gates(config: Algorithm) -> list[GateProbe]:
    logprobs = np.full(2, -1.0, dtype=np.float32)
    healthy = Sample("probe", "probe", np.arange(3), (Turn(1, 3),), logprobs, reward=1.0, policy_logprobs=logprobs)
    batch = mask_batch([gate.plant(healthy) for gate in GATES], config)
    return [
        GateProbe(gate.name, gate.key, gate.enabled(config), gate.threshold(config), gate.name in reasons)
        for gate, reasons in zip(GATES, batch.reasons, strict=True)
    ]


def _probe_rewards(
    datasets: Datasets, environments: Environments, plan: "Plan | None", loop: EventLoop
) -> Iterator[RewardProbe]:
    if gym := environments.gym:
        for agent in datasets.agents:
            loop.run(partial(gym.reach, agent))
    for split, sets in (("train", datasets.train), ("validation", datasets.validation)):
        for prompt in (prompts[0] for prompts in sets):
            reward = problem = None
            try:
                if environment := environments.by_name.get(prompt.environment):
                    reward = loop.run(partial(environment.score_reference_answer, prompt))
            except RolloutFailed as error:
                problem = f"env.{prompt.environment} failed on the reference answer of {prompt.id}: {error}"
            if reward is not None and not (reward > 0 and math.isfinite(reward)):
                problem = f"env.{prompt.environment} gives the reference answer of {prompt.id} a reward of {reward:g}"
            if plan and prompt.messages:
                text = plan.chat.render(prompt.messages, prompt.tools)
            else:
                text = "\n".join(f"{message['role']}: {message['content']}" for message in prompt.messages)
            yield RewardProbe(prompt.task, split, text, reward, problem)


def _warnings(recipe: Recipe, plan: "Plan | None", prompts: PromptSampler, servers: bool) -> Iterator[str]:
    grpo, estimator, gym = recipe.grpo, recipe.grpo.adv_estimator, recipe.env.nemo_gym
    if prompts.epoch < grpo.prompts_per_draw:
        yield f"A step takes {grpo.prompts_per_draw} prompts and there are {prompts.epoch}, so some appear in it twice."
    if prompts.total_steps < (grpo.max_num_steps or 0):
        yield f"grpo.max_num_epochs ends the run after {prompts.total_steps} steps, before grpo.max_num_steps."
    if grpo.num_generations_per_prompt == 1 and (estimator.name == "grpo" or estimator.minus_baseline):
        yield "With grpo.num_generations_per_prompt at 1, a sample has no peers and its advantage is 0."
    if not servers and "nemo_gym" in recipe.environments and not (gym.agents or gym.config_paths):
        yield "To train, env_name: nemo_gym needs env.nemo_gym.agents or config_paths."
    if plan and (free := shutil.disk_usage(home()).free / 2**30) < plan.estimate.disk_gib:
        yield f"Checkpoints need about {plan.estimate.disk_gib:.0f} GiB, and {home()} has {free:.0f} GiB free."
    if plan and plan.gpu_gib and plan.gpu_gib < (needed := plan.estimate.trainer_gib_per_gpu):
        yield f"The trainer needs about {needed:.0f} GiB on each GPU, and these have {plan.gpu_gib:.0f} GiB."
    if plan and plan.layout.backend == "transformers" and recipe.policy.generation.backend == "auto":
        for key in recipe.policy.generation.changed("vllm_cfg", "vllm_kwargs", "colocated"):
            yield f"policy.generation.{key} has no effect here, where `auto` takes the transformers generator."
