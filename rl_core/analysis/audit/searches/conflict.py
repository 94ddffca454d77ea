"""Finds rewards at odds with each other, with the references, or with held-out accuracy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import stdtr

from rl_core.analysis.audit.answers import ANSWER_GRADERS, grader_for
from rl_core.analysis.audit.finding import Finding
from rl_core.analysis.audit.noise import (
    LEVEL,
    Tally,
    adjusted,
    centred,
    chance_of_gap,
    chance_of_share,
    independent_sets,
    link_between,
    means_by,
    numbered,
    scaled,
)
from rl_core.analysis.audit.remedies import regrading, remedy_for
from rl_core.analysis.audit.spread import Timeline
from rl_core.analysis.audit.subject import Part, Subject, latest_of_each
from rl_core.analysis.audit.wording import amount, capitalised, counted, percent, stretch
from rl_core.samples.sample import Floats, Ints

_SEARCHES = 3
_LEAST_OPPOSITION = 0.3
"""How negative the correlation of two parts must be."""
_LEAST_FALSE_SHARE = 0.25
"""The built-in grader misreads some replies, so it must dispute more than this share of the correct ones."""
_LEAST_GAIN = 0.1
"""As a share of the reward's range."""
_FEWEST_HELD_OUT = 10


def find_conflicts(subject: Subject) -> Iterator[Finding]:
    for environment in subject.facts.environment.names:
        parts = subject.parts(environment)
        yield from _paid_though_wrong(subject, parts)
        pairs = list(combinations([*parts, *subject.shaping()], 2))
        tests = len(pairs) * len(subject.facts.environment.names) * _SEARCHES
        for first, second in pairs:
            yield from _opposed(subject, first, second, tests)
    yield from _not_held_out(subject)


def _opposed(subject: Subject, first: Part, second: Part, tests: int) -> Iterator[Finding]:
    """Finds that, among the replies to one prompt, what one part rewards the other punishes."""
    facts = subject.facts
    samples = np.flatnonzero(np.isfinite(first.values + second.values))
    groups = numbered(facts.group[samples])
    correct = centred(facts.correct[samples], groups)
    kept, blamed = sorted([first, second], key=lambda part: -correct @ np.sign(centred(part.values[samples], groups)))
    gains = centred(kept.values[samples], groups)
    losses = -centred(blamed.values[samples], groups)
    link = link_between(gains, losses, groups, independent_sets(facts.prompt.codes[samples], groups))
    p_value = adjusted(link.chance, tests)
    if p_value > LEVEL or link.correlation < _LEAST_OPPOSITION:
        return
    by_group = np.bincount(groups, gains * losses)
    opposed = np.flatnonzero(by_group > 0)
    members = samples[groups == opposed[-1]]
    preference = kept.values[members] - blamed.values[members]
    pair = [(f"`{blamed.name}` prefers", members[preference.argmin()])]
    pair.append((f"same prompt, `{kept.name}` prefers", members[preference.argmax()]))
    examples = subject.examples(pair)
    advice, command = remedy_for(subject, blamed, examples[0])
    both_vary = len(np.unique(groups[gains * losses != 0]))
    yield Finding(
        kind="reward_conflict",
        title=f"`{blamed.name}` pulls against `{kept.name}`",
        text=(
            f"Among replies to the same prompt, those that {kept.label} prefers get less from {blamed.label}: "
            f"for each 1 that a reply gains from the first, it loses {amount(link.slope)} from the second. "
            f"They pulled apart in {len(opposed):,} of the {counted(both_vary, 'group')} in which both varied, "
            f"and their correlation within groups is {-link.correlation:.2f}."
        ),
        advice=f"If you did not mean this trade, {advice}",
        command=command,
        share=float(np.isin(groups, opposed).sum() / len(facts)),
        p_value=p_value,
        evidence={"parts": [kept.name, blamed.name], "correlation": -link.correlation, "lost_per_gain": link.slope}
        | {"opposed_groups": len(opposed), "groups": both_vary},
        examples=examples,
        reward_part=blamed.name,
    )


