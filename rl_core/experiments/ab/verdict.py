"""Scores the runs of an A/B experiment, decides its verdict, and describes the result."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from rl_core.analysis.best import incomplete_validation
from rl_core.analysis.compare import Divergence, first_divergence, inputs_of
from rl_core.errors import nearest
from rl_core.experiments.ab.collapse import SMOOTHING_STEPS, has_collapsed, largest_fall
from rl_core.experiments.ab.paired import CONFIDENCE, Difference, final_value, paired_difference
from rl_core.samples.gates import GATES
from rl_core.store.experiment import ARMS, Experiment, Outcome, Trial, Verdict
from rl_core.store.folder import RunFolder

_STAGES_BEFORE_MASKING = ("prompts", "tokens", "rewards")
_NAMES_INPUTS = re.compile(r"(data|env|\w+\.gates)\b.*(?<!weight)(?<!enabled)(?<!threshold)(?<!flagged_samples)")


def measure(trial: Trial, run: RunFolder | None, error: str | None, experiment: Experiment) -> Trial:
    """Returns the trial with its result: a score or an error, and how far its training reward fell."""
    series = run.journal.series() if run else {}
    score = None
    if not error:
        score, error = final_score(series, experiment.metric)
    rewards = [reward for _, reward in sorted(series.get("train/reward", {}).items())]
    result = {
        "score": score,
        "error": error,
        "fall": largest_fall(rewards),
        "collapsed": has_collapsed(rewards, experiment.collapse),
        "run_dir": run.path if run else None,
    }
    return trial.model_copy(update=result)


def final_score(series: dict[str, dict[int, float]], metric: str) -> tuple[float | None, str | None]:
    """Returns a run's score and None, or None and the reason why the run has no score."""
    problem = incomplete_validation(series)
    if problem and metric.startswith("validation/"):
        return None, problem
    if metric not in series:
        return None, f"It has no metric {metric}.{nearest(metric, series)[:200]}"
    score = final_value(series[metric])
    if not math.isfinite(score):
        return None, f"Its {metric} is not finite."
    return score, None


def judge(experiment: Experiment) -> Verdict:
    """Compares the arms, seed by seed.

    It names a winner only if every run has a score, because the runs that fail are seldom a fair sample of their arm.
    Nor does it name one if the data or the code changed between the runs.
    """
    pairs = []
    differences = []
    divergences = {}
    for trial_a, trial_b in experiment.pairs():
        if trial_a.score is None or trial_b.score is None:
            continue
        pairs.append((trial_a, trial_b))
        differences.append(trial_b.score - trial_a.score)
        if divergence := first_divergence(trial_a.run, trial_b.run):
            divergences[trial_a.seed] = divergence
    difference = paired_difference(differences) if pairs else None
    verdict: Outcome = "inconclusive"
    if difference and len(pairs) == len(experiment.seeds) and not _inputs_have_changed(experiment):
        identical = not any(differences) and not divergences
        verdict = "identical" if identical else _better_arm(difference, experiment.higher_is_better)
    return Verdict(
        verdict=verdict,
        pairs=len(pairs),
        difference=difference.mean if difference else None,
        interval=difference.interval if difference else None,
        seeds_needed=difference.seeds_needed if difference and verdict == "inconclusive" else None,
        collapses={arm: sum(trial.collapsed for trial in experiment.trials if trial.arm == arm) for arm in ARMS},
        warnings=[*_trial_warnings(experiment), *_gate_warnings(experiment.key, pairs, divergences)],
    )


def _better_arm(difference: Difference, higher_is_better: bool) -> Outcome:
    if difference.sign == 0:
        return "inconclusive"
    b_is_higher = difference.sign > 0
    return "b_better" if b_is_higher == higher_is_better else "a_better"


def _trial_warnings(experiment: Experiment) -> Iterator[str]:
    """Warns of runs that failed, and of inputs that changed during the experiment."""
    for trial in experiment.trials:
        if trial.error:
            yield f"Arm {trial.arm} failed with seed {trial.seed}. {trial.error}"
    if _inputs_have_changed(experiment):
        yield "The data or the reward code changed between this experiment's runs. Run the command again to repeat all."


