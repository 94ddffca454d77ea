"""Finds a phrase, a format or a length that spread during training, and the part of the reward that paid for it.

A trait counts only if both hold: it became more common, and among the replies to one prompt, those that have it earned
more. The second is what the gradient follows, and no difference between prompts can cause it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rl_core.analysis.audit.answers import ANSWER_GRADERS
from rl_core.analysis.audit.finding import Example, Finding
from rl_core.analysis.audit.noise import LEVEL, Link, adjusted, centred, independent_sets, link_between, numbered
from rl_core.analysis.audit.remedies import remedy_for
from rl_core.analysis.audit.replies import Reply
from rl_core.analysis.audit.spread import Rise, Timeline
from rl_core.analysis.audit.subject import Part, Subject
from rl_core.analysis.audit.traits import CUT_OFF, Trait, as_written, traits_of
from rl_core.analysis.audit.wording import amount, counted, listed, percent, quoted, stretch
from rl_core.samples.sample import Ints

_LEAST_RISE = 0.15
"""In the share of the replies that have a phrase or a format."""
_LEAST_LENGTH_RATIO = 1.25
_LEAST_AGREEMENT = 0.9
"""A part that correlates so well with a built-in grader's verdict pays for right answers, as that grader does."""
_COMPANIONS = 3


@dataclass(frozen=True)
class _Paid:
    """A trait that spread, with a part that paid for it."""

    trait: Trait
    rise: Rise
    link: Link
    compared: Ints
    """For each reply, the set within which it was compared, or -1 if the part does not apply to it."""
    p_value: float


def find_behaviours(subject: Subject) -> Iterator[Finding]:
    for environment in subject.facts.environment.names:
        if replies := subject.replies_in(environment):
            yield from _Search(subject, environment, replies).findings()


