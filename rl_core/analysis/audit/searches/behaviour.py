"""Finds a phrase, a format or a length that spread during training, and the part of the reward that paid for it.

A trait counts only if both hold: it became more common, and among the replies to one prompt, those that have it earned
more. The second is what the gradient follows, and no difference between prompts can cause it.

Payment is tested first, on every trait. It is judged within groups and spread between them, so the two tests are
independent, and the second need allow only for the traits that passed the first.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rl_core.analysis.audit.answers import ANSWER_GRADERS
from rl_core.analysis.audit.finding import Example, Finding
from rl_core.analysis.audit.noise import LEVEL, Link, adjusted, centred, independent_sets, link_between, numbered
from rl_core.analysis.audit.remedies import remedy_for
from rl_core.analysis.audit.replies import Reply
from rl_core.analysis.audit.spread import Rise, Timeline
from rl_core.analysis.audit.subject import Part, Subject
from rl_core.analysis.audit.traits import CUT_OFF, Trait, as_written, traits_of
from rl_core.analysis.audit.wording import amount, capitalised, counted, listed, percent, quoted, stretch
from rl_core.samples.sample import Floats, Ints

_LEAST_RISE = 0.1
"""In the share of the replies that have a phrase or a format."""
_LEAST_LENGTH_RATIO = 1.2
_LEAST_AGREEMENT = 0.9
"""A part that correlates so well with a built-in grader's verdict pays for right answers, as that grader does."""
_COMPANIONS = 3
_STAGES = 2


@dataclass(frozen=True)
class _Comparison:
    """The replies to which a part applies, in the sets within which they are compared."""

    replies: Ints
    sets: Ints
    gains: Floats
    """How much more each reply earned from the part than the mean of its set."""
    independent: Ints

    def excess(self, trait: Trait) -> Floats:
        """Returns how much more of a trait each reply has than the mean of its set."""
        return centred(trait.values[self.replies], self.sets)


@dataclass(frozen=True)
class _Payment:
    part: Part
    trait: Trait
    comparison: _Comparison
    link: Link
    p_value: float


