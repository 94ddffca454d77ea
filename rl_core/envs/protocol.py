"""Defines what every environment must provide."""

from typing import Protocol, runtime_checkable

from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.failures import Blame


class RolloutFailed(Exception):
    """One rollout failed. Its sample is masked as `rollout_failed`, with this message as the cause."""

    def __init__(self, message: str, blame: Blame = "unknown") -> None:
        super().__init__(message)
        self.blame = blame


class Environment(Protocol):
    """An environment runs rollouts and gives them their rewards."""

    async def roll_out(self, conversation: Conversation) -> Outcome:
        """Runs a conversation to its end, and scores it."""


@runtime_checkable
class Scorer(Protocol):
    """An environment that can score a reply without a rollout. The preflight tries these."""

    async def score_answer(self, prompt: Prompt, answer: str) -> float:
        """Returns the reward of a reply that gives this answer."""
