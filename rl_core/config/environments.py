"""The `env` section. Each kind of environment has a section that says what it does."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rl_core.config.base import Section, require
from rl_core.config.data import Dataset
from rl_core.config.meaning import OnReplay, OnResume, PathKind
from rl_core.config.user_code import (
    BUILT_IN_GRADERS,
    Agent,
    PartWeight,
    RewardPart,
    Scoring,
    UserCalls,
    Verifiers,
    require_location,
    require_plain_names,
)
from rl_core.errors import nearest


class EnvSection(Section):
    """What the rest of Winnow may ask about an environment of any kind. The answers here are a single turn's."""

    @property
    def renders_prompts(self) -> bool:
        """Whether Winnow makes the prompt from the row. Otherwise an agent does, which gets the row as it is."""
        return True

    @property
    def calls_tools(self) -> bool:
        """Whether the tool calls in a reply are run."""
        return False

    @property
    def penalises_errors(self) -> bool:
        """Whether a reply that makes the environment's code fail loses to its peers, and is not masked."""
        return False

    @property
    def lists_all_parts(self) -> bool:
        """Whether `weights` has every part of the reward. Otherwise the results name parts of their own."""
        return True

    @property
    def weights(self) -> dict[str, float]:
        """The weights that the recipe gives the parts of the reward."""
        return {}

    @property
    def functions(self) -> dict[str, str]:
        """The reward functions, by the names of their parts. A lone one has the name ""."""
        return {}

    @property
    def graders(self) -> tuple[str, ...]:
        """The built-in graders among the functions."""
        return tuple(function for function in self.functions.values() if function in BUILT_IN_GRADERS)

    @property
    def missing_setting(self) -> str | None:
        """Says what must still be set before a rollout can run. Reading a stored run needs none of it."""
        return None


class WorkerEnv(Scoring, EnvSection):
    """An environment whose code runs in Winnow's own worker processes."""

    on_error: Annotated[Literal["penalise", "mask"], OnReplay.MASKS_OR_ADVANTAGES] = "penalise"
    """What becomes of a reply on which the code raises, crashes or times out. `penalise` gives it the lesser of 0 and
    its group's lowest reward. An outage always masks."""

    @property
    def penalises_errors(self) -> bool:
        return self.on_error == "penalise"


class MathScoring(WorkerEnv):
    """The built-in `math` environment."""

    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] = "hf_math_verify"
    """Under NeMo-RL's names: Winnow's own grader, which compares values, or DAPO's, which compares text."""

    @property
    def functions(self) -> dict[str, str]:
        return {"": "dapo_math" if self.math_verify_impl == "dapo_math_verify" else "math"}


class MultipleChoiceScoring(WorkerEnv):
    """The built-in `multiple_choice` environment."""

    @property
    def functions(self) -> dict[str, str]:
        return {"": "multiple_choice"}


class CodeScoring(WorkerEnv):
    """The built-in `code` environment, unless the recipe defines one of that name."""

    @property
    def functions(self) -> dict[str, str]:
        return {"": "code"}