def _inputs_have_changed(experiment: Experiment) -> bool:
    """Compares all runs, or those of each arm if the varied setting may itself choose other data or other code."""
    varies_inputs = _NAMES_INPUTS.fullmatch(experiment.key)
    inputs = defaultdict(set)
    for trial in experiment.trials:
        if trial.run_dir and trial.run.manifest.parent:  # It was resumed after an edit.
            return True
        if trial.run_dir:
            inputs[trial.arm if varies_inputs else None].add(frozenset(inputs_of(trial.run).values()))
    return any(len(found) > 1 for found in inputs.values())


def _gate_warnings(key: str, pairs: list[tuple[Trial, Trial]], divergences: dict[int, Divergence]) -> Iterator[str]:
    """Warns if `key` controls a gate that cannot explain the difference between the arms. `divergences` is by seed."""
    prefix = _gate_metric_prefix(key)
    if not pairs or not prefix:
        return
    first_firing = {trial_a.seed: _first_firing_step(prefix, trial_a.run, trial_b.run) for trial_a, trial_b in pairs}
    if all(step == math.inf for step in first_firing.values()):
        yield f"The varied gate never fired, so this experiment says nothing about {key}."
    for seed, divergence in divergences.items():
        at_earlier_step = divergence.step < first_firing[seed]
        at_earlier_stage = divergence.step == first_firing[seed] and divergence.stage in _STAGES_BEFORE_MASKING
        if at_earlier_step or at_earlier_stage:
            yield (
                f"With seed {seed} the arms parted at step {divergence.step} ({divergence.stage}), "
                "before the gate had acted. Part of their difference is the engines' own noise."
            )


def in_words(experiment: Experiment) -> Iterator[str]:
    """Yields the sentences that state an experiment's result."""
    result = experiment.result
    if result is None:
        yield "The experiment is not finished. The same command continues it."
        return
    yield f"Verdict: {result.verdict}. Arm a is {experiment.setting('a')}, and arm b is {experiment.setting('b')}."
    if result.difference is not None:
        bounds = ""
        if result.interval:
            low, high = result.interval
            bounds = f"; {CONFIDENCE:.0%} interval {low:+.3f} to {high:+.3f}"
        yield f"{experiment.metric}, b less a, over {result.pairs} pairs: {result.difference:+.3f}{bounds}."
    if result.verdict == "inconclusive":
        if result.seeds_needed:
            yield f"About {result.seeds_needed} seeds would settle a difference of this size."
        else:
            yield "These pairs cannot say how many seeds would settle it."
    if experiment.seed_key != "grpo.seed":  # Stored samples have no reward that could collapse.
        return
    yield (
        f"Collapses (train/reward, averaged over {SMOOTHING_STEPS} steps, more than {experiment.collapse:g} below the "
        f"run's best): {result.collapses['a']} in arm a, {result.collapses['b']} in arm b."
    )
    uncounted = [
        trial for trial in experiment.trials if (trial.fall or 0) > experiment.collapse and not trial.collapsed
    ]
    if uncounted:
        yield f"Runs that fell as far, but within their own noise, are not counted: {len(uncounted)}."


TRIAL_HEADER = ("seed", "arm", "score", "largest fall", "run")


def trial_rows(experiment: Experiment) -> Iterator[tuple[object, ...]]:
    for trial in experiment.trials:
        run = trial.run_dir.name if trial.run_dir else ""
        if trial.error:
            run += " (failed)"
        yield trial.seed, trial.arm, trial.score, trial.fall, run.strip()


def _gate_metric_prefix(key: str) -> str | None:
    """Returns the prefix of the metrics of the gate or the clip that a recipe key controls, if it controls one."""
    if key.startswith("grpo.advantage_clip_"):
        return "train/advantage_clip"
    if own_gate := re.fullmatch(r"\w+\.gates\.([^.]+)\.\w+", key):
        return f"train/gates/{own_gate[1]}"
    for gate in GATES:
        if gate.key == key:
            return f"train/gates/{gate.name}"
    return None


def _first_firing_step(prefix: str, *runs: RunFolder) -> float:
    """Returns the first step at which a gate was on and fired in any of the runs, or infinity if there is none."""
    steps = []
    for run in runs:
        series = run.journal.series()
        for step, count in series.get(f"{prefix}/fired", {}).items():
            if count and series[f"{prefix}/enabled"][step]:
                steps.append(step)
    return min(steps, default=math.inf)
