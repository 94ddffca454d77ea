"""The `data` and `env` sections."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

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
from rl_core.config.meaning import OnlyUnder, OnReplay, OnResume, PathKind
from rl_core.errors import nearest

# These keys decide the order of the training rows, and a checkpoint holds a position in that order.
_FIXED_FOR_TRAINING = OnlyUnder("data.train", OnResume.FIXED)


class DatasetOptions(Section):
    """The keys that `data.default` may set for every dataset."""

    env_name: str | None = None
    """Null means the recipe's own environment if it defines exactly one, and otherwise `math`."""
    agent: str | None = None
    """The NeMo Gym agent for rows that have no `agent_ref`."""
    input_key: str | None = None
    """The prompt's column, if its name is not a usual one."""
    output_key: str | None = None
    """The reference answer's column, likewise."""
    prompt_file: Annotated[str | None, PathKind.ALWAYS] = None
    """A template for the last user message, in which `{}` is that message and `{column}` any column."""
    system_prompt_file: Annotated[str | None, PathKind.ALWAYS] = None
    """A system prompt for rows that have none."""
    repeat: Annotated[PositiveInt, _FIXED_FOR_TRAINING] = 1
    """How many times each row counts in an epoch."""
    split_validation_size: Annotated[NonNegativeFloat, _FIXED_FOR_TRAINING] = 0.0
    """Rows to hold out for validation: a fraction if below 1, else a count."""
    seed: Annotated[NonNegativeInt, _FIXED_FOR_TRAINING] = 42
    """Seeds the split."""
    weight: Annotated[PositiveFloat | None, _FIXED_FOR_TRAINING] = None
    """This dataset's share of a step, relative to the others'. Without weights, all rows are pooled."""

    @field_validator("split_validation_size")
    @classmethod
    def _fraction_or_count(cls, size: float) -> float:
        require(size < 1 or size == int(size), "give a fraction below 1 or a whole number of rows.")
        return size