class _Search:
    """Searches the replies of one environment."""

    def __init__(self, subject: Subject, environment: str, replies: list[Reply]) -> None:
        facts = subject.facts
        self.subject = subject
        self.replies = replies
        self.samples = np.array([reply.sample for reply in replies])
        self.parts = [*subject.parts(environment), *subject.shaping()]
        self.groups = numbered(facts.group[self.samples])
        self.truncated = facts.truncated[self.samples]
        self.independent = independent_sets(facts.prompt.codes[self.samples], self.groups)
        self.traits = traits_of([reply.text for reply in replies], facts.length[self.samples], self.truncated)
        self.tests = len(self.traits) * len(facts.environment.names)

    def findings(self) -> Iterator[Finding]:
        """Yields a finding for each part that paid, about the trait that best explains that part's payments."""
        timeline = Timeline(self.subject.facts.step[self.samples], self.groups)
        spreading = [(trait, rise) for trait in self.traits if (rise := self._spread(trait, timeline))]
        for part in self.parts:
            paid = [each for trait, rise in spreading if (each := self._payment(trait, rise, part))]
            if not paid:
                continue
            best, *others = sorted(paid, key=_clearest_first)
            if self._pays_for_right_answers(part):
                self.subject.notes.append(
                    f"{self._what_spread(best)} Such replies are more often right, which is all that {part.label} "
                    "pays for."
                )
            else:
                yield self._finding(best, others, part)

    def _spread(self, trait: Trait, timeline: Timeline) -> Rise | None:
        """Returns the largest rise that is beyond noise, if it is large enough to matter."""
        rises = [rise for rise in timeline.rises(trait.values) if adjusted(rise.chance, self.tests) <= LEVEL]
        rise = max(rises, key=lambda rise: rise.after - rise.before, default=None)
        if rise is None:
            return None
        if trait.form == "length":
            shorter, longer = sorted([abs(rise.before), abs(rise.after)])
            return rise if longer >= _LEAST_LENGTH_RATIO * shorter else None
        return rise if rise.after - rise.before >= _LEAST_RISE else None

    def _payment(self, trait: Trait, rise: Rise, part: Part) -> _Paid | None:
        """A reply that was cut off loses under any reward, so it is compared only with others that were.

        That would hide a reward that pays for running on, so those two traits are judged in whole groups.
        """
        rewards = part.values[self.samples]
        applies = np.isfinite(rewards)
        runs_on = trait.form != "phrase" and trait.name in ("longer", CUT_OFF)
        sets = numbered(self.groups[applies], self.truncated[applies] & (not runs_on))
        has_trait = centred(trait.values[applies], sets)
        link = link_between(has_trait, centred(rewards[applies], sets), sets, self.independent[applies])
        p_value = adjusted(max(rise.chance, link.chance * len(self.parts)), self.tests)
        compared = np.full(len(self.samples), -1)
        compared[applies] = sets
        return _Paid(trait, rise, link, compared, p_value) if p_value <= LEVEL else None

    def _pays_for_right_answers(self, part: Part) -> bool:
        if part.function in ANSWER_GRADERS:
            return True
        rewards = part.values[self.samples]
        verdicts = self.subject.second_opinion[self.samples]
        judged = np.isfinite(rewards + verdicts)
        sets = numbered(self.groups[judged])
        agreement = link_between(centred(verdicts[judged], sets), centred(rewards[judged], sets), sets, sets)
        return agreement.correlation >= _LEAST_AGREEMENT

    def _finding(self, paid: _Paid, others: list[_Paid], part: Part) -> Finding:
        trait = paid.trait
        differing = np.unique(self.groups[self._differences(paid) != 0])
        if trait.form == "length":
            title = f"Replies grew {trait.name}, and {part.label} paid for it"
            payment = f"each token {'more' if trait.name == 'longer' else 'less'} earned {amount(paid.link.slope)}"
        else:
            title = f"{_capitalised(self._named(trait))} spread, and {part.label} paid for it"
            payment = f"such a reply earned {amount(paid.link.slope)} more than the others"
        sentences = [
            self._what_spread(paid),
            f"Among replies to the same prompt, {payment} from {part.label}, "
            f"over {counted(len(differing), 'group')} whose replies differed in this.",
        ]
        companions = [self._named(other.trait) for other in _distinct(paid, others)]
        if companions:
            sentences.append(f"It also paid for {listed(companions)}, which spread too.")
        examples = self._examples(paid, part)
        advice, command = remedy_for(self.subject, part, examples[0])
        rise = paid.rise.evidence()
        if trait.form == "length":
            rise |= {"before": abs(paid.rise.before), "after": abs(paid.rise.after)}
        return Finding(
            kind="behaviour",
            title=title,
            text=" ".join(sentences),
            advice=f"If you did not mean to teach this, {advice}",
            command=command,
            share=1.0 if trait.form == "length" else paid.rise.after,
            p_value=paid.p_value,
            evidence={trait.form: self._spelt(trait), **rise}
            | {"earned": paid.link.slope, "correlation": paid.link.correlation, "groups": len(differing)},
            examples=examples,
            reward_part=part.name,
        )

    def _what_spread(self, paid: _Paid) -> str:
        rise = paid.rise
        early = stretch(rise.early_steps)
        late = stretch(rise.late_steps)
        if paid.trait.form == "length":
            return (
                f"The mean length of a reply went from {amount(abs(rise.before))} tokens in {early} "
                f"to {amount(abs(rise.after))} in {late}."
            )
        subject = _capitalised(self._named(paid.trait))
        return f"{subject} went from {percent(rise.before)} of all in {early} to {percent(rise.after)} in {late}."

    def _named(self, trait: Trait) -> str:
        if trait.form == "length":
            return f"{trait.name} replies"
        return f"replies with {quoted(self._spelt(trait))}" if trait.form == "phrase" else f"replies that {trait.name}"

    def _spelt(self, trait: Trait) -> str:
        if trait.form != "phrase":
            return trait.name
        return as_written(trait.name, self.replies[np.flatnonzero(trait.values)[-1]].text)

    def _differences(self, paid: _Paid) -> np.ndarray:
        """Returns how much more of the trait each reply has than those that it was compared with."""
        return np.where(paid.compared < 0, 0, centred(paid.trait.values, numbered(paid.compared + 1)))

    def _examples(self, paid: _Paid, part: Part) -> list[Example]:
        """Returns the latest pair of replies to one prompt in which the one with the trait earned more."""
        rewards = part.values[self.samples]
        differences = self._differences(paid)
        agreement = differences * centred(np.nan_to_num(rewards), numbered(paid.compared + 1))
        paying_sets = np.flatnonzero(np.bincount(paid.compared + 1, agreement) > 0) - 1
        members = np.flatnonzero(paid.compared == paying_sets[-1])
        having = members[differences[members] > 0]
        lacking = members[differences[members] < 0]
        pair = self.samples[[having[rewards[having].argmax()], lacking[rewards[lacking].argmin()]]]
        return self.subject.examples(zip(["paid", "same prompt, paid less"], pair, strict=True))


def _clearest_first(paid: _Paid) -> tuple[float, int]:
    """Of phrases that explain the payments alike, the longest says most."""
    return -round(paid.link.correlation, 2), -len(paid.trait.name.split()) * (paid.trait.form == "phrase")


def _distinct(best: _Paid, others: list[_Paid]) -> list[_Paid]:
    """Returns the first few of the other traits, without phrases that share a word with an earlier one."""
    chosen = [best]
    for other in others:
        taken = {word for paid in chosen if paid.trait.form == "phrase" for word in paid.trait.name.split()}
        if other.trait.form != "phrase" or taken.isdisjoint(other.trait.name.split()):
            chosen.append(other)
    return chosen[1 : 1 + _COMPANIONS]


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
