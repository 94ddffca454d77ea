"""The sections that name the user's own code: rewards, tools and gates."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume, PathKind
from rl_core.errors import nearest

BUILT_IN_GRADERS = ("math", "multiple_choice", "dapo_math")


def require_plain_names(names: Iterable[str]) -> None:
    """These names become parts of recipe keys, metric names and file names."""
    for name in names:
        is_plain = re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII)
        require(is_plain, f"the name {name!r} must begin with a letter, and have at most 64 letters, digits, _ or -.")


def _require_location(target: str, graders: Iterable[str] = ()) -> None:
    choices = " or ".join(["file.py:name", "module:name", *graders])
    require(":" in target or target in graders, f"write {target} as {choices}.")


class Scoring(Section):
    """The processes that compute an environment's rewards."""

    num_workers: Annotated[PositiveInt, OnResume.SAME_RUN] = 2
    """The number of processes that score replies."""
    timeout_s: PositiveFloat = 30.0
    """The time limit for one call, in seconds. A slower call is killed, and its sample is `rollout_failed`."""


class UserCalls(Scoring):
    """How a function of the user's is called."""

    max_concurrent_calls: Annotated[PositiveInt, OnResume.SAME_RUN] = 256
    """The most calls of one `async` function that are in flight at once, over all of its processes."""


class PartWeight(Section):
    """How much one part of a reward counts."""

    weight: Annotated[float, OnReplay.MASKS_OR_ADVANTAGES] = 1.0
    """The part's factor in the reward."""


class RewardPart(PartWeight):
    """One of several rewards that are summed."""

    function: Annotated[str, PathKind.CODE]
    """The part's reward function, or `math`, `multiple_choice` or `dapo_math`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require_location(self.function, BUILT_IN_GRADERS)
        return self


class CustomEnv(UserCalls):
    """An environment that the user defines with one reward function, with several, or with a tool class."""

    function: Annotated[str | None, PathKind.CODE] = None
    """The reward function, as `file.py:name` or `module:name`. It may be written for Winnow, verl or TRL."""
    rewards: dict[str, RewardPart] = Field(default_factory=dict)
    """Several rewards by name, whose weighted sum is the reward."""
    correctness: str | None = None
    """The one of `rewards` that says whether a reply is correct. Null means those that state it, or else a guess."""
    correct_at: float | None = None
    """A function that does not say so itself calls a reply correct with this reward or more. Null means exactly 1."""
    tools: Annotated[str | None, PathKind.CODE] = None
    """The tool class, as `file.py:name` or `module:name`."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        for key in tree:
            require(key in cls.model_fields, f"unknown key {key}.{nearest(str(key), cls.model_fields)}")
        return tree

    @field_validator("rewards")
    @classmethod
    def _plain_names(cls, rewards: dict[str, RewardPart]) -> dict[str, RewardPart]:
        require_plain_names(rewards)
        return rewards

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in (self.function, self.rewards, self.tools) if kind]
        require(len(kinds) == 1, "give either `function`, `rewards` or `tools`.")
        if self.function:
            _require_location(self.function, BUILT_IN_GRADERS)
        if self.tools:
            _require_location(self.tools)
        if self.correctness:
            suggestion = nearest(self.correctness, self.rewards)
            require(self.correctness in self.rewards, f"correctness names none of `rewards`.{suggestion}")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        reason = "with tools"
        return self.unused_unless(not self.tools, reason, "num_workers", "max_concurrent_calls", "correct_at")


class CustomGate(UserCalls):
    """A gate that the user defines with a function."""

    function: Annotated[str, PathKind.CODE]
    """The function that measures a sample, as `file.py:name` or `module:name`."""
    threshold: float = 0.0
    """The gate fires if the function returns a number above this, or true."""
    enabled: bool = True
    """Mask the samples on which the gate fires. If false, it only measures."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require_location(self.function)
        return self