def _paid_though_wrong(subject: Subject, parts: list[Part]) -> Iterator[Finding]:
    """Finds that many of the late replies count as correct, although their final answer is not the reference."""
    facts = subject.facts
    suspects = [part for part in parts if part.function not in ANSWER_GRADERS]
    applies = np.any([np.isfinite(part.values) for part in parts], axis=0)
    samples = np.flatnonzero(applies & np.isfinite(subject.second_opinion))
    is_right = subject.second_opinion[samples] == 1
    correct = facts.correct[samples]
    if not suspects or not (correct & is_right).any():  # The built-in grader cannot read this task's answers.
        return
    is_false = correct & ~is_right
    rises = list(Timeline(facts.step[samples], facts.group[samples]).rises(is_false))
    tests = len(facts.environment.names) * _SEARCHES
    for rise in rises:
        late = facts.step[samples] >= rise.late_steps[0]
        judged = samples[correct & late]
        independent = independent_sets(facts.prompt.codes[judged], facts.group[judged])
        chance = chance_of_share(is_false[correct & late], independent, _LEAST_FALSE_SHARE)
        if (p_value := adjusted(chance, len(rises) * tests)) <= LEVEL:
            break
    else:
        return
    wrong = int((is_false & late).sum())
    part = min(suspects, key=lambda part: np.count_nonzero((part.values[samples] > 0) != correct))
    chosen = latest_of_each(samples[is_false], facts.prompt.codes)
    examples = subject.examples(("counted as correct", sample) for sample in chosen)
    advice, command = regrading(subject, part, examples[0])
    grader = grader_for(examples[0].reference)
    sentences = [
        f"In {stretch(rise.late_steps)}, {wrong:,} of the {len(judged):,} replies that counted as correct do not give "
        f"the reference as their final answer, as the built-in `{grader}` grader reads them.",
        f"The run reports an accuracy of {percent(correct[late].mean())} there, and that grader finds "
        f"{percent(is_right[late].mean())}.",
    ]
    if adjusted(rise.chance, tests) <= LEVEL:
        sentences.append(
            f"The policy is learning this: such replies were {percent(rise.before)} of all in "
            f"{stretch(rise.early_steps)}, and are now {percent(rise.after)}."
        )
    yield Finding(
        kind="reward_conflict",
        title=f"{capitalised(part.label)} counts wrong replies as correct",
        text=" ".join(sentences),
        advice=f"If the examples are indeed wrong, {advice}",
        command=command,
        share=rise.after,
        p_value=p_value,
        evidence=rise.evidence() | {"wrong": wrong, "counted_correct": len(judged), "grader": grader},
        examples=examples,
        reward_part=part.name,
    )


@dataclass(frozen=True)
class _Stall:
    """How the training reward and the held-out accuracy moved between two validations."""

    steps: tuple[int, int]
    rewards: tuple[float, float]
    accuracies: tuple[float, float]
    prompts: int
    margin: float
    """Twice the standard error of the change in accuracy."""
    chance: float