class OpenEnv(Section):
    """How Winnow starts or reaches an OpenEnv server."""

    url: Annotated[str | None, OnResume.SAME_RUN] = None
    """The address of a server that is already running."""
    command: Annotated[list[str], PathKind.COMMAND] = Field(default_factory=list)
    """The program and arguments that start a server on 127.0.0.1. `{port}` stands for its port."""
    folder: Annotated[str | None, PathKind.ALWAYS] = None
    """The folder in which `command` runs. Null means the project's."""
    num_servers: Annotated[PositiveInt, OnResume.SAME_RUN] = 1
    """How many servers `command` starts. A server that allows one session runs one rollout at a time."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(bool(self.url) != bool(self.command), "give either url or command.")
        if self.url:
            require(self.url.startswith(("http://", "https://")), "url should begin with http:// or https://.")
        else:
            require(any("{port}" in each for each in self.command), "command needs `{port}` among its arguments.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.command, "without command", "folder", "num_servers")


class CustomEnv(UserCalls, WorkerEnv):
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
    agent: Agent | None = None
    """The agent that runs the rollouts. `function` or `rewards` then grade its answer."""
    verifiers: Verifiers | None = None
    """A verifiers environment, which runs the rollouts and rewards them."""
    stepped: Annotated[str | None, PathKind.CODE] = None
    """A class with `reset` and `step`, as `file.py:name` or `module:name`."""
    trl: Annotated[str | None, PathKind.CODE] = None
    """A class for TRL's `environment_factory`. `function` or `rewards` then name its `reward_funcs`, if it has any."""
    openenv: OpenEnv | None = None
    """An OpenEnv server. With this, `stepped` or `trl`, `on_error` is `mask` unless the recipe sets it."""

    @property
    def is_stepped(self) -> bool:
        return bool(self.stepped or self.trl or self.openenv)

    @property
    def named_rewards(self) -> dict[str, str]:
        """The reward functions by the names of their parts, also those that run in the process of TRL's class."""
        if self.function:
            return {"": self.function}
        return {name: part.function for name, part in self.rewards.items()}

    @property
    def renders_prompts(self) -> bool:
        return not (self.agent or self.verifiers)

    @property
    def calls_tools(self) -> bool:
        return bool(self.tools or self.agent or self.verifiers or self.is_stepped)

    @property
    def lists_all_parts(self) -> bool:
        return not (self.verifiers or self.trl)

    @property
    def weights(self) -> dict[str, float]:
        return {name: part.weight for name, part in self.rewards.items()}

    @property
    def functions(self) -> dict[str, str]:
        return {} if self.trl else self.named_rewards

    @model_validator(mode="before")
    @classmethod
    def _failed_episodes_mask(cls, tree: Any) -> Any:
        is_stepped = isinstance(tree, dict) and any(map(tree.get, ("stepped", "trl", "openenv")))
        return {"on_error": "mask"} | tree if is_stepped else tree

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
        rewards = [kind for kind in (self.function, self.rewards) if kind]
        others = [kind for kind in (self.tools, self.verifiers, self.stepped, self.trl, self.openenv) if kind]
        is_one = len(others) == 1 and len(rewards) <= 1 if self.trl else len(rewards + others) == 1
        require(is_one, "give either `function`, `rewards`, `tools`, `verifiers`, `stepped`, `trl` or `openenv`.")
        for location in filter(None, [self.stepped, self.trl, *(self.named_rewards.values() if self.trl else ())]):
            require_location(location)
        require(self.functions or not self.agent, "an agent needs `function` or `rewards` to grade its answer.")
        if self.function:
            require_location(self.function, BUILT_IN_GRADERS)
        if self.tools:
            require_location(self.tools)
        if self.correctness:
            suggestion = nearest(self.correctness, self.rewards)
            require(self.correctness in self.rewards, f"correctness names none of `rewards`.{suggestion}")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        for_functions = ("num_workers", "max_concurrent_calls", "correct_at")
        yield from self.unused_unless(not self.tools, "with tools", *for_functions)
        for_workers = (*for_functions, "timeout_s", "inherit_env", "on_error")
        yield from self.unused_unless(not self.verifiers, "with verifiers", *for_workers)
        reason = "in a stepped environment"
        yield from self.unused_unless(not self.is_stepped, reason, "num_workers", "max_concurrent_calls")


