"""Defines what every environment must provide."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from rl_core.config.secrets import Secrets, known_secrets, redact, scrub
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.workers.failures import Blame, Doubt, is_quoted

_LONGEST_CAUSE = 2000


class RolloutFailed(Exception):
    """One rollout has no reward, with this message as the cause. Its sample is masked as `rollout_failed`."""

    def __init__(self, message: str, blame: Blame = "unknown", doubt: Doubt | None = None) -> None:
        super().__init__(message)
        self.blame = blame
        self.doubt = doubt

    @property
    def is_outage(self) -> bool:
        """A service gave no result, whatever the reply was."""
        return self.blame in ("outage", "denied")

    def outcome(self) -> Outcome:
        return Outcome(failure=str(self), had_outage=self.is_outage)


class CodeFailed(RolloutFailed):
    """The user's code raised, crashed or timed out. Unless an outage explains that, the reply may be penalised."""

    def outcome(self) -> Outcome:
        return replace(super().outcome(), is_reward_error=not self.is_outage)


@contextmanager
def discounting_replies(conversation: Conversation) -> Iterator[None]:
    """Keeps a failure from counting as an outage because of words that it quotes from any of the rollout's replies."""
    try:
        yield
    except RolloutFailed as error:
        if error.is_outage and error.doubt:
            replies = conversation.all_replies()
            if all(is_quoted(words, replies) for words in error.doubt.words):
                error.blame = error.doubt.otherwise
        raise


def clean_cause(cause: str) -> str:
    """Returns the cause of a failure as the ledger may keep it: short, without credentials, and as valid text."""
    return scrub(cause)[:_LONGEST_CAUSE].encode(errors="replace").decode()


def clean_outcomes(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Returns outcomes as the ledger may keep them. Whatever the user's code has put into them becomes valid text."""
    if not any(outcome.failure or outcome.info or outcome.parts for outcome in outcomes):
        return list(outcomes)
    secrets = known_secrets()
    return [
        replace(
            outcome,
            failure=outcome.failure and clean_cause(outcome.failure),
            parts=_with_clean_keys(outcome.parts, secrets),
            info=_with_clean_keys(redact(outcome.info, secrets=secrets, spare_words=True), secrets),
        )
        for outcome in outcomes
    ]


def _with_clean_keys(value: Any, secrets: Secrets) -> Any:
    if isinstance(value, list):
        return [_with_clean_keys(item, secrets) for item in value]
    if not isinstance(value, Mapping):
        return value
    keys = [scrub(key, secrets).encode(errors="backslashreplace").decode() for key in value]
    return {key: _with_clean_keys(item, secrets) for key, item in zip(keys, value.values(), strict=True)}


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
