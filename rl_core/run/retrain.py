"""Puts one stored batch through the trainer under two sets of settings, and compares loss and gradient."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from rl_core.analysis.replay import reselect
from rl_core.analysis.stored import ledger_step
from rl_core.cluster.children import ProcessMonitor
from rl_core.cluster.jobs import Jobs
from rl_core.cluster.layout import plan_layout
from rl_core.config.base import changed_keys
from rl_core.config.loading import load_recipe
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from rl_core.run.engines import start_trainer
from rl_core.samples.sample import Sample
from rl_core.store.checkpoints import Checkpoint
from rl_core.store.folder import RunFolder
from rl_core.system.machine import home
from rl_core.trainer.stages import accumulate, score_samples

_ROUNDING = {"float32": 1e-4, "bfloat16": 5e-2}
"""How far the order of sums alone may move a gradient, relative to its norm."""
_AFTER_THE_GRADIENT = ("policy.megatron_cfg.optimizer.", "policy.megatron_cfg.scheduler.", "policy.max_grad_norm")
_BEFORE_THE_BATCH = ("data.", "policy.generation.", "policy.tokenizer.", "grpo.seed", "grpo.num_")
_STILL_MEASURED = ("policy.generation.temperature", "policy.megatron_cfg.optimizer.use_distributed_optimizer")


@dataclass(frozen=True)
class Pass:
    loss: float
    grad_norm: float
    trained: list[int]


@dataclass(frozen=True)
class Retrained:
    step: int
    weights_step: int
    original: Pass
    changed: Pass
    loss_difference: float
    gradient_difference: float
    """The norm of the difference, over the larger of the two norms."""
    tolerance: float
    same: bool
    warnings: list[str]


def retrain(run: RunFolder, step: int, overrides: Sequence[str]) -> Retrained:
    pinned = [f"policy.precision={run.manifest.precision}"]
    original, changed = load_recipe(run.settings, pinned), load_recipe(run.settings, [*pinned, *overrides])
    if original.policy.model_name != changed.policy.model_name:
        raise BadInput("policy.model_name cannot change: the stored tokens and checkpoints are the run's model's.")
    stored = ledger_step(run.ledger, step).samples
    samples = [replace(sample, policy_logprobs=None, reference_logprobs=None) for sample in stored]
    starts = {0: None} | {checkpoint.progress.step: checkpoint for checkpoint in run.checkpoints.all()}
    start = min(starts, key=lambda saved: abs(saved - (step - 1)))
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="replay-", dir=home()) as scratch:  # other nodes must see it
        folders = Path(scratch, "original"), Path(scratch, "changed")
        first = _backward(samples, original, starts[start], folders[0])
        second = _backward(reselect(samples, original, changed), changed, starts[start], folders[1])
        distance = _norm(*folders) / (max(first.grad_norm, second.grad_norm) or 1)
    tolerance = max(_ROUNDING[describe_model(recipe.policy).precision] for recipe in (original, changed))
    same = distance <= tolerance and first.trained == second.trained
    warnings = list(_warnings(original, changed, step, start, first))
    return Retrained(step, start, first, second, second.loss - first.loss, distance, tolerance, same, warnings)


def _backward(samples: Sequence[Sample], recipe: Recipe, checkpoint: Checkpoint | None, folder: Path) -> Pass:
    """The whole step is one update here, so that every row is measured against the same weights."""
    model = describe_model(recipe.policy)
    layout = plan_layout(recipe, model.config, torch.cuda.device_count())
    with closing(ProcessMonitor()) as monitor:
        jobs = Jobs(folder / "exchange", home() / "logs", recipe.cluster, monitor)
        with closing(start_trainer(recipe, model, layout, jobs, total_updates=1)) as trainer:
            if checkpoint:
                trainer.load(checkpoint.trainer, weights_only=True)
            scored = score_samples(trainer, samples, recipe)
            batch = mask_batch(scored.samples, recipe)
            if batch.dropped.all():
                raise BadInput("Dynamic sampling drops every sample of this step, so there is nothing to train on.")
            (update,) = plan_updates(batch, len(samples))
            loss = accumulate(trainer, update, recipe, held=scored.held)["loss"]
            trainer.publish(folder, gradient=True)
    return Pass(loss, _norm(folder), list(update.rows))


def _norm(folder: Path, less: Path | None = None) -> float:
    tensors, others = TensorFolder(folder), less and TensorFolder(less)
    parts = (tensors[name] - others[name] if others else tensors[name] for name in tensors)
    return math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts))


def _warnings(original: Recipe, changed: Recipe, step: int, start: int, first: Pass) -> Iterator[str]:
    if start != step - 1:
        yield (
            f"There is no checkpoint of step {step - 1}, so both passes use the weights of step {start}. They can be "
            "compared with each other, but their logprob errors are higher than the run's."
        )
    if max(original.updates_per_step, changed.updates_per_step) > 1:
        yield "Both passes take the whole step as one update."
    if not first.grad_norm:
        yield "This step's gradient is zero, so it shows little. Try another step."
    for key in changed_keys(original.model_dump(), changed.model_dump()):
        if key.startswith(_AFTER_THE_GRADIENT + _BEFORE_THE_BATCH) and key not in _STILL_MEASURED:
            yield f"{key} acts before the batch exists or after its gradient, so this says nothing about it."
