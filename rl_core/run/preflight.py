"""Checks all that can be checked without loading weights. `winnow check` reports it, and every run begins with it."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_core.algorithm.masking import mask_batch
from rl_core.cluster.event_loop import EventLoop
from rl_core.config.recipe import Algorithm, Recipe
from rl_core.data.prepare import ANY_LENGTH, Datasets, prepare_datasets
from rl_core.data.prompts import Prompt
from rl_core.data.sampler import PromptSampler
from rl_core.data.stored.examples import samples_of
from rl_core.envs.agents.probe import AgentProbe, probe_agents
from rl_core.envs.own_gates import OwnGates
from rl_core.envs.registry import Environments, start_environments
from rl_core.envs.tool_format import check_tool_format
from rl_core.errors import BadInput
from rl_core.run.reward_probe import RewardProbe, probe_rewards, unmatchable_references
from rl_core.samples.gates import gates_for
from rl_core.samples.sample import Sample, Turn
from rl_core.system.machine import home

if TYPE_CHECKING:
    from rl_core.chat.template import Chat
    from rl_core.run.plan import Plan


@dataclass(frozen=True)
class GateProbe:
    """A gate's setting, and what it did with a sample that was spoiled for it."""

    name: str
    key: str | None
    enabled: bool
    threshold: float
    catches: bool
    """The gate masked the spoiled sample."""


@dataclass(frozen=True)
class Preflight:
    """All that the preflight started and found."""

    plan: "Plan | None"
    """It is None if the model was not looked at."""
    environments: Environments
    datasets: Datasets
    prompts: PromptSampler
    gates: list[GateProbe]
    reward_probes: list[RewardProbe]
    warnings: list[str]
    agent_probes: list[AgentProbe] = field(default_factory=list)


def preflight(
    recipe: Recipe,
    loop: EventLoop,
    logs: Path,
    *,
    model: bool = True,
    servers: bool = True,
    resuming: bool = False,
    needs_weights: bool = True,
) -> Preflight:
    """Prepares the data, and tries the rewards, agents and gates. The environments stay up until the loop is closed.

    Without `model`, prompts are neither rendered nor measured, and no agent is tried. Without `servers`, NeMo Gym is
    not started.
    """
    if any(dataset.run for dataset in recipe.data.train + recipe.data.validation):
        from rl_core.analysis.chosen_replies import with_chosen_replies  # It loads DuckDB.

        recipe = with_chosen_replies(recipe)
    environments = loop.enter(start_environments(recipe, logs, gym=servers))
    if model:
        from rl_core.run.plan import largest_context, plan_run  # It loads torch and transformers.

        plan = plan_run(recipe, needs_weights=needs_weights)
        chat = plan.chat
        context = largest_context(plan.model, recipe)
        datasets = prepare_datasets(recipe, environments.tools, chat, context, environments.for_trl)
        plan = plan.without_idle_tower(recipe, data_has_images=datasets.has_images)
        plan = plan.fitted_to(recipe, datasets.longest_prompt)
        if recipe.generates:
            check_tool_format(recipe, environments, datasets, chat)
    else:
        plan = None
        chat = None
        datasets = prepare_datasets(recipe, environments.tools, chat, ANY_LENGTH, environments.for_trl)
    unmatchable = list(unmatchable_references(datasets, recipe.env)) if recipe.generates else []
    if unmatchable and not resuming:  # A resumed run cannot change its data, so it is only warned.
        raise BadInput(unmatchable[0])
    prompts = PromptSampler(datasets.train, recipe)
    reward_probes = []
    agent_probes = []
    if recipe.generates:
        reward_probes = probe_rewards(datasets, environments, chat, loop, resuming=resuming)
    if recipe.generates and plan:
        agent_probes = probe_agents(datasets, environments, plan.chat, plan.model.context, loop)

    warnings = [*recipe.warnings(), *unmatchable]
    if plan:
        warnings += plan.layout.warnings
    warnings += _length_warnings(prompts)
    warnings += _rollout_warnings(recipe) if recipe.generates else _stored_warnings(recipe)
    if plan:
        warnings += _machine_warnings(recipe, plan)
        warnings += _own_gate_warnings(recipe, environments.gates, datasets.train[0][0], plan.chat, loop)
    warnings += [warning for report in datasets.reports for warning in report.warnings()]
    warnings += [f"In {probe.name} ({probe.split}), {probe.problem}." for probe in reward_probes if probe.problem]
    warnings += [f"{probe.problem}." for probe in agent_probes if probe.problem]
    distinct_warnings = list(dict.fromkeys(warnings))
    gates = probe_gates(recipe)
    return Preflight(plan, environments, datasets, prompts, gates, reward_probes, distinct_warnings, agent_probes)


