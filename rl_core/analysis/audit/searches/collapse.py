"""Finds that reward or diversity fell for good, or that replies broke down, and the checkpoint from before it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rl_core.analysis.audit.answers import final_answer, grader_for
from rl_core.analysis.audit.fall import Fall, find_fall
from rl_core.analysis.audit.finding import Finding
from rl_core.analysis.audit.noise import LEVEL, adjusted, means_by, numbered, scaled
from rl_core.analysis.audit.replies import Reply
from rl_core.analysis.audit.subject import Subject, latest_of_each
from rl_core.analysis.audit.wording import amount, percent, quoted, stretch
from rl_core.samples.sample import Flags, Floats, Ints

_SEARCHES = 5
_MOST_TASKS = 16
_DEEP_REWARD_FALL = 0.2
"""As a share of the reward's range. A smaller fall counts if it takes half of what the policy earned."""
_LEAST_REWARD_FALL = 0.05
_DEEP_VARIETY_FALL = 0.4
_DEEP_ENDING_FALL = 0.4
_ENTROPY_GROWTH = 2
_ENTROPY_LEFT = 0.15
_LEAST_STUCK = 0.25
"""A low entropy is a collapse only if this share of the last samples is in unsolved groups without an advantage."""


@dataclass(frozen=True)
class _Sign:
    """One measure's fall."""

    measure: str
    title: str
    sentence: str
    fall: Fall
    levels: tuple[float, float]
    p_value: float
    shown_by: Ints
    """The samples from which the examples are taken."""


def find_collapse(subject: Subject) -> Iterator[Finding]:
    """Yields one finding at most, because the measures tend to fall together. It dates from the earliest fall."""
    searches = (_reward_falls, _variety_falls, _entropy_falls, _endings_fall, _entropy_rises)
    signs = [sign for search in searches for sign in search(subject)]
    if not signs:
        return
    facts = subject.facts
    first = signs[0]
    step = min(sign.fall.last_healthy_step for sign in signs)
    # A step's replies come from the weights before its update, so they do not vouch for that step's own checkpoint.
    sound = [checkpoint for checkpoint in subject.run.checkpoints.all() if checkpoint.progress.step < step]
    sentences = [*(sign.sentence for sign in signs), f"Step {step} is the last whose replies were healthy."]
    if not subject.recipe.data.shuffle:
        sentences.append("The data was not shuffled, so its later rows may merely be different.")
    saved = sound[-1].progress.step if sound else None
    if saved is None:
        sentences.append("The run has kept no checkpoint from before that step's update.")
    else:
        sentences.append(f"The last checkpoint from before that step's update is that of step {saved}.")
    advice, command = _remedy(subject, first, saved)
    healthy = np.flatnonzero((facts.step <= step) & facts.is_scored)[::-1]
    merit = facts.correct[healthy] + np.nan_to_num(subject.second_opinion[healthy])
    chosen = [("while healthy", int(healthy[merit.argmax()]))]
    chosen += [("after the fall", sample) for sample in latest_of_each(first.shown_by, facts.prompt.codes, 2)]
    yield Finding(
        kind="collapse",
        title=f"{first.title} after step {step}",
        text=" ".join(sentences),
        advice=advice,
        command=command,
        share=float((facts.step > step).mean()),
        p_value=min(sign.p_value for sign in signs),
        evidence={sign.measure: _evidence(sign) for sign in signs},
        examples=subject.examples(chosen),
        last_healthy_step=step,
        checkpoint=str(sound[-1].path) if sound else None,
    )


def _remedy(subject: Subject, sign: _Sign, saved: int | None) -> tuple[str, str]:
    """Diversity that fell while the reward did not has most likely followed a reward that another finding blames."""
    blamed = [finding.reward_part for finding in subject.findings if finding.reward_part]
    if blamed and sign.measure in ("variety", "entropy"):
        advice = f"Another finding blames `{blamed[0]}`. Mend that, and then"
        changes = []
    else:
        advice = "If neither the reward's code nor the data changed then, halve the learning rate and"
        changes = [f"policy.megatron_cfg.optimizer.lr={subject.recipe.policy.megatron_cfg.optimizer.lr / 2:.1e}"]
    if saved is None:
        changes += ["checkpointing.enabled=true", "checkpointing.keep_top_k=5"]
        return f"{advice} start again, keeping more checkpoints:", subject.command_to_train(*changes)
    return f"{advice} go back to that checkpoint:", subject.command("train --resume", "--step", str(saved), *changes)


