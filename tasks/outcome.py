"""The end of a run: it checks that the run trained on something."""

import math
from collections import Counter

from prefect import task

from rl_core.analysis.explain import explain
from rl_core.errors import RunFailed
from rl_core.reports.summary import Series
from rl_core.run.reward_probe import HOW_TO_BE_CORRECT
from rl_core.store.folder import RunFolder
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE


@task(**RUN_ONCE)
def check_outcome(folder: RunFolder) -> None:
    """Fails a run in which no sample was trained on, with the commonest cause. It warns if none had an advantage."""
    series = folder.journal.series()
    if not any(series.get("train/samples/trained", {}).values()):
        raise RunFailed(f"No sample of this run was trained on. {_commonest_cause(folder)}")
    advantages = [*series.get("train/advantages/min", {}).values(), *series.get("train/advantages/max", {}).values()]
    if not any(advantages):
        warn(
            "No sample of this run had an advantage, because the rewards in every group were equal. It learned nothing."
        )
    elif series.get("train/grad_norm") and not any(map(math.isfinite, series["train/grad_norm"].values())):
        warn("No step of this run had a finite gradient, so its updates were skipped.")
    if _has_rewards_but_no_correct_sample(series) and not folder.settings["grpo"].get("random_rewards"):
        warn(f"Samples of this run had rewards, but none counted as correct. {HOW_TO_BE_CORRECT}.")


def _has_rewards_but_no_correct_sample(series: Series) -> bool:
    accuracies = [*series.get("train/accuracy", {}).values(), *series.get("validation/accuracy", {}).values()]
    has_rewards = any(reward > 0 for reward in series.get("train/reward", {}).values())
    return has_rewards and bool(accuracies) and not any(accuracies)


def _commonest_cause(folder: RunFolder) -> str:
    explanation = explain(folder.ledger, folder.ledger.steps())
    total = explanation.total
    causes = Counter({f"masked by {gate}": count for gate, count in total.masked.items()})
    causes.update({f"dropped as {reason}": count for reason, count in total.dropped.items()})
    if not causes:
        return "It generated none."
    ((cause, count),) = causes.most_common(1)
    sentence = f"{count:,} of its {total.generated:,} samples were {cause}"
    if cause == "masked by rollout_failed":
        return f"{sentence}, most often with: {next(iter(explanation.failures))}"
    return f"{sentence}."
