"""Defines what every environment must provide."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from rl_core.config.secrets import scrub
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.workers.failures import Blame

_LONGEST_CAUSE = 2000


class RolloutFailed(Exception):
    """One rollout failed. Its sample is masked as `rollout_failed`, with this message as the cause."""

    def __init__(self, message: str, blame: Blame = "unknown") -> None:
        super().__init__(message)
        self.blame = blame


def clean_cause(cause: str) -> str:
    """Returns the cause of a failure as the ledger may keep it: short, without credentials, and as valid text."""
    return scrub(cause)[:_LONGEST_CAUSE].encode(errors="replace").decode()


class SingleEnvironment(Protocol):
    """An environment that runs each rollout by itself."""

    async def roll_out(self, conversation: Conversation) -> Outcome:
        """Runs a conversation to its end, and scores it."""


@runtime_checkable
class GroupEnvironment(Protocol):
    """An environment that scores the replies to one prompt together."""

    async def roll_out_group(self, conversations: Sequence[Conversation]) -> list[Outcome]:
        """Runs the conversations to their ends, and scores them. A rollout that fails has that in its outcome."""


type Environment = SingleEnvironment | GroupEnvironment


@runtime_checkable
class Scorer(Protocol):
    """An environment that can score a reply without a rollout. The preflight tries these."""

    async def score_answer(self, prompt: Prompt, answer: str) -> Outcome:
        """Returns the outcome of a reply that gives this answer."""