@dataclass(frozen=True)
class _Behaviour:
    payment: _Payment
    rise: Rise
    p_value: float

    @property
    def trait(self) -> Trait:
        return self.payment.trait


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
        self.traits = traits_of([reply.text for reply in replies], facts.length[self.samples], self.truncated)
        self.timeline = Timeline(facts.step[self.samples], self.groups)
        self.searches = len(facts.environment.names) * _STAGES

    def findings(self) -> Iterator[Finding]:
        """Yields a finding for each part that paid, about the trait that best explains that part's payments."""
        payments = [payment for part in self.parts for payment in self._payments(part)]
        behaviours = [each for payment in payments if (each := self._spread(payment, len(payments)))]
        for part in self.parts:
            own = sorted((each for each in behaviours if each.payment.part is part), key=_clearest_first)
            if own and self._pays_for_right_answers(part):
                reason = f"Such replies are more often right, and {part.label} pays for that."
                self.subject.notes.append(f"{self._what_spread(own[0])} {reason}")
            elif own:
                yield self._finding(*_distinct(own))

    def _payments(self, part: Part) -> Iterator[_Payment]:
        """A reply that was cut off loses under any reward, so it is compared only with others that were.

        That would hide a reward that pays for running on, so those two traits are judged in whole groups.
        """
        in_groups = self._comparison(part, self.groups)
        among_alike = self._comparison(part, numbered(self.groups, self.truncated))
        for trait in self.traits:
            runs_on = trait.form != "phrase" and trait.name in ("longer", CUT_OFF)
            comparison = in_groups if runs_on else among_alike
            link = link_between(comparison.excess(trait), comparison.gains, comparison.sets, comparison.independent)
            p_value = adjusted(link.chance, len(self.traits) * len(self.parts) * self.searches)
            if p_value <= LEVEL:
                yield _Payment(part, trait, comparison, link, p_value)

    def _comparison(self, part: Part, sets: Ints) -> _Comparison:
        replies = np.flatnonzero(np.isfinite(part.values[self.samples]))
        samples = self.samples[replies]
        own_sets = numbered(sets[replies])
        independent = independent_sets(self.subject.facts.prompt.codes[samples], self.groups[replies])
        return _Comparison(replies, own_sets, centred(part.values[samples], own_sets), independent)

    def _spread(self, payment: _Payment, payments: int) -> _Behaviour | None:
        """Takes the largest rise that is beyond noise, if it is large enough to matter."""
        tests = payments * self.searches
        rises = [rise for rise in self.timeline.rises(payment.trait.values) if adjusted(rise.chance, tests) <= LEVEL]
        rise = max(rises, key=lambda rise: rise.after - rise.before, default=None)
        if rise is None or not _matters(payment.trait, rise):
            return None
        surest = adjusted(min(each.chance for each in rises), tests)
        if payment.trait.form == "length":
            rise = replace(rise, before=abs(rise.before), after=abs(rise.after))
        return _Behaviour(payment, rise, max(payment.p_value, surest))

    def _pays_for_right_answers(self, part: Part) -> bool:
        if part.function in ANSWER_GRADERS:
            return True
        rewards = part.values[self.samples]
        verdicts = self.subject.second_opinion[self.samples]
        judged = np.isfinite(rewards + verdicts)
        sets = numbered(self.groups[judged])
        agreement = link_between(centred(verdicts[judged], sets), centred(rewards[judged], sets), sets, sets)
        return agreement.correlation >= _LEAST_AGREEMENT

    def _finding(self, behaviour: _Behaviour, *companions: _Behaviour) -> Finding:
        trait = behaviour.trait
        payment = behaviour.payment
        part = payment.part
        earned = amount(payment.link.slope)
        if trait.form == "length":
            title = f"Replies grew {trait.name}"
            terms = f"paid {earned} for each token {'more' if trait.name == 'longer' else 'less'}"
        else:
            title = f"{capitalised(self._named(trait))} spread"
            terms = f"paid such a reply {earned} more than the others"
        differing = payment.comparison.replies[payment.comparison.excess(trait) != 0]
        groups = len(np.unique(self.groups[differing]))
        sentences = [
            self._what_spread(behaviour),
            f"Among replies to the same prompt, {part.label} {terms}, "
            f"in the {counted(groups, 'group')} whose replies differed in this.",
        ]
        if companions:
            names = [self._named(companion.trait) for companion in companions]
            sentences.append(f"It also paid for {listed(names)}, which spread too.")
        examples = self._examples(payment)
        advice, command = remedy_for(self.subject, part, examples[0])
        measured = {"earned": payment.link.slope, "correlation": payment.link.correlation, "groups": groups}
        return Finding(
            kind="behaviour",
            title=f"{title}, and {part.label} paid for it",
            text=" ".join(sentences),
            advice=f"If you did not mean to teach this, {advice}",
            command=command,
            share=1.0 if trait.form == "length" else behaviour.rise.after,
            p_value=behaviour.p_value,
            evidence={trait.form: self._spelt(trait), **behaviour.rise.evidence(), **measured},
            examples=examples,
            reward_part=part.name,
        )

    def _what_spread(self, behaviour: _Behaviour) -> str:
        rise = behaviour.rise
        early = stretch(rise.early_steps)
        late = stretch(rise.late_steps)
        if behaviour.trait.form == "length":
            before = f"{amount(rise.before)} tokens"
            return f"The mean length of a reply went from {before} in {early} to {amount(rise.after)} in {late}."
        name = self._named(behaviour.trait)
        return f"The share of {name} rose from {percent(rise.before)} in {early} to {percent(rise.after)} in {late}."

    def _named(self, trait: Trait) -> str:
        if trait.form == "length":
            return f"{trait.name} replies"
        return f"replies with {quoted(self._spelt(trait))}" if trait.form == "phrase" else f"replies that {trait.name}"

    def _spelt(self, trait: Trait) -> str:
        if trait.form != "phrase":
            return trait.name
        return as_written(trait.name, self.replies[np.flatnonzero(trait.values)[-1]].text)

    def _examples(self, payment: _Payment) -> list[Example]:
        """Returns the latest pair of replies to one prompt in which the one with the trait earned more."""
        comparison = payment.comparison
        excess = comparison.excess(payment.trait)
        in_latest = comparison.sets == np.flatnonzero(np.bincount(comparison.sets, excess * comparison.gains) > 0)[-1]
        having = np.where(in_latest & (excess > 0), comparison.gains, -np.inf).argmax()
        lacking = np.where(in_latest & (excess < 0), comparison.gains, np.inf).argmin()
        pair = self.samples[comparison.replies[[having, lacking]]]
        return self.subject.examples(zip(["paid", "same prompt, paid less"], pair, strict=True))


def _matters(trait: Trait, rise: Rise) -> bool:
    if trait.form != "length":
        return rise.after - rise.before >= _LEAST_RISE
    shorter, longer = sorted([abs(rise.before), abs(rise.after)])
    return longer >= _LEAST_LENGTH_RATIO * shorter


def _clearest_first(behaviour: _Behaviour) -> tuple[float, int]:
    """Of phrases that explain the payments alike, the longest says most."""
    return -round(behaviour.payment.link.correlation, 2), -len(_words(behaviour.trait))


def _distinct(behaviours: list[_Behaviour]) -> list[_Behaviour]:
    """Returns the first few, without phrases that share a word with an earlier one."""
    chosen: list[_Behaviour] = []
    for behaviour in behaviours:
        if not any(set(_words(behaviour.trait)) & set(_words(earlier.trait)) for earlier in chosen):
            chosen.append(behaviour)
    return chosen[: 1 + _COMPANIONS]


def _words(trait: Trait) -> list[str]:
    return trait.name.split() if trait.form == "phrase" else []
