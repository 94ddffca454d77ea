"""The flow of an A/B experiment, which trains with two values of one setting and the same seeds."""

from itertools import product

from prefect import flow
from prefect.runtime import flow_run

from flows.children import ChildRun, train_children
from flows.in_turn import InTurn, as_subflow
from rl_core.errors import RunFailed
from rl_core.experiments.ab.plan import plan_experiment, trial_overrides
from rl_core.experiments.ab.verdict import judge, measure
from rl_core.store.experiment import ARMS, Experiment, Trial, open_experiment
from tasks.experiment import open_parent, publish_verdict
from tasks.runtime.host import prepare_host
from tasks.tracking.parent_run import nesting_tag


class TrialsFailed(RunFailed):
    """Raised when a run of an experiment has failed. It holds the experiment, so that callers can show the result."""

    def __init__(self, experiment: Experiment) -> None:
        failed = [trial for trial in experiment.trials if trial.error]
        super().__init__(f"{len(failed)} of the experiment's runs failed. The first: {failed[0].error}")
        self.experiment = experiment


@flow(name="ab", persist_result=False)
def ab(
    recipe: str,
    vary: str,
    seeds: int = 3,
    overrides: list[str] | None = None,
    metric: str | None = None,
    higher_is_better: bool = True,
    collapse: float = 0.2,
) -> Experiment:
    """Trains both arms with each seed, and gives a verdict. Running it again continues an interrupted experiment.

    Args:
        recipe: The recipe to train, as a YAML file or a bundled name.
        vary: The setting to vary and its value in each arm, as `KEY=A,B`.
        seeds: The number of seeds, counted up from `grpo.seed`.
        overrides: Settings for both arms, each as `a.b=value`.
        metric: The metric to compare. The default is `validation/accuracy`, or `train/reward` without validation.
        higher_is_better: Whether a higher value of `metric` is better.
        collapse: A run has collapsed if its `train/reward` falls this far below its own best, and beyond its noise.
    """
    prepare_host()
    plan = plan_experiment(recipe, overrides or [], vary, seeds, metric, higher_is_better, collapse)
    with open_experiment(plan.experiment, is_retry=flow_run.run_count > 1) as experiment:
        open_parent(experiment, plan.mlflow)
        experiment.trials = []
        experiment.result = None
        trials = [Trial(arm=arm, seed=seed) for seed, arm in product(experiment.seeds, ARMS)]
        children = [_child_run(experiment, trial, recipe, overrides or []) for trial in trials]
        for index, outcome in train_children(children, InTurn(as_subflow)):
            experiment.trials.append(measure(trials[index], outcome.run, outcome.error, experiment))
            experiment.save()
        experiment.result = judge(experiment)
        publish_verdict(experiment, plan.mlflow)
    if any(trial.error for trial in experiment.trials):
        raise TrialsFailed(experiment)
    return experiment


def _child_run(experiment: Experiment, trial: Trial, recipe: str, overrides: list[str]) -> ChildRun:
    name = f"{experiment.setting(trial.arm)} seed {trial.seed}"
    return ChildRun(
        trial=f"{experiment.id}/{trial.arm}/{trial.seed}",
        name=name,
        announcement=f"Arm {trial.arm}: {name}",
        recipe=recipe,
        overrides=[*overrides, *trial_overrides(experiment, trial)],
        tags={"winnow.arm": trial.arm} | nesting_tag(experiment.mlflow),
    )
