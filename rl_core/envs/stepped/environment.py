"""Runs a rollout as an episode: the first observation, and then a step for each reply."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from rl_core.chat.messages import PREFILL, Message, Reply
from rl_core.config.secrets import hide_known
from rl_core.data.cells import as_text
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import ContextOverflow, Conversation, Outcome, derive_seed
from rl_core.envs.protocol import RolloutFailed, discounting_replies

_SEEDS = 2**31
"""Every library takes a seed below this."""


class Episode(Protocol):
    """One rollout's own instance of an environment. Any method may raise `RolloutFailed`."""

    async def reset(self, prompt: Prompt, seed: int) -> str:
        """Begins the episode, and returns the text that is added to the prompt's last message."""

    async def step(self, reply: Reply) -> list[Message]:
        """Acts on a reply, and returns what the model sees next. The episode is over if that is nothing."""

    async def finish(self, conversation: Conversation | None) -> Outcome:
        """Scores the episode. The preflight has no conversation."""


@dataclass(frozen=True)
class SteppedEnvironment:
    open_episode: Callable[[], AbstractAsyncContextManager[Episode]]
    max_turns: int
    seed: int
    correct_at: float | None

    async def roll_out(self, conversation: Conversation) -> Outcome:
        """The rollouts of a group get the same seed, because their rewards are compared with each other."""
        seed = derive_seed(self.seed, conversation.sampler.is_for_training, conversation.affinity)
        async with self.open_episode() as episode:
            _add_to_prompt(conversation, await _reset(episode, conversation.prompt, seed))
            with discounting_replies(conversation), suppress(ContextOverflow):
                for turn in range(1, self.max_turns + 1):
                    reply = await conversation.reply()
                    seen = [] if conversation.truncated else await episode.step(reply)
                    if not seen or turn == self.max_turns:
                        break
                    conversation.observe([each | {"content": hide_known(each["content"])} for each in seen])
            with discounting_replies(conversation):
                return self._with_verdict(await episode.finish(conversation))

    async def score_answer(self, prompt: Prompt, answer: str) -> Outcome:
        """Plays an episode in which this answer is the only reply."""
        async with self.open_episode() as episode:
            await _reset(episode, prompt, self.seed)
            try:
                await episode.step(Reply(answer, answer, answer, (), False, False))
                return self._with_verdict(await episode.finish(None))
            except RolloutFailed as error:
                if error.blame == "unknown":  # A real reply may be an action that the environment can take.
                    error.blame = "reply"
                raise

    def _with_verdict(self, outcome: Outcome) -> Outcome:
        if outcome.correct is not None or self.correct_at is None:
            return outcome
        return replace(outcome, correct=outcome.reward >= self.correct_at)


def as_paragraph(observation: str) -> str:
    return f"\n\n{observation}" if observation else ""


def user_turn(observation: str) -> list[Message]:
    return [{"role": "user", "content": observation}]


async def _reset(episode: Episode, prompt: Prompt, seed: int) -> str:
    try:
        return await episode.reset(prompt, seed % _SEEDS)
    except RolloutFailed as error:  # There is no reply yet that could be penalised.
        raise RolloutFailed(f"reset: {error}", error.blame) from None


def with_seed(row: dict[str, Any], default: int) -> dict[str, Any]:
    """Returns the arguments of a reset: the row's columns, among which `seed` is an integer."""
    text = as_text(row.get("seed")).strip().removesuffix(".0")
    if text and not text.isdecimal():
        raise RolloutFailed(f"the row's seed should be a whole number, not {text!r:.40}", "code")
    return row | {"seed": int(text) if text else default}


def _add_to_prompt(conversation: Conversation, observation: str) -> None:
    if not observation:
        return
    messages = conversation.prompt.messages
    if messages[-1].get(PREFILL):
        raise RolloutFailed("a prompt that begins the reply cannot be followed by the first observation")
    last = messages[-1] | {"content": messages[-1]["content"] + hide_known(observation)}
    try:
        conversation.restart([*messages[:-1], last], conversation.prompt.tools)
    except ContextOverflow:
        conversation.restart(messages, conversation.prompt.tools)
        raise RolloutFailed("the first observation leaves no room in the context") from None
