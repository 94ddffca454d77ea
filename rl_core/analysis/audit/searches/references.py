"""Finds the prompts on which the policy comes to agree on another answer than the reference."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rl_core.analysis.audit.agreement import Agreement
from rl_core.analysis.audit.answers import final_answer, grader_for, is_right
from rl_core.analysis.audit.facts import Facts
from rl_core.analysis.audit.finding import Finding
from rl_core.analysis.audit.noise import LEVEL, adjusted
from rl_core.analysis.audit.subject import Subject
from rl_core.analysis.audit.wording import counted, listed, quoted
from rl_core.samples.sample import Flags, Floats, Ints

_LATEST = 16
"""How many of a prompt's last finished replies are judged."""
_FEWEST_AGREEING = 4
_MOST_RIGHT = 0.25
"""A prompt is suspected only if no larger share of those replies is correct."""
_MOST_SUSPECTS_READ = 3000
_MOST_OTHERS_READ = 400
_DOUBTFUL_SHARE = 0.25
"""A laxer share, which only keeps likely wrong references out of the comparison."""
_FALSE_SHARE = 0.1
"""The share of the listed prompts that may be there by chance."""
_MOST_NAMED = 3
_MOST_IN_COMMAND = 50


@dataclass
class _Tried:
    """A prompt, and what its latest wrong replies answered."""

    prompt: int
    replies: int
    wrong: int
    reference: str = ""
    answers: Counter[str] = field(default_factory=Counter)
    last_with: dict[str, int] = field(default_factory=dict)
    """For each answer, the last sample that gave it."""

    @property
    def answer(self) -> str:
        return max(self.answers, key=self.answers.__getitem__, default="")

    @property
    def agreeing(self) -> int:
        return self.answers[self.answer]

    @property
    def is_suspect(self) -> bool:
        has_majority = self.agreeing >= _FEWEST_AGREEING and self.agreeing > self.replies / 2
        return has_majority and self.replies - self.wrong <= _MOST_RIGHT * self.replies

    @property
    def split(self) -> tuple[int, ...]:
        """How often each wrong answer was given. A reply without an answer agrees with none."""
        return (*sorted(self.answers.values()), *[1] * (self.wrong - self.answers.total()))


def find_wrong_references(subject: Subject) -> Iterator[Finding]:
    facts = subject.facts
    latest = _latest_replies(facts)
    if not facts.correct[latest].any():  # Nothing shows that the reward reads the references.
        return
    by_task = _read_answers(subject, latest)
    tests = sum(map(len, by_task))
    doubted: list[tuple[_Tried, float]] = []
    unproven: list[_Tried] = []
    for prompts in by_task:
        suspects = _suspects(prompts)
        chances = _chances(prompts, suspects, tests)
        doubted += [(each, chances[each.prompt]) for each in suspects if each.prompt in chances]
        unproven += [each for each in suspects if each.agreeing == each.replies]
    doubted.sort(key=lambda pair: pair[1])
    # This is Simes's test, which several weak cases can pass together.
    p_value = min((adjusted(chance, tests / rank) for rank, (_, chance) in enumerate(doubted, 1)), default=1.0)
    if p_value <= LEVEL:
        listed_count = _discoveries(np.array([chance for _, chance in doubted]), tests, _FALSE_SHARE).sum()
        yield _finding(subject, [tried for tried, _ in doubted[:listed_count]], tests, p_value)
    elif unproven:
        names = listed([facts.prompt.names[each.prompt] for each in unproven])
        subject.notes.append(
            f"On {counted(len(unproven), 'prompt')}, all of the latest replies give one wrong answer: {names}. This "
            "policy is sure and wrong too often for that to count against the references."
        )


def _latest_replies(facts: Facts) -> Ints:
    """Returns the last finished and scored samples of each prompt."""
    samples = np.flatnonzero(facts.is_scored & ~facts.truncated)
    samples = samples[np.argsort(facts.prompt.codes[samples], kind="stable")]
    prompts = facts.prompt.codes[samples]
    from_end = np.searchsorted(prompts, prompts, side="right") - np.arange(len(samples))
    return np.sort(samples[from_end <= _LATEST])


