"""The stages of a rehearsal before and after its training."""

from pathlib import Path

import yaml
from prefect import task
from prefect.artifacts import create_markdown_artifact

from rl_core.config.recipe import Recipe
from rl_core.config.yaml_text import literal
from rl_core.reports.formatting import markdown
from rl_core.run.rehearsal.findings import Rehearsal, check_run_folder
from rl_core.store.folder import RunFolder
from tasks.runtime.messages import say
from tasks.runtime.options import RUN_ONCE
from tasks.tracking.mlflow_client import embedded_uri


@task(**RUN_ONCE)
def prepare_rehearsal(recipe: Recipe, card: str | None, twin_file: Path) -> Rehearsal:
    """Checks the recipe at its full size, builds the twin, writes the twin's recipe, and checks data and rewards."""
    from rl_core.config.loading import load_recipe
    from rl_core.model.frozen.spec import describe_models  # These load torch.
    from rl_core.run.plan import fit_context
    from rl_core.run.rehearsal import checks
    from rl_core.run.rehearsal.twin_recipe import step_layouts, twin_settings

    found = Rehearsal()
    check_run_folder(found)
    model = fit_context(describe_models(recipe), recipe, longest_prompt=0)
    found.layouts = step_layouts(recipe, checks.check_full_size(recipe, model, card, found))
    say(f"Building a twin of {recipe.policy.model_name}, and checking the data and the rewards.")
    settings = twin_settings(recipe, model, embedded_uri())
    twin_file.write_text(yaml.safe_dump(literal(settings), sort_keys=False), encoding="utf-8")
    longest_prompt = checks.check_data_and_rewards(recipe, load_recipe(settings), found)
    fitted = fit_context(model, recipe, longest_prompt)
    if card and fitted.context > model.context:
        checks.check_full_size(recipe, fitted, card, found)
    return found


@task(**RUN_ONCE)
def conclude_rehearsal(run: RunFolder, recipe: Recipe, found: Rehearsal) -> Rehearsal:
    from rl_core.run.rehearsal.outcome import conclude

    conclude(run, recipe, found)
    rows = [("proved", line) for line in found.proved] + [("not proved", line) for line in found.not_proved]
    create_markdown_artifact(markdown(found.warnings, ("result", "what"), rows), description="The rehearsal")
    return found