def probe_gates(config: Algorithm) -> list[GateProbe]:
    """Spoils one sample for each gate, and masks them as a training step would."""
    logprobs = np.full(2, -1.0, dtype=np.float32)
    healthy = Sample("probe", "probe", np.arange(3), (Turn(1, 3),), logprobs, reward=1.0, policy_logprobs=logprobs)
    gates = gates_for(config)
    batch = mask_batch([gate.plant(healthy) for gate in gates], config)
    return [
        GateProbe(gate.name, gate.key, gate.enabled(config), gate.threshold(config), catches=gate.name in reasons)
        for gate, reasons in zip(gates, batch.reasons, strict=True)
        if gate.applies(config)
    ]


def _own_gate_warnings(recipe: Recipe, gates: OwnGates, prompt: Prompt, chat: "Chat", loop: EventLoop) -> Iterator[str]:
    """Tries the user's gates on a row's own reply, or else on one that gives the reference answer."""
    sample = _answering(prompt, chat) if recipe.generates else samples_of(prompt, "probe")[0]
    logprobs = np.full(sample.length, -1.0, dtype=np.float32)
    reference = logprobs if recipe.has_reference else None
    sample = replace(sample, policy_logprobs=logprobs, reference_logprobs=reference, row=prompt.row)
    (measured,) = loop.run(partial(gates.measure, [sample], chat.replies))
    for result in measured.gate_results.values():
        if isinstance(result, str):
            yield f"On {'a made-up' if recipe.generates else 'the'} reply to {prompt.id}, {result}"


def _answering(prompt: Prompt, chat: "Chat") -> Sample:
    (reply,) = chat.encode([f"The answer is {prompt.answer or 1}."])
    ids = np.array([*prompt.token_ids, *reply])
    logprobs = np.full(len(reply), -1.0, dtype=np.float32)
    return Sample("probe", "probe", ids, (Turn(len(prompt.token_ids), len(ids)),), logprobs, reward=1.0)


def _length_warnings(prompts: PromptSampler) -> Iterator[str]:
    key = prompts.course.key
    if prompts.epoch < prompts.per_draw:
        yield f"A step takes {prompts.per_draw} prompts and there are {prompts.epoch}, so some appear in it twice."
    if prompts.total_steps < (prompts.course.max_num_steps or 0):
        yield f"{key}.max_num_epochs ends the run after {prompts.total_steps} steps, before {key}.max_num_steps."


def _stored_warnings(recipe: Recipe) -> Iterator[str]:
    unused = ["env_name", "agent", "prefill", *(["output_key"] if recipe.dpo else [])]
    for dataset in recipe.data.train + recipe.data.validation:
        for key in dataset.changed(*unused):
            yield f"A dataset's {key} has no effect in {recipe.course.key.upper()}."


def _rollout_warnings(recipe: Recipe) -> Iterator[str]:
    grpo = recipe.grpo
    uses_group_baseline = grpo.adv_estimator.name != "reinforce_plus_plus" or grpo.adv_estimator.minus_baseline
    if grpo.num_generations_per_prompt == 1 and uses_group_baseline and recipe.learns_from_rewards:
        yield "With grpo.num_generations_per_prompt at 1, a sample has no peers and its advantage is 0."
    for section in recipe.env_sections:
        if section.missing_setting:  # If its servers had been started, that would have refused it.
            yield f"To train, {section.missing_setting}"


def _machine_warnings(recipe: Recipe, plan: "Plan") -> Iterator[str]:
    free_gib = shutil.disk_usage(home()).free / 2**30
    if free_gib < plan.estimate.disk_gib:
        yield f"Checkpoints need about {plan.estimate.disk_gib:.0f} GiB, and {home()} has {free_gib:.0f} GiB free."
    needed_gib = plan.estimate.trainer_gib_per_gpu
    if plan.gpu_gib and plan.gpu_gib < needed_gib:
        yield f"The trainer needs about {needed_gib:.0f} GiB on each GPU, and these have {plan.gpu_gib:.0f} GiB."
    if recipe.grpo.changed("stream_groups") and not plan.layout.works_side_by_side:
        yield "grpo.stream_groups has no effect here, where vLLM has no GPUs of its own."
    if plan.layout.backend == "transformers" and recipe.policy.generation.backend == "auto":
        for key in recipe.policy.generation.changed("vllm_cfg", "vllm_kwargs", "colocated"):
            yield f"policy.generation.{key} has no effect here, where `auto` takes the transformers generator."
