"""Keeps a run to what it chose at its start: the commits of its model and data, its precision and its schedule."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rl_core.config.base import flatten
from rl_core.config.data import Dataset
from rl_core.config.recipe import Recipe
from rl_core.data.prepare import Datasets
from rl_core.data.sampler import PromptSampler
from rl_core.errors import BadInput
from rl_core.run.resume import ResumePlan
from rl_core.store.folder import RunFolder
from rl_core.store.migrations import unrecorded_schedule_length

if TYPE_CHECKING:
    from rl_core.model.source import ModelSpec

_FROZEN_KEYS = (
    ("policy", "reference_model_name", "reference_revision"),
    ("distillation", "teacher", "teacher_revision"),
)


def pinned_recipe(recipe: Recipe, run: RunFolder) -> Recipe:
    """Fills in what the recipe leaves open, such as `auto` or a branch, with what the run has recorded."""
    manifest = run.manifest
    policy = recipe.policy
    engines_have_run = bool(run.ledger.steps() or run.checkpoints.all())  # Before that, the precision is a guess.
    tokenizer = policy.tokenizer
    if tokenizer.name and manifest.tokenizer_commit:  # Without a name of its own, it follows the model.
        tokenizer = tokenizer.model_copy(update={"revision": manifest.tokenizer_commit})
    policy = policy.model_copy(
        update={
            "revision": manifest.model_commit or policy.revision,
            "precision": manifest.precision if policy.precision == "auto" and engines_have_run else policy.precision,
            "tokenizer": tokenizer,
        }
    )
    datasets = {split: _pinned_datasets(getattr(recipe.data, split), split, run) for split in ("train", "validation")}
    pinned = recipe.model_copy(update={"policy": policy, "data": recipe.data.model_copy(update=datasets)})
    return _with_frozen_commits(pinned, run)


def _with_frozen_commits(recipe: Recipe, run: RunFolder) -> Recipe:
    """A teacher or a reference from the hub keeps its commit, unless the recipe now asks for another revision."""
    stored = flatten(run.settings)
    for section, name_key, revision_key in _FROZEN_KEYS:
        settings = getattr(recipe, section)
        name = getattr(settings, name_key, None) or ""
        commit = run.manifest.frozen_versions.get(name)
        if (
            commit
            and not _is_local(name)
            and getattr(settings, revision_key) == stored.get(f"{section}.{revision_key}")
        ):
            recipe = recipe.model_copy(update={section: settings.model_copy(update={revision_key: commit})})
    return recipe


def _is_local(name: str) -> bool:
    return Path(name).is_absolute() or name.startswith("builtin:")


def frozen_versions(model: "ModelSpec") -> dict[str, str]:
    """Returns the commit or the fingerprint of each frozen model, by the name that the recipe gives it."""
    from rl_core.model.fingerprint import fingerprint  # It loads torch.

    return {each.policy.model_name: each.model.commit or fingerprint(each.model.folder) for each in model.frozen}


def local_fingerprint(model: "ModelSpec", recipe: Recipe) -> str | None:
    """Returns the fingerprint of a model that the recipe names by its folder."""
    from rl_core.model.fingerprint import fingerprint  # It loads torch.

    return fingerprint(model.folder) if Path(recipe.policy.model_name).is_dir() else None


def check_same_model(run: RunFolder, model: "ModelSpec", recipe: Recipe) -> None:
    """Refuses a folder whose weights have been replaced. They are the run's reference policy, and LoRA's base."""
    recorded = run.manifest.model_fingerprint
    if recorded and recorded != local_fingerprint(model, recipe):
        raise BadInput(
            f"The weights in {model.folder} are not those with which the run {run.path.name} began. Restore them."
        )
    for name, version in frozen_versions(model).items():
        if Path(name).is_dir() and run.manifest.frozen_versions.get(name, version) != version:
            raise BadInput(f"The weights in {name} are not those that the run {run.path.name} has used. Restore them.")


def _pinned_datasets(datasets: Sequence[Dataset], split: str, run: RunFolder) -> list[Dataset]:
    """A dataset keeps its recorded commit or replies, unless the recipe now asks for another revision of it."""
    commits = {report.source: report.revision for report in run.manifest.datasets if report.split == split}
    asked_before = {entry.get("dataset_name"): entry.get("revision") for entry in run.settings["data"][split]}
    reports = [report for report in run.manifest.datasets if report.split == split]
    from_the_end = zip(run.settings["data"][split][::-1], reports[::-1], strict=False)  # Held-out sets come first.
    replies = {(entry.get("run"), entry.get("query")): report.revision for entry, report in from_the_end}
    pinned = []
    for dataset in datasets:
        commit = commits.get(dataset.dataset_name or "")
        if commit and dataset.revision == asked_before.get(dataset.dataset_name):
            dataset = dataset.model_copy(update={"revision": commit})
        if dataset.run and not dataset.revision:
            dataset = dataset.model_copy(update={"revision": replies.get((dataset.run, dataset.query))})
        pinned.append(dataset)
    return pinned


def schedule_length(recipe: Recipe, datasets: Datasets, resume: ResumePlan) -> int:
    """Returns the number of updates over which the rate decays. A longer run or a branch keeps the first one."""
    if resume.source and (resume.is_branch or not resume.is_new):
        recorded = resume.source.manifest.schedule_updates
        return recorded or unrecorded_schedule_length(resume.source.settings, datasets.train)
    return PromptSampler(datasets.train, recipe).total_steps * recipe.updates_per_step


def schedule_warnings(recipe: Recipe, total_steps: int, schedule_updates: int) -> Iterator[str]:
    megatron = recipe.policy.megatron_cfg
    decays_over_the_run = megatron.scheduler.lr_decay_style != "constant" and not megatron.scheduler.lr_decay_iters
    if decays_over_the_run and total_steps * recipe.updates_per_step > schedule_updates:
        yield (
            f"The run keeps its schedule, whose decay ends at update {schedule_updates}. Later updates have the rate "
            f"{megatron.optimizer.min_lr:g}. Set policy.megatron_cfg.scheduler.lr_decay_iters for another schedule."
        )
