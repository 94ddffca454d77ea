"""Puts one stored batch through the trainer under two sets of settings, and compares the losses and gradients."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.objectives import objective_of
from rl_core.algorithm.truncation import Truncation
from rl_core.algorithm.updates import plan_updates
from rl_core.analysis.replay import RunSource
from rl_core.cluster.children import ProcessMonitor
from rl_core.cluster.jobs import Jobs, placed_here
from rl_core.cluster.layout import plan_layout
from rl_core.config.base import changed_keys
from rl_core.config.loading import load_recipe
from rl_core.config.meaning import OnReplay
from rl_core.config.recipe import Recipe, on_replay
from rl_core.errors import BadInput
from rl_core.model.files import TensorFolder
from rl_core.model.frozen.spec import describe_models
from rl_core.model.source import describe_model
from rl_core.run.pins import check_same_model, pinned_recipe
from rl_core.run.plan import plan_run
from rl_core.run.starting import start_trainer
from rl_core.samples.sample import Sample
from rl_core.step.passes import Passes
from rl_core.step.schedule import choose_schedule
from rl_core.step.updates import compute_gradient
from rl_core.store.checkpoints import Checkpoint
from rl_core.store.folder import RunFolder
from rl_core.system.images import image_cache
from rl_core.system.machine import home

_ROUNDING = {"float32": 1e-4, "bfloat16": 5e-2}
"""How far the order of sums alone may move a gradient, relative to its norm."""


@dataclass(frozen=True)
class BackwardPass:
    loss: float
    grad_norm: float
    trained: list[int]
    """The rows that were trained on."""


@dataclass(frozen=True)
class GradientComparison:
    step: int
    weights_step: int
    """The step after which the weights that both passes used were saved."""
    original: BackwardPass
    changed: BackwardPass
    loss_difference: float
    gradient_difference: float
    """The norm of the difference, divided by the larger of the two norms."""
    tolerance: float
    same: bool
    warnings: list[str]


def retrain(run: RunFolder, step: int, overrides: Sequence[str]) -> GradientComparison:
    """Computes the step's gradient with the run's own settings, and again with the overrides."""
    generates = load_recipe(run.settings).generates
    # No generator runs here, so NCCL's needs do not apply.
    no_nccl = ["policy.generation.weight_transport=folder"] if generates else []
    original = pinned_recipe(load_recipe(run.settings, no_nccl), run)
    changed = pinned_recipe(load_recipe(run.settings, [*no_nccl, *overrides]), run)
    if original.policy.model_name != changed.policy.model_name:
        raise BadInput("policy.model_name cannot change: the stored tokens and checkpoints are the run's model's.")
    check_same_model(run, describe_models(original), original)
    if describe_models(changed).frozen:  # Another teacher or reference must suit the policy too.
        plan_run(changed)
    with closing(RunSource(run)) as source:
        stored = source.read(step, original)
        changed_samples = source.samples_under(changed, stored)
    image_cache().copy_from(run.images, [image.hash for sample in stored.samples for image in sample.images])
    weights_step, checkpoint = _nearest_weights(run, step - 1)

    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="replay-", dir=home()) as scratch:  # Other nodes must see this folder.
        first_folder = Path(scratch, "original")
        second_folder = Path(scratch, "changed")
        first = _backward(stored.samples, original, checkpoint, first_folder)
        second = _backward(changed_samples, changed, checkpoint, second_folder)
        distance = _norm(first_folder, minus=second_folder) / (max(first.grad_norm, second.grad_norm) or 1)

    tolerance = max(_ROUNDING[describe_model(recipe.policy).precision] for recipe in (original, changed))
    return GradientComparison(
        step=step,
        weights_step=weights_step,
        original=first,
        changed=second,
        loss_difference=second.loss - first.loss,
        gradient_difference=distance,
        tolerance=tolerance,
        same=distance <= tolerance and first.trained == second.trained,
        warnings=list(_warnings(original, changed, step, weights_step, first)),
    )


def _nearest_weights(run: RunFolder, step: int) -> tuple[int, Checkpoint | None]:
    """Returns the nearest step whose weights still exist, and its checkpoint. Step 0 is the model itself."""
    checkpoints = {checkpoint.progress.step: checkpoint for checkpoint in run.checkpoints.all()}
    nearest = min([0, *checkpoints], key=lambda saved: abs(saved - step))
    return nearest, checkpoints.get(nearest)


def _backward(samples: Sequence[Sample], recipe: Recipe, checkpoint: Checkpoint | None, folder: Path) -> BackwardPass:
    """Writes the gradient to `folder`. The whole step is one update, so that every row meets the same weights."""
    samples = [replace(sample, policy_logprobs=None, reference_logprobs=None) for sample in samples]
    model = describe_model(recipe.policy)
    layout = plan_layout(recipe, model.split_limits, torch.cuda.device_count())
    with closing(ProcessMonitor()) as monitor:
        jobs = Jobs(folder / "exchange", home() / "logs", placed_here(recipe).cluster, monitor)
        with closing(start_trainer(recipe, layout, jobs, total_updates=1)) as trainer:
            if checkpoint:
                trainer.load(checkpoint.trainer_folder, weights_only=True)
            passes = Passes(lambda: trainer, choose_schedule(recipe, side_by_side=False), recipe)
            scored, gradient = passes.finish(samples)
            batch = mask_batch(scored, recipe)
            if batch.dropped.all():
                raise BadInput("Dynamic sampling drops every sample of this step, so there is nothing to train on.")
            (update,) = plan_updates(batch, len(samples))
            metrics = compute_gradient(trainer, update, recipe, held=gradient).metrics
            metrics |= objective_of(recipe).metrics(batch)
            trainer.publish(folder, gradient=True)
    return BackwardPass(metrics["loss"], _norm(folder), list(update.rows))


def _norm(folder: Path, minus: Path | None = None) -> float:
    """Returns the norm of the gradient in a folder, or of its difference from the one in `minus`."""
    subtracted = TensorFolder(minus) if minus else None
    norms = []
    for name, tensor in TensorFolder(folder).items():
        difference = tensor - subtracted[name] if subtracted else tensor
        norms.append(float(torch.linalg.vector_norm(difference, dtype=torch.float64)))
    return math.hypot(*norms)


def _warnings(original: Recipe, changed: Recipe, step: int, weights_step: int, first: BackwardPass) -> Iterator[str]:
    if weights_step != step - 1:
        yield (
            f"There is no checkpoint of step {step - 1}, so both passes use the weights of step {weights_step}. They "
            "can be compared with each other, but their logprob errors are higher than the run's."
        )
    if max(original.updates_per_step, changed.updates_per_step) > 1:
        yield "Both passes take the whole step as one update."
    if original.policy.router_replay.enabled:
        yield "The ledger keeps no routes, so in both passes the trainer chooses the experts itself."
    if Truncation.for_training(original.policy.generation):
        yield "The ledger does not keep the sets of top-k and top-p, so in both passes the trainer finds its own."
    if not first.grad_norm:
        yield "This step's gradient is zero, so it shows little. Try another step."
    for key in changed_keys(original.model_dump(), changed.model_dump()):
        if on_replay(key) is OnReplay.NOT_MEASURED:
            yield f"{key} acts before the batch exists or after its gradient, so this says nothing about it."