class Dataset(DatasetOptions):
    # A resumed run compares the file's content, so the file may move.
    data_path: Annotated[str | None, OnResume.SAME_RUN, PathKind.ALWAYS] = None
    """A JSON Lines, JSON, Parquet or CSV file, or a Hugging Face dataset's folder."""
    dataset_name: str | None = None
    """A dataset on the Hugging Face hub."""
    subset: str | None = None
    """The configuration of a Hugging Face dataset."""
    split: str | None = None
    """The split of a Hugging Face dataset. Null means `train`."""
    task_name: str | None = None
    """The name in metrics and the ledger. Null means the file's."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        require(bool(self.data_path) != bool(self.dataset_name), "give either data_path or dataset_name.")
        return self


class Data(Section):
    train: Annotated[list[Dataset], PathKind.ALWAYS] = Field(min_length=1)
    """One dataset or a list. A plain string is a `data_path`."""
    validation: Annotated[list[Dataset], PathKind.ALWAYS] = Field(default_factory=list)
    """Measured, and never trained on."""
    default: DatasetOptions = DatasetOptions()
    """Fills the keys that a dataset leaves out."""
    shuffle: Annotated[bool, OnResume.FIXED] = True
    """Take the rows in a new order each time through."""
    max_input_seq_length: PositiveInt | None = None
    """Prompts of this many tokens or more are left out. Null means the context length."""

    @property
    def has_validation(self) -> bool:
        return bool(self.validation) or any(dataset.split_validation_size for dataset in self.train)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_default(cls, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        default = tree.get("default")
        shared = {k: v for k, v in default.items() if k in DatasetOptions.model_fields} if type(default) is dict else {}
        filled = dict(tree)
        for split in {"train", "validation"} & tree.keys():
            entries = tree[split] if isinstance(tree[split], list) else list(filter(None, [tree[split]]))
            entries = [{"data_path": entry} if isinstance(entry, str) else entry for entry in entries]
            filled[split] = [shared | entry if isinstance(entry, dict) else entry for entry in entries]
        return filled

    @model_validator(mode="after")
    def _check(self) -> Self:
        weighted = {dataset.weight is not None for dataset in self.train}
        require(len(weighted) == 1, "give every training dataset a weight, or none.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        for number, dataset in enumerate(self.validation):
            for key in dataset.changed("weight", "split_validation_size"):
                if getattr(dataset, key) != getattr(self.default, key):
                    yield f"validation.{number}.{key}", "on a validation set"
        if len(self.train) == 1 and self.train[0].weight:
            yield "train.0.weight", "on the only dataset"


class Scoring(Section):
    num_workers: Annotated[PositiveInt, OnResume.SAME_RUN] = 2
    """Processes that score replies."""
    timeout_s: PositiveFloat = 30.0
    """A call that takes longer is killed, and its sample is `rollout_failed`."""


class CustomEnv(Scoring):
    function: Annotated[str | None, PathKind.CODE] = None
    """`file.py:name` or `module:name` of a reward function."""
    tools: Annotated[str | None, PathKind.CODE] = None
    """`file.py:name` or `module:name` of a tool class."""

    @property
    def target(self) -> str:
        return self.function or self.tools or ""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, tree: Any) -> Any:
        for key in tree if isinstance(tree, dict) else ():
            require(key in cls.model_fields, f"unknown key {key}.{nearest(str(key), cls.model_fields)}")
        return tree

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        require(bool(self.function) != bool(self.tools), "give either `function` or `tools`.")
        require(":" in self.target, f"write {self.target} as file.py:name or module:name.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.function, "with tools, where each rollout has its own process", "num_workers")


class NemoGym(Section):
    agents: dict[str, str] = Field(default_factory=dict)
    """Running agents, as `{name: url}`."""
    config_paths: Annotated[list[str], PathKind.IF_FOUND] = Field(default_factory=list)
    """Gym configuration files whose servers Winnow starts: paths here, or inside the Gym package."""
    python: Annotated[str | None, OnResume.SAME_RUN, PathKind.IF_FOUND] = None
    """The interpreter of Gym's environment."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Merged over the Gym configuration."""
    host: Annotated[str, OnResume.SAME_RUN] = "127.0.0.1"
    """Where Winnow serves the policy to Gym."""
    port: Annotated[int, OnResume.SAME_RUN] = Field(0, ge=0, le=65535)
    """0 takes a free one. Running agents need a fixed one."""
    timeout_s: PositiveFloat = 1800.0
    """The limit for one rollout."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(not (self.agents and self.config_paths), "give either agents or config_paths.")
        require(self.python or not self.config_paths, "config_paths needs `python`, the interpreter that has Gym.")
        require(self.port or not self.agents, "set `port` to the one at which these agents expect the policy.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.config_paths, "without config_paths", "python", "overrides")


class Env(Section):
    """Any further key defines an environment of the user's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, CustomEnv] = Field(init=False)

    should_mask_flagged_samples: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = True
    """The `env_flag` gate."""
    math: Scoring = Scoring()
    multiple_choice: Scoring = Scoring()
    """The same for the `multiple_choice` reward."""
    nemo_gym: NemoGym = NemoGym()

    @property
    def custom(self) -> dict[str, CustomEnv]:
        return self.__pydantic_extra__

    @property
    def names(self) -> list[str]:
        return [name for name, value in self if isinstance(value, Section)]

    def name_for(self, dataset: Dataset) -> str:
        return dataset.env_name or (next(iter(self.custom)) if len(self.custom) == 1 else "math")

    @field_validator("should_mask_flagged_samples", mode="before")
    @classmethod
    def _null_means_on(cls, value: Any) -> Any:
        return True if value is None else value

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, tree: Any) -> Any:
        for key, value in tree.items() if isinstance(tree, dict) else ():
            known = key in cls.model_fields or isinstance(value, dict)
            require(known, f"unknown key env.{key}.{nearest(str(key), cls.model_fields)}")
        return tree