def _read_answers(subject: Subject, latest: Ints) -> list[list[_Tried]]:
    """Returns each task's prompts. The wrong answers are read where few are right, and for some others to compare."""
    facts = subject.facts
    prompts = facts.prompt.codes[latest]
    replies = np.bincount(prompts)
    wrong = np.bincount(prompts, ~facts.correct[latest]).astype(int)
    is_hard = (replies - wrong <= _MOST_RIGHT * replies) & (wrong >= _FEWEST_AGREEING)
    codes, places = np.unique(prompts[::-1], return_index=True)
    recent_first = codes[np.argsort(places)]
    hard = recent_first[is_hard[recent_first]]
    others = recent_first[(~is_hard & (wrong > 1))[recent_first]]
    if len(hard) > _MOST_SUSPECTS_READ:
        subject.notes.append(
            f"Of the {len(hard):,} prompts that are mostly answered wrongly, the latest {_MOST_SUSPECTS_READ:,} were "
            "searched for a wrong reference."
        )
    is_read: Flags = np.isin(prompts, [*hard[:_MOST_SUSPECTS_READ], *others[:_MOST_OTHERS_READ]])
    is_read &= ~facts.correct[latest] & ~_is_code(subject)[latest]

    tried = {prompt: _Tried(prompt, int(replies[prompt]), int(wrong[prompt])) for prompt in codes.tolist()}
    for reply in subject.reader.read(latest[is_read]):
        if reply.reference and grader_for(reply.reference):
            own = tried[int(facts.prompt.codes[reply.sample])]
            own.reference = reply.reference
            if answer := final_answer(reply.text, reply.reference):
                own.answers[answer] += 1
                own.last_with[answer] = reply.sample
    by_task = defaultdict(list)
    for prompt, task in zip(codes.tolist(), facts.task.codes[latest[::-1][places]].tolist(), strict=True):
        by_task[task].append(tried[prompt])
    return list(by_task.values())


def _is_code(subject: Subject) -> Flags:
    environments = subject.facts.environment
    return np.array(["code" in subject.section(name).graders for name in environments.names])[environments.codes]


def _suspects(prompts: list[_Tried]) -> list[_Tried]:
    """Leaves out an answer that the policy gives to everything, and one that is the reference after all.

    If most prompts are suspects, the rest cannot show what is usual, and the references are not the likely fault.
    """
    suspects = [each for each in prompts if each.is_suspect]
    if len(suspects) > len(prompts) / 2:
        return []
    favourites = Counter(each.answer for each in prompts if each.agreeing > 1 and not each.is_suspect)
    everywhere = {answer for answer, count in favourites.items() if count > max(favourites.total() / 2, 2)}
    return [each for each in suspects if each.answer not in everywhere and not is_right(each.answer, each.reference)]


def _chances(prompts: list[_Tried], suspects: list[_Tried], tests: int) -> dict[int, float]:
    """Returns the suspects that stand out from all the other prompts, each with its chance.

    Wrong references would make agreement look usual, so the suspects are first left out of the comparison. Those that
    do not stand out then join it, until the rest all do.
    """
    while suspects:
        left_out = {each.prompt for each in suspects}
        usual = [each for each in prompts if each.prompt not in left_out]
        outcomes = ((each.replies, each.wrong) for each in usual)
        agreement = Agreement(outcomes, (each.split for each in usual if each.reference))
        chances = np.array([agreement.chance(each.replies, each.agreeing) for each in suspects])
        stands_out = _discoveries(chances, tests, _DOUBTFUL_SHARE)
        if stands_out.all():
            return {each.prompt: float(chance) for each, chance in zip(suspects, chances, strict=True)}
        suspects = [each for each, is_kept in zip(suspects, stands_out, strict=True) if is_kept]
    return {}


def _discoveries(chances: Floats, tests: int, false_share: float) -> Flags:
    """Applies the procedure of Benjamini and Hochberg."""
    ordered = np.sort(chances)
    passing = ordered[ordered <= false_share * np.arange(1, len(ordered) + 1) / tests]
    return chances <= float(passing.max(initial=-1))


def _finding(subject: Subject, doubted: list[_Tried], tests: int, p_value: float) -> Finding:
    facts = subject.facts
    ids = [facts.prompt.names[each.prompt] for each in doubted]
    cases = [
        f"on {name}, {each.agreeing} of {each.replies} say {quoted(each.answer)} and the reference is "
        f"{quoted(each.reference)}"
        for name, each in zip(ids[:_MOST_NAMED], doubted, strict=False)
    ]
    as_sql = ", ".join("'" + name.replace("'", "''") + "'" for name in ids[:_MOST_IN_COMMAND])
    listing = (
        "SELECT prompt_id, any_value(prompt) AS prompt, any_value(reference) AS reference, "
        f"arg_max(completion, step) AS reply FROM samples WHERE prompt_id IN ({as_sql}) GROUP BY prompt_id"
    )
    by_prompt = {
        name: {"reference": each.reference, "answer": each.answer, "agreeing": each.agreeing, "replies": each.replies}
        for name, each in zip(ids, doubted, strict=True)
    }
    return Finding(
        kind="wrong_reference",
        title=f"The reference may be wrong for {counted(len(doubted), 'prompt')}",
        text=(
            f"On {len(doubted):,} of {counted(tests, 'prompt')}, the latest replies agree on another answer than the "
            f"reference, far more than this policy's mistakes agree elsewhere: {'; '.join(cases)}. A wrong reference "
            "withholds the reward from right replies, and gives it to wrong ones."
        ),
        advice="Check these rows, and mend or remove them. An id is the dataset and the line in its file:",
        command=subject.command("query", listing),
        share=float(np.isin(facts.prompt.codes, [each.prompt for each in doubted]).mean()),
        p_value=p_value,
        evidence={"prompts": by_prompt},
        examples=subject.examples(("the agreed answer", each.last_with[each.answer]) for each in doubted[:_MOST_NAMED]),
        prompt_ids=ids,
    )
