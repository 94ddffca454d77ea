"""Fixes which run a dataset of replies means by `latest`, because the run that trains on them becomes the latest."""

from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder, find_run
from rl_core.store.manifest import TRIAL_TAG


def with_ids_of_runs(recipe: Recipe, begun: RunFolder | None = None) -> Recipe:
    """Replaces each dataset's `run: latest` with an id. If the recipe has started `begun`, it is the id in that."""
    data = recipe.data
    for split in ("train", "validation"):
        datasets = list(getattr(data, split))
        for index, dataset in enumerate(datasets):
            if dataset.run != "latest":
                continue
            if recipe.logger.mlflow.tags.get(TRIAL_TAG):
                raise BadInput(f"data.{split}.run: latest could mean other replies for each of these runs. Name an id.")
            stored = dict(enumerate(begun.settings["data"][split] if begun else []))
            run_id = stored.get(index, {}).get("run") or find_run("latest").path.name
            datasets[index] = dataset.model_copy(update={"run": run_id})
            data = data.model_copy(update={split: datasets})
    return recipe if data is recipe.data else recipe.model_copy(update={"data": data})