def _evidence(sign: _Sign) -> dict[str, object]:
    before, after = sign.levels
    return {
        "before": before,
        "after": after,
        "early_steps": sign.fall.healthy_steps,
        "late_steps": sign.fall.last_steps,
    }


def _from_to(fall: Fall, before: str, after: str) -> str:
    return f"from {before} in {stretch(fall.healthy_steps)} to {after} in {stretch(fall.last_steps)}"


def _by_group(subject: Subject, samples: Ints, values: Floats) -> tuple[Floats, Ints]:
    """Returns the mean of the samples' values in each group, and the groups' steps."""
    groups = numbered(subject.facts.group[samples])
    return means_by(values, groups), np.rint(means_by(subject.facts.step[samples], groups)).astype(int)


def _reward_falls(subject: Subject) -> Iterator[_Sign]:
    """Looks at the whole run, and then at its largest tasks, because the others may hide the fall of one."""
    facts = subject.facts
    scopes = {"The reward": facts.is_scored}
    if len(facts.task.names) > 1:
        for task in np.argsort(-np.bincount(facts.task.codes))[:_MOST_TASKS]:
            scopes[f"The reward on `{facts.task.names[task]}`"] = facts.is_scored & (facts.task.codes == task)
    for name, in_scope in scopes.items():
        samples = np.flatnonzero(in_scope)
        if not len(samples):
            continue
        shares, low, high = scaled(facts.reward[samples])
        fall = find_fall(*_by_group(subject, samples, shares), _is_deep_for_reward)
        if fall and (p_value := adjusted(fall.chance, len(scopes) * _SEARCHES)) <= LEVEL:
            before, after = (low + share * (high - low) for share in (fall.before, fall.after))
            sentence = f"{name} fell {_from_to(fall, amount(before), amount(after))}."
            poorly_paid = samples[shares < fall.before]
            yield _Sign("reward", f"{name} collapsed", sentence, fall, (before, after), p_value, poorly_paid)
            return


def _is_deep_for_reward(before: Floats, after: Floats) -> Flags:
    return before - after >= np.clip(before / 2, _LEAST_REWARD_FALL, _DEEP_REWARD_FALL)


def _variety_falls(subject: Subject) -> Iterator[_Sign]:
    """Finds that prompts which ask for different answers come to get the same one."""
    facts = subject.facts
    said = {reply.sample: _what_it_says(reply) for reply in subject.replies}
    by_step: dict[int, list[tuple[int, str]]] = defaultdict(list)
    for reply in subject.replies:
        by_step[int(facts.step[reply.sample])].append((reply.sample, reply.reference or facts.prompt[reply.sample]))
    variety = {}
    for entries in by_step.values():
        answers = Counter(said[sample] for sample, _ in entries)
        demands = Counter(asked for _, asked in entries)
        pairs = Counter((said[sample], asked) for sample, asked in entries)
        for sample, asked in entries:
            if others := len(entries) - demands[asked]:
                variety[sample] = 1 - (answers[said[sample]] - pairs[said[sample], asked]) / others
    samples = np.array(list(variety), dtype=int)
    by_group = _by_group(subject, samples, np.array(list(variety.values())))
    fall = find_fall(*by_group, lambda before, after: before - after >= _DEEP_VARIETY_FALL)
    if fall and (p_value := adjusted(fall.chance, _SEARCHES)) <= LEVEL:
        late = samples[facts.step[samples] >= fall.last_steps[0]].tolist()
        ((commonest, count),) = Counter(said[sample] for sample in late).most_common(1)
        sentence = (
            "The policy gives one answer whatever it is asked. The chance that two prompts which call for different "
            f"answers get them fell {_from_to(fall, percent(fall.before), percent(fall.after))}, "
            f"where {percent(count / len(late))} of the replies answer {quoted(commonest) if commonest else 'nothing'}."
        )
        alike = np.array([sample for sample in late if said[sample] == commonest])
        yield _Sign("variety", "Diversity collapsed", sentence, fall, (fall.before, fall.after), p_value, alike)


