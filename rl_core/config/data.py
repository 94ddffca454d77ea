"""The `data` and `env` sections."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rl_core.config.base import Section, require
from rl_core.config.known_datasets import KNOWN_DATASETS
from rl_core.config.meaning import OnlyUnder, OnReplay, OnResume, PathKind
from rl_core.config.user_code import BUILT_IN_GRADERS, CustomEnv, PartWeight, Scoring
from rl_core.errors import nearest

# These keys decide the order of the training rows, and a checkpoint holds a position in that order.
_FIXED_FOR_TRAINING = OnlyUnder("data.train", OnResume.FIXED)


class DatasetOptions(Section):
    """The keys that `data.default` may set for every dataset."""

    env_name: str | None = None
    """The environment for this dataset. Null means the recipe's own if it defines exactly one, and otherwise `math`."""
    agent: str | None = None
    """The NeMo Gym agent for rows that have no `agent_ref`."""
    input_key: str | None = None
    """The column that holds the prompt. Set it if the column does not have one of the usual names."""
    output_key: str | None = None
    """The column that holds the reference answer. Set it if the column does not have one of the usual names."""
    prefill: bool | None = None
    """Have the model continue a chat's last assistant turn. Null does so if the row has a reference of its own and
    the turn gives no answer."""
    prompt_file: Annotated[str | None, PathKind.ALWAYS] = None
    """A file with a template for the last user message. `{}` stands for that message, and `{column}` for a column."""
    system_prompt_file: Annotated[str | None, PathKind.ALWAYS] = None
    """A file with the system prompt for rows that have none."""
    repeat: Annotated[PositiveInt, _FIXED_FOR_TRAINING] = 1
    """How many times each row counts in an epoch."""
    split_validation_size: Annotated[NonNegativeFloat, _FIXED_FOR_TRAINING] = 0.0
    """The rows to hold out for validation: a fraction if below 1, and otherwise a count."""
    seed: Annotated[NonNegativeInt, _FIXED_FOR_TRAINING] = 42
    """The seed that chooses the rows held out for validation."""
    weight: Annotated[PositiveFloat | None, _FIXED_FOR_TRAINING] = None
    """This dataset's share of a step, relative to the other datasets' weights. Without weights, rows are pooled."""

    @field_validator("split_validation_size")
    @classmethod
    def _fraction_or_count(cls, size: float) -> float:
        require(size < 1 or size == int(size), "give a fraction below 1 or a whole number of rows.")
        return size


class Dataset(DatasetOptions):
    """One training or validation set."""

    # A resumed run compares the file's content, so the file may move.
    data_path: Annotated[str | None, OnResume.SAME_RUN, PathKind.ALWAYS] = None
    """A JSON Lines, JSON, Parquet or CSV file, or a Hugging Face dataset's folder."""
    dataset_name: str | None = None
    """A dataset on the Hugging Face hub, or one that is built in, such as `DeepScaler`."""
    # A resumed run compares the rows' content, so it may name the commit that it started with.
    revision: Annotated[str | None, OnResume.SAME_RUN] = None
    """The branch, tag or commit of a dataset on the hub. Null means `main`."""
    subset: str | None = None
    """The configuration of a Hugging Face dataset."""
    split: str | None = None
    """The split of a Hugging Face dataset. Null means `train`."""
    task_name: str | None = None
    """The dataset's name in metrics and in the ledger. Null means the file's name."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        is_local_copy = self.data_path and self.dataset_name in KNOWN_DATASETS
        require(
            is_local_copy or bool(self.data_path) != bool(self.dataset_name), "give either data_path or dataset_name."
        )
        require(self.dataset_name or not self.revision, "only a dataset_name has a revision.")
        return self


class Data(Section):
    """The training and validation sets."""

    train: Annotated[list[Dataset], PathKind.ALWAYS] = Field(min_length=1)
    """The training data: one dataset or a list of them. A plain string is a `data_path`."""
    validation: Annotated[list[Dataset], PathKind.ALWAYS] = Field(default_factory=list)
    """The datasets that the model is measured on, and never trained on."""
    default: DatasetOptions = DatasetOptions()
    """Values for the keys that a dataset leaves out."""
    shuffle: Annotated[bool, OnResume.FIXED] = True
    """Take the training rows in a new order on each pass through them."""
    max_input_seq_length: PositiveInt | None = None
    """Prompts of this many tokens or more are left out. Null means the context length."""

    @property
    def has_validation(self) -> bool:
        return bool(self.validation) or any(dataset.split_validation_size for dataset in self.train)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_default(cls, tree: Any) -> Any:
        """Turns each split into a list of datasets, and fills the keys that they leave out from `default`."""
        if not isinstance(tree, dict):
            return tree
        defaults = {}
        if isinstance(tree.get("default"), dict):
            defaults = {key: value for key, value in tree["default"].items() if key in DatasetOptions.model_fields}
        filled = dict(tree)
        for split in ("train", "validation"):
            if split in tree:
                filled[split] = [_with_defaults(entry, defaults, split) for entry in _as_list(tree[split])]
        return filled

    @model_validator(mode="after")
    def _check(self) -> Self:
        has_weight = [dataset.weight is not None for dataset in self.train]
        require(all(has_weight) or not any(has_weight), "give every training dataset a weight, or none.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        for number, dataset in enumerate(self.validation):
            for key in dataset.changed("weight", "split_validation_size"):
                if getattr(dataset, key) != getattr(self.default, key):
                    yield f"validation.{number}.{key}", "on a validation set"
        if len(self.train) == 1 and self.train[0].weight:
            yield "train.0.weight", "on the only dataset"


def _as_list(datasets: Any) -> list[Any]:
    if isinstance(datasets, list):
        return datasets
    return [datasets] if datasets else []


def _with_defaults(entry: Any, defaults: dict[str, Any], split: str) -> Any:
    if isinstance(entry, str):
        return defaults | {"data_path": entry}
    if isinstance(entry, dict):
        filled = defaults | entry
        known = KNOWN_DATASETS.get(str(entry.get("dataset_name")))
        if known and split == "train" and "split_validation_size" not in entry:
            filled["split_validation_size"] = defaults.get("split_validation_size") or known.held_out
        return filled
    return entry  # Validation will refuse it.


class MathScoring(Scoring):
    """The built-in `math` environment."""

    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] = "hf_math_verify"
    """Under NeMo-RL's names: Winnow's own grader, which compares values, or DAPO's, which compares text."""


