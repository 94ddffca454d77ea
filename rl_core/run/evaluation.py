"""Samples a model's replies to a recipe's validation prompts, as training's validation does, but with no trainer."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rl_core.analysis.best import resolve_step
from rl_core.chat.replies import ReplyParser
from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs, Launcher, placed_here
from rl_core.config.loading import load_recipe
from rl_core.config.policy.parallelism import Parallelism
from rl_core.config.recipe import Recipe
from rl_core.config.yaml_text import as_override
from rl_core.envs.conversation import TrainerState
from rl_core.errors import BadInput
from rl_core.run.export import export_run, final_weights, needs_float32
from rl_core.run.lineage.models import with_models_of_runs
from rl_core.run.preflight import preflight
from rl_core.run.prepared import PreparedData
from rl_core.samples.sample import Sample
from rl_core.store.folder import RunFolder

MAX_SAMPLES = 4096

_WITHOUT_TRAINING = (
    *(f"policy.megatron_cfg.{key}={size}" for key, size in Parallelism().settings.items()),
    "policy.router_replay.enabled=false",
    "policy.generation.weight_transport=folder",
    "policy.reference_model_name=null",
    "distillation=null",
    "grpo.async_grpo.enabled=false",
    "data.allow_validation_overlap=true",
)


@dataclass(frozen=True)
class Candidate:
    """A model to evaluate: a run's weights, a named model, or with neither the recipe's own."""

    run: RunFolder | None = None
    name: str | None = None
    step: int | None = None

    @classmethod
    def of_run(cls, run: RunFolder, step: int | str | None) -> "Candidate":
        return cls(run, run.manifest.run_id, None if step is None else resolve_step(run, step))

    @property
    def weights(self) -> tuple[str | None, int | None]:
        """Is equal for two candidates that are one model."""
        return self.name, self.run.last_step if self.run and self.step is None else self.step


@dataclass(frozen=True)
class Replies:
    model: str
    step: int | None
    samples: Sequence[Sample]
    parser: ReplyParser
    warnings: list[str]


def evaluation_recipe(
    source: str, overrides: Sequence[str], samples: int | None, candidates: Sequence[Candidate] = ()
) -> Recipe:
    """Loads a recipe, without the settings that only a trainer needs. The generator gets all of the cluster's GPUs.

    Rows are read and held out by the rules of the candidates' runs, because other rules would hold out trained rows.
    """
    versions = {candidate.run.settings["data"]["rules_version"] for candidate in candidates if candidate.run}
    recipe = load_recipe(source, overrides, {"data.rules_version": min(versions)} if versions else None)
    if not recipe.generates:
        raise BadInput(
            f"An evaluation samples replies and grades them, and this recipe's `{recipe.course.key}` has no reward. "
            "Name a recipe that has one, and give this run as its model."
        )
    if len(versions) > 1 and any(dataset.split_validation_size for dataset in recipe.data.train):
        raise BadInput("These runs held out different rows. Compare them on a data.validation that neither trained on.")
    if not recipe.data.has_validation:
        raise BadInput("The recipe has no prompts to evaluate on. Name them, as in data.validation=FILE.")
    if samples is not None and not 0 < samples <= MAX_SAMPLES:
        raise BadInput(f"--samples must be between 1 and {MAX_SAMPLES}, not {samples}.")
    changes = list(_WITHOUT_TRAINING)
    if samples:
        changes.append(f"grpo.val_num_generations_per_prompt={samples}")
    if not (recipe.cluster.trainer_pool or recipe.cluster.generator_pool):
        changes.append("policy.generation.colocated.enabled=true")
    return load_recipe(recipe.model_dump(mode="json"), changes)


def sample_replies(recipe: Recipe, candidate: Candidate, folder: Path, launcher: Launcher | None = None) -> Replies:
    """Starts the environments and the generator, samples, and stops them. `folder` gets their logs."""
    from rl_core.model.checkpoint import fetch_weights  # These load torch.
    from rl_core.run.generator import launch_servers, open_generator
    from rl_core.weight_sync.transports import FolderTransport, UntrainedWeights

    scratch = folder / "scratch"
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        recipe, step = with_model(recipe, candidate, scratch / "weights")
        loop = stack.enter_context(closing(EventLoop()))
        data = PreparedData(recipe, preflight(recipe, loop, folder / "logs"), loop)
        layout = replace(data.plan.layout, takes_turns=False)
        plan = replace(data.plan, model=fetch_weights(data.plan.model), layout=layout)
        jobs = Jobs(scratch / "exchange", folder / "logs", placed_here(recipe).cluster, loop.monitor, launcher)
        generator = open_generator(recipe.policy, plan, launch_servers(recipe.policy, plan, jobs), loop)
        generation = recipe.policy.generation
        if layout.backend == "vllm" and generation.vllm_cfg.urls:  # Such servers may hold any weights.
            parent = Path(generation.weights_dir or scratch)
            transport = FolderTransport(UntrainedWeights(plan.model), generator, plan.model, parent)
            stack.enter_context(closing(transport)).prepare(0)
            loop.run(partial(generator.update, 0, transport.transfer))
        loop.run(partial(generator.prove_fast_route, recipe.grpo.val_num_generations_per_prompt))
        samples = data.rollouts(generator, first_state=_trainer_state(data, candidate, step)).validate()
    reports = [report for report in data.datasets.reports if report.split == "validation"]
    warnings = [*layout.warnings, *(warning for report in reports for warning in report.warnings())]
    return Replies(candidate.name or recipe.policy.model_name, step, samples, plan.chat.replies, warnings)


def _trainer_state(data: PreparedData, candidate: Candidate, step: int | None) -> TrainerState:
    """Returns what a reward was told about these weights when their run validated them."""
    state = data.trainer_state
    if candidate.run is None or step is None:
        return state
    return replace(state, step=step, total_steps=candidate.run.manifest.total_steps or state.total_steps)


def with_model(recipe: Recipe, candidate: Candidate, export_folder: Path) -> tuple[Recipe, int | None]:
    """Returns the recipe with the candidate as its model, and the step that a run's weights are from."""
    run = candidate.run
    if candidate.name is None:
        return with_models_of_runs(recipe), None
    step = None
    policy = {"model_name": candidate.name, "revision": None}
    if run and (final := final_weights(run, candidate.step)):
        step, folder = final
        policy["model_name"] = str(folder)
    elif run:
        step = export_run(run, export_folder, candidate.step)
        policy["model_name"] = str(export_folder)
    if run and recipe.policy.precision == "auto":
        uses_fp8 = recipe.policy.generates_in_fp8 or recipe.policy.caches_in_fp8
        is_unrounded = needs_float32(run, step or 0) and not uses_fp8
        policy["precision"] = "float32" if is_unrounded else run.manifest.precision
    changes = [as_override(f"policy.{key}", value) for key, value in policy.items()]
    return with_models_of_runs(load_recipe(recipe.model_dump(mode="json"), changes)), step
