"""The sections that name the user's own code: the parts of a reward, gates, agents, and how they are called."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Self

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
    """The number of processes that run this code."""
    timeout_s: PositiveFloat = 30.0
    """The time limit for one call, in seconds. A slower call is killed, and counts as an error."""


class UserCalls(Scoring):
    """How a function of the user's is called."""

    max_concurrent_calls: Annotated[PositiveInt, OnResume.SAME_RUN] = 256
    """The most calls of one `async` function that are in flight at once, over all of its processes."""
    inherit_env: Annotated[list[str], OnResume.SAME_RUN] = Field(default_factory=list)
    """Variables with credentials for MLflow, W&B or Prefect that this code may see. It gets no other such one."""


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


class AgentProcess(Section):
    """How the process of an agent runs."""

    folder: Annotated[str | None, OnResume.SAME_RUN, PathKind.RECIPE_FOLDER] = None
    """The working folder. Null means the folder of the recipe that names the agent."""
    inherit_env: Annotated[list[str], OnResume.SAME_RUN] = Field(default_factory=list)
    """The environment variables that it gets, besides `PATH`, `HOME` and a few such."""
    timeout_s: PositiveFloat = 1800.0
    """The time limit for one rollout, in seconds. A slower rollout is ended, and masked."""


class Agent(AgentProcess):
    """A program or a function that runs each rollout, and calls the policy over HTTP."""

    command: Annotated[list[str], PathKind.COMMAND] = Field(default_factory=list)
    """The program and its arguments. It reads the row as JSON on standard input, and prints its answer."""
    function: Annotated[str | None, PathKind.CODE] = None
    """The function, as `file.py:name` or `module:name`. It takes the row, and returns its answer."""
    shown_columns: list[str] = Field(default_factory=list)
    """Columns that the agent gets although they would be withheld as the reference answer."""
    max_concurrent: Annotated[PositiveInt | None, OnResume.SAME_RUN] = None
    """The most rollouts that run at once. Null means 64 for a command, and otherwise `grpo.max_concurrent_rollouts`."""
    num_workers: Annotated[PositiveInt, OnResume.SAME_RUN] = 2
    """The number of processes that share the rollouts of an `async` function. Any other agent has one for each."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        require(bool(self.command) != bool(self.function), "give either `command` or `function`.")
        if self.function:
            require_location(self.function)
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.function, "with a command", "num_workers")


class Verifiers(AgentProcess):
    """An environment of the verifiers library, which runs in a Python environment of its own."""

    python: Annotated[str, OnResume.SAME_RUN, PathKind.IF_FOUND]
    """The Python interpreter that has verifiers installed."""
    taskset: str
    """The taskset's id: a module that is installed there, or that is in the working folder."""
    tasks_file: Annotated[str, OnResume.SAME_RUN, PathKind.ALWAYS]
    """Winnow writes a row for each task to this file. Give it, or a part of it, as a dataset's `data_path`."""
    max_tasks: PositiveInt | None = None
    """Only this many of the first tasks are used. An infinite taskset needs it."""
    config: dict[str, Any] = Field(default_factory=dict)
    """verifiers' own `env` settings, such as `taskset` and `agent`."""


class CustomGate(UserCalls):
    """A gate that the user defines with a function."""

    timeout_s: PositiveFloat = 30.0
    """The time limit for one call, in seconds. A slower call is killed, and fails its sample if the gate is enabled."""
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