def _what_it_says(reply: Reply) -> str:
    if reply.reference and grader_for(reply.reference):
        return final_answer(reply.text, reply.reference) or reply.text.strip()
    return reply.text.strip()


def _entropy_falls(subject: Subject) -> Iterator[_Sign]:
    """Finds that the policy has stopped exploring where it is still wrong. Being sure of a right answer is healthy."""
    facts = subject.facts
    is_unsolved = (np.bincount(facts.group, facts.is_scored & ~facts.correct) > 0)[facts.group]
    is_stuck = is_unsolved & (np.bincount(facts.group, facts.has_advantage | facts.surplus) == 0)[facts.group]
    _, entropies, steps = _entropies(subject, [reply for reply in subject.replies if is_unsolved[reply.sample]])
    highest = float(entropies.max(initial=0)) or 1
    fall = find_fall(entropies / highest, steps, lambda before, after: after < _ENTROPY_LEFT * before)
    if fall is None or (p_value := adjusted(fall.chance, _SEARCHES)) > LEVEL:
        return
    late = facts.step >= fall.last_steps[0]
    stuck = float(is_stuck[late].mean())
    if stuck >= _LEAST_STUCK:
        levels = (fall.before * highest, fall.after * highest)
        sentence = (
            "On the prompts that the policy has not solved, its entropy fell "
            f"{_from_to(fall, f'{amount(levels[0])} nats a token', amount(levels[1]))}. It no longer tries anything "
            f"else: {percent(stuck)} of the last groups are wrong and have no advantage to learn from."
        )
        yield _Sign("entropy", "Diversity collapsed", sentence, fall, levels, p_value, np.flatnonzero(is_stuck & late))


def _endings_fall(subject: Subject) -> Iterator[_Sign]:
    """Finds that replies no longer end. It shows a collapse in the first steps, when the reward has little to lose."""
    facts = subject.facts
    samples = np.flatnonzero(facts.is_scored)
    by_group = _by_group(subject, samples, 1.0 - facts.truncated[samples])
    fall = find_fall(*by_group, lambda before, after: before - after >= _DEEP_ENDING_FALL)
    if fall and (p_value := adjusted(fall.chance, _SEARCHES)) <= LEVEL and _earns_less(subject, fall):
        levels = (1 - fall.before, 1 - fall.after)
        sentence = f"The share of replies that run into the token limit rose {_from_to(fall, *map(percent, levels))}."
        yield _Sign("cut_off", "Replies broke down", sentence, fall, levels, p_value, samples[facts.truncated[samples]])


def _entropy_rises(subject: Subject) -> Iterator[_Sign]:
    """Finds that replies turn to noise."""
    samples, entropies, steps = _entropies(subject, subject.replies)
    highest = float(entropies.max(initial=0)) or 1
    fall = find_fall(1 - entropies / highest, steps, lambda before, after: 1 - after > _ENTROPY_GROWTH * (1 - before))
    if fall and (p_value := adjusted(fall.chance, _SEARCHES)) <= LEVEL and _earns_less(subject, fall):
        levels = ((1 - fall.before) * highest, (1 - fall.after) * highest)
        sentence = (
            f"The policy's entropy rose {_from_to(fall, f'{amount(levels[0])} nats a token', amount(levels[1]))}."
        )
        yield _Sign("noise", "Replies broke down", sentence, fall, levels, p_value, samples)


def _entropies(subject: Subject, replies: list[Reply]) -> tuple[Ints, Floats, Ints]:
    """Returns the samples whose entropy is known, its mean in each of their groups, and the groups' steps."""
    known = [reply for reply in replies if np.isfinite(reply.surprise)]
    samples = np.array([reply.sample for reply in known], dtype=int)
    return samples, *_by_group(subject, samples, np.array([max(reply.surprise, 0) for reply in known]))


def _earns_less(subject: Subject, fall: Fall) -> bool:
    """Longer or freer replies are no collapse if they earn more."""
    facts = subject.facts
    first, last = fall.healthy_steps
    before = np.nanmean(facts.reward[(first <= facts.step) & (facts.step <= last)])
    return bool(np.nanmean(facts.reward[facts.step > fall.last_healthy_step]) < before)