class NemoGym(Section):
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
    """The `policy_api_key` that Gym's servers must send. Null makes a random one, or takes that of running agents."""
    timeout_s: PositiveFloat = 1800.0
    """The time limit for one Gym rollout, in seconds."""
    rewards: dict[str, PartWeight] = Field(default_factory=dict)
    """Weights for Gym's `reward_components`. With any, their weighted sum takes the place of Gym's own `reward`."""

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
    multiple_choice: Scoring = Scoring()
    """The settings of the built-in `multiple_choice` reward."""
    nemo_gym: NemoGym = NemoGym()

    @property
    def custom(self) -> dict[str, CustomEnv]:
        """The user's own environments, by name."""
        return self.__pydantic_extra__

    @property
    def names(self) -> list[str]:
        """The names of all environments, built-in and custom."""
        return [name for name, value in self if isinstance(value, Section)]

    def name_for(self, dataset: Dataset) -> str:
        """Returns the name of the environment that a dataset uses."""
        if dataset.env_name:
            return dataset.env_name
        if len(self.custom) == 1:
            return next(iter(self.custom))
        return "math"

    def functions(self, name: str) -> dict[str, str]:
        """Returns an environment's reward functions, by the names of their parts. A lone one has the name ""."""
        if name == "math" and self.math.math_verify_impl == "dapo_math_verify":
            return {"": "dapo_math"}
        if name in ("math", "multiple_choice"):
            return {"": name}
        custom = self.custom.get(name)
        if custom and custom.function:
            return {"": custom.function}
        return {part: settings.function for part, settings in custom.rewards.items()} if custom else {}

    def graders(self, name: str) -> tuple[str, ...]:
        """Returns the built-in graders that an environment uses."""
        return tuple(function for function in self.functions(name).values() if function in BUILT_IN_GRADERS)

    def weights(self, name: str | None) -> dict[str, float]:
        """Returns the weights that the recipe gives the parts of an environment's reward."""
        settings = self.nemo_gym if name == "nemo_gym" else self.custom.get(name or "")
        return {part: own.weight for part, own in settings.rewards.items()} if settings else {}

    @field_validator("should_mask_flagged_samples", mode="before")
    @classmethod
    def _null_means_on(cls, value: Any) -> Any:
        return True if value is None else value

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        for key, value in tree.items():
            known = key in cls.model_fields or isinstance(value, dict)
            require(known, f"unknown key env.{key}.{nearest(str(key), cls.model_fields)}")
        return tree
