"""What an A/B experiment's runs add up to."""

import math
from collections.abc import Iterator

from rl_core.analysis.compare import Divergence, first_divergence, inputs_of
from rl_core.errors import nearest
from rl_core.experiments.ab.paired import CONFIDENCE, SMOOTHING_STEPS, final_value, largest_fall, paired_difference
from rl_core.samples.gates import GATES
from rl_core.store.experiment import ARMS, Experiment, Outcome, Trial, Verdict
from rl_core.store.folder import RunFolder

_BEFORE_MASKING = ("prompts", "tokens", "rewards")


def measure(trial: Trial, run: RunFolder | None, error: str | None, experiment: Experiment) -> Trial:
    series = run.journal.series() if run else {}
    metric, score = experiment.metric, None
    if not error and metric not in series:
        error = f"It has no metric {metric}.{nearest(metric, series)[:200]}"
    elif not error and not math.isfinite(score := final_value(series[metric])):
        score, error = None, f"Its {metric} is not finite."
    fall = largest_fall(series.get("train/reward", {}))
    facts = {"score": score, "error": error, "fall": fall, "collapsed": fall > experiment.collapse}
    return trial.model_copy(update=facts | {"run_dir": run and run.path})


def judge(experiment: Experiment) -> Verdict:
    """A winner needs every run: those that fail are seldom a fair draw of their arm."""
    pairs = [(a, b) for a, b in experiment.pairs() if a.score is not None and b.score is not None]
    differences = [(b.score or 0) - (a.score or 0) for a, b in pairs]
    difference = paired_difference(differences) if pairs else None
    parted = {a.seed: at for a, b in pairs if (at := first_divergence(a.run, b.run))}
    verdict: Outcome = "inconclusive"
    if difference and len(pairs) == len(experiment.seeds):
        if not any(differences) and not parted:
            verdict = "identical"
        elif difference.sign:
            verdict = "b_better" if (difference.sign > 0) == experiment.higher_is_better else "a_better"
    return Verdict(
        verdict=verdict,
        pairs=len(pairs),
        difference=difference.mean if difference else None,
        interval=difference.interval if difference else None,
        seeds_needed=difference.seeds_needed if difference and verdict == "inconclusive" else None,
        collapses={arm: sum(trial.collapsed for trial in experiment.trials if trial.arm == arm) for arm in ARMS},
        warnings=list(_warnings(experiment, pairs, parted)),
    )


def _warnings(experiment: Experiment, pairs: list[tuple[Trial, Trial]], parted: dict[int, Divergence]) -> Iterator[str]:
    yield from (f"Arm {t.arm} failed with seed {t.seed}. {t.error}" for t in experiment.trials if t.error)
    if len({frozenset(inputs_of(t.run).values()) for t in experiment.trials if t.run_dir and t.arm == "a"}) > 1:
        yield "The data or the reward code changed between this experiment's runs."
    if not (pairs and (gate := _varied_gate(experiment.key))):
        return
    acted = {a.seed: _first_action(gate, a.run, b.run) for a, b in pairs}
    if all(step == math.inf for step in acted.values()):
        yield f"The varied gate never fired, so this experiment says nothing about {experiment.key}."
    for seed, at in parted.items():
        if at.step < acted[seed] or (at.step == acted[seed] and at.stage in _BEFORE_MASKING):
            yield (
                f"With seed {seed} the arms parted at step {at.step} ({at.stage}), before the gate had acted. "
                "Part of their difference is the engines' own noise."
            )


def in_words(experiment: Experiment) -> Iterator[str]:
    result = experiment.result
    if result is None:
        yield "The experiment is not finished. The same command continues it."
        return
    yield f"Verdict: {result.verdict}. Arm a is {experiment.setting('a')}, and arm b is {experiment.setting('b')}."
    if result.difference is not None:
        bounds = "; {:.0%} interval {:+.3f} to {:+.3f}".format(CONFIDENCE, *result.interval) if result.interval else ""
        yield f"{experiment.metric}, b less a, over {result.pairs} pairs: {result.difference:+.3f}{bounds}."
    if result.verdict == "inconclusive":
        needed = f"About {result.seeds_needed} seeds would settle a difference of this size."
        yield needed if result.seeds_needed else "These pairs cannot say how many seeds would settle it."
    yield (
        f"Collapses (train/reward, averaged over {SMOOTHING_STEPS} steps, more than {experiment.collapse:g} below the "
        f"run's best): {result.collapses['a']} in arm a, {result.collapses['b']} in arm b."
    )


TRIAL_HEADER = ("seed", "arm", "score", "largest fall", "run")


def trial_rows(experiment: Experiment) -> Iterator[tuple[object, ...]]:
    for trial in experiment.trials:
        run = f"{trial.run_dir.name if trial.run_dir else ''}{' (failed)' if trial.error else ''}"
        yield trial.seed, trial.arm, trial.score, trial.fall, run.strip()


def _varied_gate(key: str) -> str | None:
    """The prefix of its metrics."""
    gates = {gate.key: f"train/gates/{gate.name}" for gate in GATES}
    return "train/advantage_clip" if key.startswith("grpo.advantage_clip_") else gates.get(key)


def _first_action(gate: str, *runs: RunFolder) -> float:
    """The first step at which the gate was on and fired, in any of the runs."""
    steps = [
        step
        for series in (run.journal.series() for run in runs)
        for step, count in series.get(f"{gate}/fired", {}).items()
        if count and series[f"{gate}/enabled"][step]
    ]
    return min(steps, default=math.inf)