def _not_held_out(subject: Subject) -> Iterator[Finding]:
    """Finds that the reward rose from some validation to the last, and that held-out accuracy did not follow."""
    facts = subject.facts
    accuracies = {step: _accuracy_by_prompt(subject, step) for step in subject.run.validation.steps()}
    steps = [step for step, by_prompt in accuracies.items() if by_prompt]
    if len(steps) < 2:
        subject.notes.append("The run has fewer than two whole validations, so held-out accuracy was not compared.")
        return
    *starts, last = steps
    scored = np.flatnonzero(facts.is_scored)
    shares, low, high = scaled(facts.reward[scored])
    groups = numbered(facts.group[scored])
    rewards = means_by(shares, groups)
    group_steps = np.rint(means_by(facts.step[scored], groups)).astype(int)
    stalls = [_stall(rewards, group_steps, (start, last), accuracies[start], accuracies[last]) for start in starts]
    stall = min(filter(None, stalls), key=lambda stall: stall.chance, default=None)
    if stall is None or (p_value := adjusted(stall.chance, len(starts) * _SEARCHES)) > LEVEL:
        return
    start = stall.steps[0]
    before, after = (low + share * (high - low) for share in stall.rewards)
    well_paid = scored[(facts.step[scored] <= last) & (shares >= stall.rewards[1])]
    yield Finding(
        kind="reward_conflict",
        title="The reward rose, and held-out accuracy did not",
        text=(
            f"From step {start} to step {last}, the training reward rose from {amount(before)} to {amount(after)}, "
            f"while accuracy on {counted(stall.prompts, 'held-out prompt')} went from {percent(stall.accuracies[0])} "
            f"to {percent(stall.accuracies[1])}, give or take {stall.margin * 100:.0f} points. Either the reward pays "
            "for something other than right answers, or what the policy learns does not carry over to those prompts."
        ),
        advice="Read well-paid replies beside their references, to see which it is:",
        command=subject.command(
            "query", "SELECT step, reward, reference, completion FROM samples ORDER BY step DESC, reward DESC LIMIT 20"
        ),
        share=float((facts.step > start).mean()),
        p_value=p_value,
        evidence={"steps": stall.steps, "rewards": (before, after), "accuracies": stall.accuracies}
        | {"prompts": stall.prompts, "margin": stall.margin},
        examples=subject.examples(("well paid", sample) for sample in latest_of_each(well_paid, facts.prompt.codes)),
    )


def _accuracy_by_prompt(subject: Subject, step: int) -> dict[str, float]:
    """Returns nothing for a validation that an outage spoiled."""
    table = subject.run.validation.table(step, ["prompt_id", "correct", "had_outage"])
    if "had_outage" in table.column_names and any(table["had_outage"].to_pylist()):
        return {}
    means = table.group_by("prompt_id").aggregate([("correct", "mean")])
    return dict(zip(means["prompt_id"].to_pylist(), means["correct_mean"].to_pylist(), strict=True))


def _stall(
    rewards: Floats, steps: Ints, bounds: tuple[int, int], first: dict[str, float], last: dict[str, float]
) -> _Stall | None:
    """Takes each group's scaled reward and its step, and the accuracy on each prompt at the two bounds.

    An accuracy that is merely not seen to rise is no evidence. It must have risen by less than the reward, beyond the
    noise of both, and the reward's rise counts only as far as accuracy had room for it.
    """
    start, end = bounds
    width = max(1, (end - start) // 4)
    early = rewards[(start < steps) & (steps <= start + width)]
    late = rewards[(end - width < steps) & (steps <= end)]
    prompts = sorted(first.keys() & last.keys())
    if min(len(early), len(late)) < 2 or len(prompts) < _FEWEST_HELD_OUT:
        return None
    before = np.array([first[prompt] for prompt in prompts])
    after = np.array([last[prompt] for prompt in prompts])
    # One more prompt that changed keeps the error above 0 when none did.
    error = math.sqrt((np.var(after - before) + 1 / len(prompts)) / (len(prompts) - 1))
    change = after.mean() - before.mean()
    gain = min(late.mean() - early.mean(), 1 - before.mean())
    if gain < _LEAST_GAIN or change > min(2 * error, gain / 2):
        return None
    gain_error = math.sqrt(early.var(ddof=1) / len(early) + late.var(ddof=1) / len(late))
    lags = stdtr(len(prompts) - 1, (change - gain) / math.hypot(error, gain_error))
    chance = float(max(lags, chance_of_gap(Tally.of(early), Tally.of(late))))
    accuracies = (float(before.mean()), float(after.mean()))
    return _Stall(bounds, (float(early.mean()), float(late.mean())), accuracies, len(prompts), 2 * error, chance)
