"""An A/B experiment: two values of one setting, run with the same seeds."""

from itertools import product

from prefect import flow

from flows.attempt import Attempt, attempt
from rl_core.errors import RunFailed
from rl_core.experiments.ab.plan import plan_experiment, trial_overrides
from rl_core.experiments.ab.verdict import judge, measure
from rl_core.store.experiment import ARMS, Experiment, Trial, open_experiment
from tasks.experiment import earlier_run, open_parent, publish_verdict, trial_tags
from tasks.runtime.host import prepare_host
from tasks.runtime.messages import say


class TrialsFailed(RunFailed):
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
    """Trains both arms with each seed, and gives a verdict. Run again, an interrupted experiment continues.

    Args:
        recipe: A YAML file or a bundled name.
        vary: `KEY=A,B`.
        seeds: How many, counted up from `grpo.seed`.
        overrides: Settings for both arms.
        metric: What is compared. The default is `validation/accuracy`, or without validation `train/reward`.
        higher_is_better: Of that metric.
        collapse: A run has collapsed if its smoothed `train/reward` falls this far below its own best.
    """
    prepare_host()
    plan = plan_experiment(recipe, overrides or [], vary, seeds, metric, higher_is_better, collapse)
    with open_experiment(plan.experiment) as experiment:
        open_parent(experiment, plan.mlflow)
        experiment.trials = []
        for seed, arm in product(experiment.seeds, ARMS):
            trial, name = Trial(arm=arm, seed=seed), f"{experiment.setting(arm)} seed {seed}"
            earlier = earlier_run(experiment, trial)
            if earlier and earlier.status == "finished":
                say(f"{name} has already finished, as {earlier.path.name}.")
                done = Attempt(earlier, None)
            else:
                say(f"Arm {arm}: {name}")
                changes = [*(overrides or []), *trial_overrides(experiment, trial)]
                done = attempt(name, recipe, changes, trial_tags(experiment, trial), resume=earlier)
            experiment.trials.append(measure(trial, done.run, done.error, experiment))
            experiment.save()
        experiment.result = judge(experiment)
        publish_verdict(experiment, plan.mlflow)
    if any(trial.error for trial in experiment.trials):
        raise TrialsFailed(experiment)
    return experiment
