"""Turns the arguments of an A/B experiment into a plan, and refuses a bad one before anything runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from rl_core.config.loading import load_recipe
from rl_core.config.recipe import Mlflow, Recipe
from rl_core.config.references import identifying_settings
from rl_core.config.yaml_text import split_values
from rl_core.errors import BadInput
from rl_core.store.experiment import Experiment, Trial
from rl_core.store.folder import new_id
from rl_core.system.files import hash_json


@dataclass(frozen=True)
class ExperimentPlan:
    experiment: Experiment
    mlflow: Mlflow
    arms: list[list[str]]
    """The overrides of each arm."""


def plan_experiment(
    recipe: str,
    overrides: Sequence[str],
    vary: str,
    seeds: int,
    metric: str | None,
    higher_is_better: bool,
    collapse: float,
) -> ExperimentPlan:
    """Checks the arguments and both arms' recipes, and returns the plan. `vary` has the form `KEY=A,B`."""
    key, values = split_values(vary, "--vary")
    if len(values) != 2:
        raise BadInput(f"--vary takes two values, as in {key}=A,B, and got {len(values)}.")
    if seeds < 1:
        raise BadInput("--seeds must be at least 1.")
    if key.lstrip("+") == "grpo.seed":
        raise BadInput("The arms are paired by grpo.seed, so it cannot be what varies.")
    arms = [[*overrides, f"{key}={value}"] for value in values]
    first = load_recipe(recipe, arms[0])
    second = load_recipe(recipe, arms[1])
    metric = metric or default_metric([first, second])
    plan_hash = hash_json([*map(identifying_settings, (first, second)), seeds, metric, higher_is_better, collapse])
    experiment = Experiment(
        id=f"ab-{new_id()}",
        plan_hash=plan_hash,
        key=key.lstrip("+"),
        values=(values[0], values[1]),
        seeds=[first.grpo.seed + number for number in range(seeds)],
        metric=metric,
        higher_is_better=higher_is_better,
        collapse=collapse,
    )
    return ExperimentPlan(experiment, first.logger.mlflow, arms)


def default_metric(recipes: Sequence[Recipe]) -> str:
    all_validate = all(recipe.validates_at(1, last=True) for recipe in recipes)
    return "validation/accuracy" if all_validate else "train/reward"


def trial_overrides(experiment: Experiment, trial: Trial) -> list[str]:
    return [experiment.setting(trial.arm), f"grpo.seed={trial.seed}"]
