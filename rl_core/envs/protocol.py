"""The environment's seam."""

from typing import Protocol

from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome


class RolloutFailed(Exception):
    """Costs one sample, which is masked as `rollout_failed` with this message as its cause."""


class Environment(Protocol):
    async def roll_out(self, conversation: Conversation) -> Outcome: ...

    async def score_reference_answer(self, prompt: Prompt) -> float | None:
        """For the preflight: the reward of the prompt's reference answer, or None if there is no way to tell."""
