"""Lets a recipe name a run where it names a model, as `RUN`, `RUN@STEP` or `RUN@best`."""

import re
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel

from rl_core.analysis.best import resolve_step
from rl_core.config.recipe import Recipe
from rl_core.config.stages import STAGE_PREFIX, named_models
from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder, find_run
from rl_core.store.manifest import TRIAL_TAG
from rl_core.system.files import share
from rl_core.system.machine import home

LIKE_A_RUN = re.compile(r"latest|\d{8}-[\da-f-]*")
_EXPORT_NAME = re.compile(r"(?P<run>.+)-step-(?P<step>\d{6,})")


def with_models_of_runs(recipe: Recipe, begun: RunFolder | None = None) -> Recipe:
    """Replaces each model that is a run with a folder of that run's weights, which never changes.

    `begun` is a run that this recipe has started. `latest`, `best` and a run's last step mean what they did for it.
    """
    origins = begun.manifest.models_from if begun else {}
    for key, name in named_models(recipe).items():
        if name.startswith(STAGE_PREFIX):
            raise BadInput(f"{key}: {name} means something only while all the stages run. Name that stage's run.")
        try:
            folder = _earlier_weights(name, origins[key]) if key in origins else None
            folder = folder or _weights_of(name, for_trial=bool(recipe.logger.mlflow.tags.get(TRIAL_TAG)))
        except BadInput as error:
            raise BadInput(f"{key}: {error}") from None
        if folder:
            recipe = _with_value(recipe, key, str(folder))
    return recipe


def origins_of_models(recipe: Recipe) -> dict[str, str]:
    """Returns `ID@STEP` for each key whose folder came from a run."""
    origins = {}
    for key, name in named_models(recipe).items():
        export = _EXPORT_NAME.fullmatch(Path(name).name)
        if export and Path(name).parent == _exports():
            origins[key] = f"{export['run']}@{int(export['step'])}"
    return origins


def _earlier_weights(name: str, origin: str) -> Path | None:
    """Returns the folder of `origin`, which is `ID@STEP`, if `name` can have meant that."""
    run_name, step = _run_and_step(name)
    run_id, _, earlier_step = origin.rpartition("@")
    is_prefix = LIKE_A_RUN.fullmatch(run_name) and run_id.startswith(run_name)
    is_same_run = run_name == "latest" or is_prefix or Path(run_name).name == run_id
    folder = _export_folder(run_id, int(earlier_step))
    return folder if is_same_run and step in (None, "best", earlier_step) and folder.exists() else None


def _weights_of(name: str, *, for_trial: bool) -> Path | None:
    """Returns None for a name that is a model's."""
    run_name, step = _run_and_step(name)
    folder = Path(run_name)
    # Either file alone may be a model's: llm-compressor writes a recipe.yaml.
    is_run_folder = all((folder / file).is_file() for file in ("recipe.yaml", "manifest.json"))
    if not (is_run_folder or (LIKE_A_RUN.fullmatch(run_name) and not folder.is_dir())):
        return None
    run = find_run(run_name)
    may_change = run_name == "latest" or (run.status == "running" and not (step or "").isdecimal())
    if for_trial and may_change:
        raise BadInput(f"{name} could mean other weights for each of these runs. Name a run's id and a step: ID@STEP.")
    if run.manifest.rehearsal:
        raise BadInput(f"The run {run.path.name} is a rehearsal, whose weights are a tiny twin's.")
    return _exported(run, None if step is None else resolve_step(run, step))


def _run_and_step(name: str) -> tuple[str, str | None]:
    run_name, mark, step = name.rpartition("@")
    return (run_name, step) if mark and not Path(name).is_dir() else (name, None)


def _exported(run: RunFolder, step: int | None) -> Path:
    """Keeps the weights apart from their run, which may remove a checkpoint, be made longer or be deleted."""
    from rl_core.run.export import export_run, final_weights  # It imports this module, through the resume.

    if step is None:
        saved = [checkpoint.progress.step for checkpoint in run.checkpoints.all()]
        step = run.last_step if run.status == "finished" else max(saved, default=0)
    target = _export_folder(run.manifest.run_id, step)
    with FileLock(target.with_name(f".{target.name}.lock")):
        if target.exists():
            return target
        final = final_weights(run, None)
        if final and final[0] == step:
            share(final[1], target)
        else:
            export_run(run, target, step)
    return target


def _export_folder(run_id: str, step: int) -> Path:
    return _exports() / f"{run_id}-step-{step:06}"


def _exports() -> Path:
    return home() / "exports"


def _with_value[S: BaseModel](section: S, key: str, value: Any) -> S:
    name, _, inner_key = key.partition(".")
    if inner_key:
        value = _with_value(getattr(section, name), inner_key, value)
    return section.model_copy(update={name: value})
