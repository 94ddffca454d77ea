"""The checks of a rehearsal that need no training. Each raises on a failure, and otherwise adds to the findings."""

import asyncio
import math
import random
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from rl_core.chat.tokenizer import check_same_vocabulary, load_tokenizer
from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.layout import Layout, plan_layout
from rl_core.config.recipe import Recipe
from rl_core.data.prompts import PromptSet
from rl_core.envs.protocol import RolloutFailed, Scorer, clean_cause
from rl_core.errors import BadInput
from rl_core.model.frozen.checks import check_frozen
from rl_core.model.source import ModelSpec
from rl_core.run.memory.estimate import estimate_needs
from rl_core.run.memory.fit import check_fit
from rl_core.run.memory.footprint import layout_on_gpus, with_pack_tokens
from rl_core.run.preflight import Preflight, preflight
from rl_core.run.rehearsal.findings import Rehearsal
from rl_core.run.reward_probe import by_split, grade_reference
from rl_core.system.machine import home

_GRADING_SECONDS = 20
_ROWS_AT_ONCE = 8


def check_full_size(recipe: Recipe, model: ModelSpec, card: str | None, found: Rehearsal) -> Layout:
    """Checks the real model on the real cluster, and returns its layout there. Memory fails only for a named card."""
    cluster = recipe.cluster
    may_be_for_cpu = recipe.policy.generation.backend == "auto" and cluster.num_nodes * cluster.gpus_per_node == 1
    layout = plan_layout(recipe, model.split_limits, 0) if may_be_for_cpu else layout_on_gpus(recipe, model)
    if recipe.policy.generation.weight_transport == "nccl" and (layout.shares_gpus or layout.backend != "vllm"):
        raise BadInput("policy.generation.weight_transport is nccl, which needs vLLM on GPUs of its own.")
    servers = f" and {len(layout.servers)} vLLM servers" if recipe.generates else ""
    found.proved.append(f"The model divides among {layout.ranks} trainer ranks{servers}.")
    if model.frozen:
        check_same_vocabulary(load_tokenizer(recipe.policy.tokenizer, model), model)
        check_frozen(model, layout.ranks)
        found.proved += [f"The {each.role} has the policy's vocabulary, and divides likewise." for each in model.frozen]
    found.warnings += recipe.warnings()
    if cluster.num_nodes > 1 and not (cluster.launcher or cluster.trainer_pool):
        found.warnings.append("The real run needs cluster.launcher or work pools to reach its other nodes.")

    fit = check_fit(recipe, model, card) if card else None
    estimate = estimate_needs(with_pack_tokens(recipe, fit.pack_tokens) if fit else recipe, model, layout)
    found.trainer_gib_per_gpu = estimate.trainer_gib_per_gpu
    needs = f"{estimate.trainer_gib_per_gpu:.1f} GiB on each trainer GPU, and {estimate.disk_gib:,.0f} GiB of disk"
    if fit is None:
        found.not_proved.append(f"Memory, without --gpu. The estimate is {needs}.")
        return layout
    if not fit.fits:
        raise BadInput(
            " ".join([f"By the estimate, the recipe does not fit {fit.card}.", *fit.problems, str(fit.advice)])
        )
    found.proved.append(f"By an estimate, which no GPU has confirmed, the recipe fits {fit.card}: {needs}.")
    return layout


def check_data_and_rewards(recipe: Recipe, twin: Recipe, found: Rehearsal) -> int:
    """Renders every prompt, grades the references, and returns the longest prompt's length.

    The twin has the recipe's tokenizer, positions and data.
    """
    with closing(EventLoop()) as loop:
        checked = preflight(twin, loop, home() / "logs", servers=False)
        assert checked.plan
        _check_prompt_lengths(recipe, checked, checked.plan.model.context)
        prompt_sets = list(by_split(checked.datasets)) if recipe.generates else []
        for split, prompts in prompt_sets:
            scorer = checked.environments.by_name.get(prompts.environment)
            if isinstance(scorer, Scorer):
                seconds = _GRADING_SECONDS / len(prompt_sets)
                loop.run(partial(_grade_references, scorer, prompts, f"{prompts.task} ({split})", seconds, found))
            else:
                found.not_proved.append(
                    f"The reward of a right answer in {prompts.task} ({split}), which its agent gives."
                )
    for agent in checked.agent_probes:
        if agent.problem:
            found.warnings.append(f"{agent.problem}.")
        else:
            found.proved.append(f"The agent of env.{agent.environment} runs, and the endpoint serves its calls.")
    for report in checked.datasets.reports:
        found.proved.append(f"The {report.summary()}.")
        found.warnings += report.warnings()
    found.warnings += [f"In {probe.name}, {probe.problem}." for probe in checked.reward_probes if probe.problem]
    return checked.datasets.longest_prompt


def _check_prompt_lengths(recipe: Recipe, checked: Preflight, context: int) -> None:
    """A run only warns of prompts that are too long. Here they fail, unless the recipe asks to leave them out."""
    if (recipe.data.max_input_seq_length or math.inf) < context:
        return
    for report in checked.datasets.reports:
        if count := report.left_out.get("too_long"):
            raise BadInput(
                f"{report.source}, line {report.first_left_out['too_long']}: the prompt is too long for the context of "
                f"{context:,} tokens, as are {count - 1:,} more. Raise policy.max_total_sequence_length, or set "
                "data.max_input_seq_length below it to leave such rows out."
            )


async def _grade_references(scorer: Scorer, prompts: PromptSet, label: str, seconds: float, found: Rehearsal) -> None:
    """Grades each row's reference, in a random order, until the time is up."""
    indices = list({int(row): index for index, row in enumerate(prompts.rows)}.values())  # Rows may be repeated.
    random.Random(0).shuffle(indices)
    failures: dict[int, RolloutFailed] = {}
    verdicts: dict[int, bool | None] = {}

    async def work(remaining: Iterator[int], deadline: float) -> None:
        for index in remaining:
            prompt = prompts[index]
            result = await grade_reference(scorer, prompt)
            if isinstance(result, RolloutFailed):
                failures[index] = result
            else:
                verdicts[index] = None if prompt.answer is None else result.is_correct
            if time.monotonic() > deadline:
                return

    remaining = iter(indices)
    await asyncio.gather(*(work(remaining, time.monotonic() + seconds) for _ in range(_ROWS_AT_ONCE)))
    graded = len(failures) + len(verdicts)
    if any(failure.blame != "reply" for failure in failures.values()) or (failures and verdicts):
        first = min(failures)
        raise BadInput(
            f"env.{prompts.environment} raises on {len(failures):,} of {graded:,} rows of {label}. "
            f"On {prompts[first].id}: {clean_cause(str(failures[first]))}"
        )
    if failures:
        found.not_proved.append(f"The reward of {label}, which can read none of the replies that were made up for it.")
        return
    wrong = [index for index, is_correct in verdicts.items() if is_correct is False]
    correct = sum(map(bool, verdicts.values()))
    found.proved.append(f"The reward scores {graded:,} rows of {label}. {correct:,} references count as correct.")
    if wrong:
        found.warnings.append(
            f"{len(wrong):,} references of {label} are not correct, such as {prompts[min(wrong)].id}."
        )
    if graded < len(indices):
        found.not_proved.append(f"The reward on the other {len(indices) - graded:,} rows of {label}, for lack of time.")