class NemoGym(EnvSection):
    """How Winnow starts or reaches NeMo Gym's servers."""

    agents: dict[str, str] = Field(default_factory=dict)
    """Gym agents that are already running, as `{name: url}`."""
    config_paths: Annotated[list[str], PathKind.IF_FOUND] = Field(default_factory=list)
    """Gym configuration files whose servers Winnow starts. Each is a local path, or one inside the Gym package."""
    python: Annotated[str | None, OnResume.SAME_RUN, PathKind.IF_FOUND] = None
    """The Python interpreter that has Gym installed."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Settings that are merged over Gym's configuration files."""
    host: Annotated[str, OnResume.SAME_RUN] = "127.0.0.1"
    """The address at which Winnow serves the policy to Gym."""
    port: Annotated[int, OnResume.SAME_RUN] = Field(0, ge=0, le=65535)
    """The port at which Winnow serves the policy. 0 takes a free port. Agents that already run need a fixed one."""
    token: Annotated[str | None, OnResume.SAME_RUN] = None
    """The `policy_api_key` that Gym's servers must send. `agents` needs it. With `config_paths`, null makes one."""
    timeout_s: PositiveFloat = 1800.0
    """The time limit for one Gym rollout, in seconds."""
    rewards: dict[str, PartWeight] = Field(default_factory=dict)
    """Weights for Gym's `reward_components`. With any, their weighted sum takes the place of Gym's own `reward`."""

    @property
    def renders_prompts(self) -> bool:
        return False

    @property
    def calls_tools(self) -> bool:
        return True

    @property
    def lists_all_parts(self) -> bool:
        return False

    @property
    def weights(self) -> dict[str, float]:
        return {name: part.weight for name, part in self.rewards.items()}

    @property
    def missing_setting(self) -> str | None:
        if not (self.agents or self.config_paths):
            return "env_name: nemo_gym needs env.nemo_gym.agents or env.nemo_gym.config_paths."
        if self.agents and not self.token:
            return "env.nemo_gym.agents needs env.nemo_gym.token, which is these agents' policy_api_key."
        return None

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(not (self.agents and self.config_paths), "give either agents or config_paths.")
        require(self.python or not self.config_paths, "config_paths needs `python`, the interpreter that has Gym.")
        require(self.port or not self.agents, "set `port` to the one at which these agents expect the policy.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.config_paths, "without config_paths", "python", "overrides")


class Env(Section):
    """The built-in environments. Any further key defines an environment of the user's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, CustomEnv] = Field(init=False)

    should_mask_flagged_samples: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = True
    """Turn on the `env_flag` gate, which masks samples for which the environment set `mask_sample`."""
    math: MathScoring = MathScoring()
    multiple_choice: MultipleChoiceScoring = MultipleChoiceScoring()
    """The settings of the built-in `multiple_choice` reward."""
    nemo_gym: NemoGym = NemoGym()

    @property
    def custom(self) -> dict[str, CustomEnv]:
        """The user's own environments, by name."""
        return self.__pydantic_extra__

    @property
    def sections(self) -> dict[str, EnvSection]:
        """All environments, built-in and custom, by name."""
        built_in: dict[str, EnvSection]
        built_in = {"math": self.math, "multiple_choice": self.multiple_choice, "nemo_gym": self.nemo_gym}
        return built_in | {"code": CodeScoring()} | self.custom

    def name_for(self, dataset: Dataset) -> str:
        """Returns the name of the environment that a dataset uses."""
        if dataset.env_name:
            return dataset.env_name
        if len(self.custom) == 1:
            return next(iter(self.custom))
        return "math"

    def weights(self, name: str | None) -> dict[str, float]:
        """Returns the weights of an environment's parts. A stored sample may name no environment, or a removed one."""
        section = self.sections.get(name or "")
        return section.weights if section else {}

    @field_validator("should_mask_flagged_samples", mode="before")
    @classmethod
    def _null_means_on(cls, value: Any) -> Any:
        return True if value is None else value

    @model_validator(mode="before")
    @classmethod
    def _settings_of_code(cls, tree: Any) -> Any:
        """`code` is no field, because recipes have environments of their own under that name."""
        code = tree.get("code") if isinstance(tree, dict) else None
        if isinstance(code, dict) and code.keys() <= CodeScoring.model_fields.keys():
            return tree | {"code": code | {"function": "code"}}
        return tree

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        for key, value in tree.items():
            known = key in cls.model_fields or isinstance(value, dict)
            require(known, f"unknown key env.{key}.{nearest(str(key), cls.model_fields)}")
        return tree
