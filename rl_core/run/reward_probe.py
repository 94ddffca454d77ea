"""Tries each environment's reward, so that a broken one is found before the run starts."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from rl_core.chat.marks import MARK
from rl_core.cluster.event_loop import EventLoop
from rl_core.config.environments import Env
from rl_core.config.secrets import scrub
from rl_core.data.prepare import Datasets
from rl_core.data.prompts import Prompt, PromptSet
from rl_core.envs.conversation import Outcome
from rl_core.envs.grading.references import reference_problem
from rl_core.envs.protocol import RolloutFailed, Scorer
from rl_core.envs.registry import Environments
from rl_core.errors import BadInput
from rl_core.samples.sample import MAX_REWARD

if TYPE_CHECKING:
    from rl_core.chat.template import Chat

HOW_TO_BE_CORRECT = "A correct reply has a reward of exactly 1, unless you set env.NAME.correct_at or return `correct`"
_MAY_PASS = ("outage", "timeout")
_ROWS_TRIED = 20
_LONGEST_ERROR = 500
_STAND_IN_ANSWER = "1"
"""The answer that is tried for a row without a reference."""


@dataclass(frozen=True)
class RewardProbe:
    """The first prompt of a dataset, and the reward that its environment gives the reference answer."""

    name: str
    split: str
    prompt: str
    references: list[str]
    """The answers that the prompt's row accepts, as they were read."""
    reward: float | None
    problem: str | None


@dataclass(frozen=True)
class _Trial:
    """What came of trying an environment's reward on one dataset."""

    reward: float | None = None
    problem: str | None = None
    broken: bool = False
    """The reward raised on every row, and neither an outage nor the form of the replies explains it."""


def unmatchable_references(datasets: Datasets, env: Env) -> Iterator[str]:
    """Says of each dataset in which a built-in grader can never match some reference where the first one is."""
    sources = {(report.split, report.name): report.source for report in datasets.reports}
    for split, prompts in by_split(datasets):
        for grader in env.sections[prompts.environment].graders:
            for line, reference in prompts.references():
                if problem := reference_problem(grader, reference):
                    yield f"{sources[split, prompts.task]}, line {line}: {problem}"
                    break


def probe_rewards(
    datasets: Datasets, environments: Environments, chat: "Chat | None", loop: EventLoop, *, resuming: bool
) -> list[RewardProbe]:
    """Returns a probe for each dataset. Raises `BadInput` if a reward is broken, or a Gym agent cannot be reached."""
    if environments.gym:
        for agent in datasets.agents:
            loop.run(partial(environments.gym.reach, agent))
    probes = []
    deciding_trials: dict[tuple[str, str | None], list[_Trial]] = {}
    trained_environments = {prompts.environment for prompts in datasets.train}
    for split, prompts in by_split(datasets):
        scorer = environments.by_name.get(prompts.environment)
        trial = loop.run(partial(_try_reward, scorer, prompts)) if isinstance(scorer, Scorer) else _Trial()
        first = prompts[0]
        text = _prompt_text(first, chat)
        probes.append(RewardProbe(prompts.task, split, text, first.accepted_answers, trial.reward, trial.problem))
        if split == "train" or prompts.environment not in trained_environments:
            deciding_trials.setdefault((prompts.environment, None), []).append(trial)
        elif not resuming:  # Its accuracy would be 0, whatever the model does.
            deciding_trials[prompts.environment, prompts.task] = [trial]
    for trials in deciding_trials.values():
        if all(trial.broken for trial in trials):
            raise BadInput(f"{trials[0].problem}. It must return a reward, also for a reply that it cannot read.")
    return probes


def by_split(datasets: Datasets) -> Iterator[tuple[str, PromptSet]]:
    for split, prompt_sets in (("train", datasets.train), ("validation", datasets.validation)):
        for prompts in prompt_sets:
            yield split, prompts


