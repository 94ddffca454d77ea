"""Defines what every environment must provide."""

from typing import Protocol

from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome


class RolloutFailed(Exception):
    """One rollout failed. Its sample is masked as `rollout_failed`, with this message as the cause."""


class Environment(Protocol):
    """An environment runs rollouts and gives them their rewards."""

    async def roll_out(self, conversation: Conversation) -> Outcome:
        """Runs a conversation to its end, and scores it."""

    async def score_reference_answer(self, prompt: Prompt) -> float | None:
        """Returns the reward of the prompt's reference answer for the preflight, or None if there is no way to tell."""
