"""The sections that name the user's own code: the parts of a reward, gates, and how they are called."""

import re
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume, PathKind

BUILT_IN_GRADERS = ("math", "multiple_choice", "dapo_math", "code")


def require_plain_names(names: Iterable[str]) -> None:
    """These names become parts of recipe keys, metric names and file names."""
    for name in names:
        is_plain = re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII)
        require(is_plain, f"the name {name!r} must begin with a letter, and have at most 64 letters, digits, _ or -.")


def require_location(target: str, graders: Iterable[str] = ()) -> None:
    choices = " or ".join(["file.py:name", "module:name", *graders])
    require(":" in target or target in graders, f"write {target} as {choices}.")


class Scoring(Section):
    """The processes that compute an environment's rewards."""

    num_workers: Annotated[PositiveInt, OnResume.SAME_RUN] = 2
    """The number of processes that score replies."""
    timeout_s: PositiveFloat = 30.0
    """The time limit for one call, in seconds. A slower call is killed, and counts as an error."""


class UserCalls(Scoring):
    """How a function of the user's is called."""

    max_concurrent_calls: Annotated[PositiveInt, OnResume.SAME_RUN] = 256
    """The most calls of one `async` function that are in flight at once, over all of its processes."""
    inherit_env: Annotated[list[str], OnResume.SAME_RUN] = Field(default_factory=list)
    """Variables with credentials for MLflow or Prefect that this code may see. It gets no other such variable."""


class PartWeight(Section):
    """How much one part of a reward counts."""

    weight: Annotated[float, OnReplay.MASKS_OR_ADVANTAGES] = 1.0
    """The part's factor in the reward."""


class RewardPart(PartWeight):
    """One of several rewards that are summed."""

    function: Annotated[str, PathKind.CODE]
    """The part's reward function, or `math`, `multiple_choice`, `dapo_math` or `code`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_location(self.function, BUILT_IN_GRADERS)
        return self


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
        require_location(self.function)
        return self