async def _try_reward(scorer: Scorer, prompts: PromptSet) -> _Trial:
    """Scores the first row's reference answer. If that raises, it tries other replies and other rows."""
    first = prompts[0]
    key = f"env.{prompts.environment}"
    try:
        outcome = await scorer.score_answer(first, first.answer or _STAND_IN_ANSWER)
    except RolloutFailed as error:
        rows = _rows_to_try(prompts)
        lasting = None if error.blame in _MAY_PASS else await _lasting_failure(scorer, rows)
        if lasting:
            where = f"every row of {prompts.task} that was tried ({len(rows)})"
            return _Trial(problem=f"{key} raises on {where}. On {first.id}: {_quote(lasting)}", broken=True)
        return _Trial(problem=f"{key} failed on the reference answer of {first.id}: {_quote(error)}")
    if first.answer is None:
        return _Trial()
    if not outcome.is_correct:
        outcome = await _best_outcome(scorer, first, outcome)
    reward = outcome.reward
    gives = f"{key} gives the reference answer of {first.id} a reward of {reward:g}"
    if outcome.is_correctness_guessed:
        guess = f"{key} counts a reply as correct if its first part is 1. Set {key}.correctness to choose the part"
        return _Trial(reward, guess)
    if outcome.is_correct:
        return _Trial(reward)
    if 0 < reward <= MAX_REWARD:
        return _Trial(reward, f"{gives}, which is not correct, so accuracy may stay 0. {HOW_TO_BE_CORRECT}")
    return _Trial(reward, gives)


async def grade_reference(scorer: Scorer, prompt: Prompt) -> Outcome | RolloutFailed:
    """Scores a row's reference in the usual forms, until one is correct. Failing that, a failure counts."""
    results: list[Outcome | RolloutFailed] = []
    for reply in _answer_forms(prompt.answer or _STAND_IN_ANSWER):
        try:
            outcome = await scorer.score_answer(prompt, reply)
        except RolloutFailed as error:
            if error.blame in _MAY_PASS:
                return error
            results.insert(0, error)
        else:
            if outcome.is_correct or prompt.answer is None:
                return outcome
            results.append(outcome)
    return results[0]


async def _best_outcome(scorer: Scorer, prompt: Prompt, bare: Outcome) -> Outcome:
    """Tries the reference answer in other forms, since a reward may want `#### 18` or a box. It stops at a failure."""
    best = bare
    with suppress(RolloutFailed):
        for reply in _answer_forms(prompt.answer or _STAND_IN_ANSWER)[1:]:
            outcome = await scorer.score_answer(prompt, reply)
            if outcome.is_correct:
                return outcome
            best = max(best, outcome, key=lambda each: each.reward)
    return best


def _rows_to_try(prompts: PromptSet) -> list[Prompt]:
    """Returns the first row, and others from all over the dataset. They are always the same."""
    others = random.Random(0).sample(range(1, len(prompts)), min(len(prompts), _ROWS_TRIED) - 1)
    return [prompts[index] for index in (0, *others)]


async def _lasting_failure(scorer: Scorer, rows: Sequence[Prompt]) -> RolloutFailed | None:
    """Returns the first row's failure if no row can get a reward, and otherwise None."""
    failures = []
    for prompt in rows:
        failure = await _failure_of_row(scorer, prompt)
        if failure is None:
            return None
        failures.append(failure)
    return failures[0]


async def _failure_of_row(scorer: Scorer, prompt: Prompt) -> RolloutFailed | None:
    """Returns why a row gets no reward. It is None if a reply gets one, or if one could later or in another form."""
    failures = []
    for reply in _plausible_replies(prompt):
        try:
            await scorer.score_answer(prompt, reply)
        except RolloutFailed as error:
            if error.blame in _MAY_PASS:
                return None
            failures.append(error)
        else:
            return None
    by_blame = {failure.blame: failure for failure in reversed(failures)}
    if certain := by_blame.get("code") or by_blame.get("denied"):
        return certain
    return None if "reply" in by_blame else failures[0]


def _plausible_replies(prompt: Prompt) -> list[str]:
    """Returns the answer in common forms, and the row's own texts, which often show the form that is wanted."""
    replies = [
        *_answer_forms(prompt.answer or _STAND_IN_ANSWER),
        "\n".join(message["content"] for message in prompt.messages),
        *(value for value in prompt.row.values() if isinstance(value, str)),
    ]
    texts = [MARK.sub("", reply) for reply in replies]  # No reply can hold an image.
    return [text for text in dict.fromkeys(texts) if text]


def _answer_forms(answer: str) -> list[str]:
    return [
        answer,
        f"Let me work it out.\n\nThe answer is \\boxed{{{answer}}}.",
        f"<think>\nLet me work it out.\n</think>\n<answer>{answer}</answer>",
        f"Let me work it out.\n#### {answer}",
        f"Final Answer: {answer}",
        f"```python\n{answer}\n```",
        json.dumps({"answer": answer}),
    ]


def _quote(error: RolloutFailed) -> str:
    return scrub(str(error))[:_LONGEST_ERROR].removesuffix(".")


def _prompt_text(prompt: Prompt, chat: "Chat | None") -> str:
    if not prompt.is_templated:
        return str(prompt.messages[0]["content"])
    if chat and prompt.messages:
        return chat.render(prompt.messages, prompt.tools)
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt.messages)
