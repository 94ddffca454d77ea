"""Runs rollouts of one turn, and scores them with one reward function or several."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rl_core.algorithm.rewards import weighted_sum
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.forms import Answer, Form, trl_arguments, verl_arguments, verl_batch_arguments
from rl_core.envs.protocol import RolloutFailed
from rl_core.envs.workers.calls import FunctionCalls
from rl_core.system.concurrency import gather

NAMED_FOR_CORRECTNESS = re.compile(r"(^|[_-])(acc|accuracy|correct|correctness)($|[_-])", re.IGNORECASE)


@dataclass(frozen=True)
class Score:
    """What one reward function says about one reply."""

    reward: float | None
    """It is None if the function does not apply to the reply."""
    flagged: bool = False
    correct: bool | None = None
    info: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RewardFunction:
    calls: FunctionCalls
    form: Form
    is_built_in: bool
    is_part: bool
    rules_version: int

    @property
    def takes_groups(self) -> bool:
        return self.form in ("trl", "verl_batch")

    async def score(self, answers: Sequence[Answer], prompt: Prompt) -> list[Score | RolloutFailed]:
        """Scores a group's replies. If one call for all of them fails, each is tried alone."""
        if not self.takes_groups:
            return await gather(self._score_one(answer, prompt) for answer in answers)
        arguments = trl_arguments(answers, prompt) if self.form == "trl" else verl_batch_arguments(answers, prompt)
        try:
            results = await self._call(answers, do=f"score_as_{self.form}", arguments=arguments)
        except RolloutFailed as error:
            if len(set(map(id, answers))) == 1:
                return [error] * len(answers)
            return [score for (score,) in await gather(self.score([answer], prompt) for answer in answers)]
        return [Score(**result) for result in results]

    async def _score_one(self, answer: Answer, prompt: Prompt) -> Score | RolloutFailed:
        request: dict[str, Any]
        if self.is_built_in:
            request = {"do": "score", "completion": answer.graded, "row": {"expected_answer": prompt.accepted_answers}}
        elif self.form == "verl":
            request = {"do": "score_as_verl", "arguments": verl_arguments(answer, prompt)}
        else:
            request = {"do": "score", "completion": answer.text, "row": prompt.row}
        try:
            score = Score(**await self._call([answer], **request))
        except RolloutFailed as error:
            return error
        return replace(score, correct=score.reward == 1) if self.is_built_in else score

    async def _call(self, answers: Sequence[Answer], **request: Any) -> Any:
        request.setdefault("completion", answers[0].plain)  # An error that quotes it is the reply's fault.
        read_as = "winnow" if self.rules_version == 1 else self.form
        return await self.calls.call(**request, samples=len(answers), read_as=read_as, is_part=self.is_part)


@dataclass(frozen=True)
class FunctionEnvironment:
    """Scores single replies. A lone function has the name "", and its reward has no parts."""

    functions: Mapping[str, RewardFunction]
    weights: Mapping[str, float]
    correctness: str | None
    correct_at: float | None
    group_size: int

    async def roll_out_group(self, conversations: Sequence[Conversation]) -> list[Outcome]:
        answers = await gather(map(self._answer, conversations))
        results = await self.score(answers, conversations[0].prompt)
        return [result.outcome() if isinstance(result, RolloutFailed) else result for result in results]

    async def score_answer(self, prompt: Prompt, answer: str) -> Outcome:
        """A function that takes groups gets a whole group of this answer, because it may rely on a group's size."""
        is_batched = any(function.takes_groups for function in self.functions.values())
        given = Answer(answer, graded=f"Answer: \\boxed{{{answer}}}", plain=answer, token_ids=list(answer.encode()))
        result, *_ = await self.score([given] * (self.group_size if is_batched else 1), prompt)
        if isinstance(result, RolloutFailed):
            raise result
        return result

    async def _answer(self, conversation: Conversation) -> Answer:
        reply = await conversation.reply()
        turn = conversation.turns[-1]
        ids = conversation.token_ids[turn.start : turn.end]
        plain = ""
        if any(function.form != "winnow" for function in self.functions.values()):
            plain = str(conversation.sampler.chat.tokenizer.decode(ids, skip_special_tokens=True))
        return Answer(reply.text, reply.graded, plain, ids, conversation.sampler.state_at(turn.weight_version))

    async def score(self, answers: Sequence[Answer], prompt: Prompt) -> list[Outcome | RolloutFailed]:
        by_function = await gather(function.score(answers, prompt) for function in self.functions.values())
        by_answer = zip(*by_function, strict=True)
        return [self.combine(dict(zip(self.functions, results, strict=True))) for results in by_answer]

    def combine(self, results: Mapping[str, Score | RolloutFailed]) -> Outcome | RolloutFailed:
        errors = {name: result for name, result in results.items() if isinstance(result, RolloutFailed)}
        if errors:  # An outage of one part does not excuse a reply on which another part fails.
            name = min(errors, key=lambda name: errors[name].is_outage)
            error = errors[name]
            return type(error)(f"{name}: {error}", error.blame) if name else error
        scores = {name: result for name, result in results.items() if isinstance(result, Score)}
        if all(score.reward is None for score in scores.values()):
            return RolloutFailed("no reward applies to this sample: every function returned None", "reply")
        parts = {name: score.reward for name, score in scores.items()}
        reward = weighted_sum(parts, self.weights)
        flagged = any(score.flagged for score in scores.values())
        if "" in scores:
            stated = scores[""].correct if self.correct_at is None else self._is_correct(scores[""])
            return Outcome(reward, flagged, correct=stated, info=scores[""].info)
        info = {f"{name}/{key}": value for name, score in scores.items() for key, value in score.info.items()}
        deciding, is_guess = self._deciding_scores(scores)
        verdicts = [self._is_correct(score) for score in deciding if score.reward is not None]
        correct = bool(verdicts) and all(verdicts)
        return Outcome(reward, flagged, correct=correct, parts=parts, info=info, is_correctness_guessed=is_guess)

    def _deciding_scores(self, scores: Mapping[str, Score]) -> tuple[list[Score], bool]:
        """Returns the parts that say whether a reply is correct, and whether that choice is only a guess."""
        if self.correctness:
            return [scores[self.correctness]], False
        stating = [score for score in scores.values() if score.correct is not None]
        named = [score for name, score in scores.items() if NAMED_FOR_CORRECTNESS.search(name)]
        if stating or named:
            return stating or named, False
        applying = [score for score in scores.values() if score.reward is not None]
        return applying[:1], len(applying) > 1

    def _is_correct(self, score: Score) -> bool:
        if score.correct is not None:
            return score.correct
        if self.correct_at is None or score.reward is None:
            return score.reward == 1
        return score.reward >= self.correct_at
