"""Turns the arguments of an A/B experiment into a plan, and refuses a bad one before anything runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from rl_core.config.loading import load_recipe
from rl_core.config.operation.logger import Mlflow
from rl_core.config.recipe import Recipe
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
    arms = [[*overrides, f"{key}={value}"] for value in values]
    first = load_recipe(recipe, arms[0])
    second = load_recipe(recipe, arms[1])
    seed_key = common_seed_key([first, second])
    if key.lstrip("+") == seed_key:
        raise BadInput(f"The arms are paired by {seed_key}, so it cannot be what varies.")
    if metric is None:
        metric = default_metric([first, second])
        higher_is_better = higher_is_better and first.generates
    plan_hash = hash_json([*map(identifying_settings, (first, second)), seeds, metric, higher_is_better, collapse])
    experiment = Experiment(
        id=f"ab-{new_id()}",
        plan_hash=plan_hash,
        key=key.lstrip("+"),
        values=(values[0], values[1]),
        seeds=[first.course.seed + number for number in range(seeds)],
        seed_key=seed_key,
        metric=metric,
        higher_is_better=higher_is_better,
        collapse=collapse,
    )
    return ExperimentPlan(experiment, first.logger.mlflow, arms)


def common_seed_key(recipes: Sequence[Recipe]) -> str:
    sections = sorted({recipe.course.key for recipe in recipes})
    if len(sections) > 1:
        raise BadInput(f"Runs of {' and '.join(sections)} have no metric in common, so they cannot be compared.")
    return f"{sections[0]}.seed"


def default_metric(recipes: Sequence[Recipe]) -> str:
    """For stored samples it is a loss, of which less is better."""
    if all(recipe.validates_at(1, last=True) for recipe in recipes):
        return recipes[0].validation_metric
    return recipes[0].training_metric


def trial_overrides(experiment: Experiment, trial: Trial) -> list[str]:
    return [experiment.setting(trial.arm), f"{experiment.seed_key}={trial.seed}"]
