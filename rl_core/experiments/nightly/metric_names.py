"""Finds the metrics that a suite reads and that its recipes cannot have, before anything is trained."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rl_core.algorithm.loss import update_metrics
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.metrics import batch_metrics, prefixed, stored_validation_metrics, validation_metrics
from rl_core.algorithm.updates import plan_updates
from rl_core.config.recipe import Recipe
from rl_core.config.stages import recipes_of
from rl_core.errors import BadInput, nearest
from rl_core.experiments.nightly.checks import parse_check
from rl_core.experiments.nightly.suite import Entry
from rl_core.samples.sample import Sample, Turn

_LOGPROBS = np.full(2, -1.0, dtype=np.float32)
_OF_UPDATES = ("lr", "grad_norm", "backward_samples", "skipped_empty_updates", "skipped_non_finite_updates")
_OF_SOME_STEPS = ("avg_trajectory_age", "masked_correct_pct")
_TIMED_STAGES = ("generation", "logprobs", "masking", "ledger", "policy_training", "weight_sync", "total_step_time")
_DEPENDS_ON_THE_RUN = re.compile(
    r"(train|validation)/(tasks|data_source|reward|reward_info)/|system/|timing/parts/"
    r"|train/(zeroed|generator|prompts|moe|lora|seq_mult_prob_error_by_age)/"
)


def check_metric_names(entries: Sequence[Entry]) -> None:
    """Refuses a suite that reads a metric which its recipe does not log."""
    problems = []
    for entry in entries:
        with suppress(BadInput):  # A bad recipe fails only its own run.
            known = metric_names(recipes_of(entry.recipe, entry.overrides)[-1])
            unknown = [name for name in _read_by(entry) if name not in known and not _DEPENDS_ON_THE_RUN.match(name)]
            for name in unknown:
                problems.append(f"The recipe {entry.label} has no metric {name}.{nearest(name, known)[:120]}")
    if problems:
        raise BadInput("\n".join(dict.fromkeys(problems)))


def metric_names(recipe: Recipe) -> set[str]:
    """Returns the metrics of a made-up step, and those that only a real trainer and clock give."""
    samples = _made_up_group(recipe)
    batch = mask_batch(samples, recipe)
    (update,) = plan_updates(batch, len(samples))
    training = batch_metrics(batch, recipe) | update_metrics(update, [_LOGPROBS] * len(samples), recipe.loss)
    names = {f"train/{name}" for name in (*training, *_OF_UPDATES, *_OF_SOME_STEPS)}
    names |= {f"timing/train/{stage}" for stage in _TIMED_STAGES} | {"timing/checkpoint"}
    if recipe.data.has_validation:
        if recipe.generates:
            validation = validation_metrics(samples, recipe.grpo.val_num_generations_per_prompt)
        else:
            validation = stored_validation_metrics(samples, recipe)
        names |= {*prefixed("validation", validation), "timing/validation"}
    return names


def _made_up_group(recipe: Recipe) -> list[Sample]:
    sample = Sample("probe", "probe", np.arange(3), (Turn(1, 3),))
    sample = replace(sample, policy_logprobs=_LOGPROBS, reference_logprobs=_LOGPROBS)
    if recipe.generates:
        return [replace(sample, generation_logprobs=_LOGPROBS, reward=1.0)]
    return [replace(sample, preferred=side) for side in (True, False)] if recipe.dpo else [sample]


def _read_by(entry: Entry) -> Iterator[str]:
    yield from (comparison.metric for comparison in entry.compare)
    for check in entry.checks:
        for node in ast.walk(parse_check(check)):
            match node:
                case ast.Subscript(ast.Name("data"), ast.Constant(str() as metric)):
                    yield metric
