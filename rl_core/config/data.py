"""The `data` section."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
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
from rl_core.config.meaning import OnlyUnder, OnResume, PathKind

# These keys decide the order of the training rows, and a checkpoint holds a position in that order.
_FIXED_FOR_TRAINING = OnlyUnder("data.train", OnResume.FIXED)


class DatasetOptions(Section):
    """The keys that `data.default` may set for every dataset."""

    env_name: str | None = None
    """The environment for this dataset. Null means the recipe's own if it defines exactly one, and otherwise `math`."""
    agent: str | None = None
    """The NeMo Gym agent for rows that have no `agent_ref`."""
    input_key: str | None = None
    """The column that holds the prompt, or for SFT the conversation. Set it if it has none of the usual names."""
    output_key: str | None = None
    """The column that holds the reference answer, or for SFT the reply. Set it if it has none of the usual names."""
    prefill: bool | None = None
    """Have the model continue a chat's last assistant turn. Null does so if the turn plainly breaks off, and refuses a
    row on which that is in doubt."""
    apply_chat_template: bool | None = None
    """Put a prompt that is plain text into the chat template. Null does, except for a column `prompt` whose reward is
    in TRL's form, or which stands beside a text in `completion` or `chosen`."""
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
    run: Annotated[str | None, PathKind.IF_FOUND] = None
    """A run whose own replies are the rows: its id, a prefix of that, its folder or `latest`."""
    query: str | None = None
    """The SQL that chooses those replies. It gives the `id` of each, or for DPO two ids in `chosen` and `rejected`."""
    # A resumed run compares the rows' content, so it may name the commit that it started with.
    revision: Annotated[str | None, OnResume.SAME_RUN] = None
    """The branch, tag or commit of a dataset on the hub. Null means `main`. For a run's replies, a digest."""
    subset: str | None = None
    """The configuration of a Hugging Face dataset."""
    split: str | None = None
    """The split of a Hugging Face dataset. Null means `train`."""
    task_name: str | None = None
    """The dataset's name in metrics and in the ledger. Null means the file's name."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        is_local_copy = self.data_path and self.dataset_name in KNOWN_DATASETS
        sources = [source for source in (self.data_path, self.dataset_name, self.run) if source]
        require(len(sources) == (2 if is_local_copy else 1), "give either data_path, dataset_name or run.")
        require(bool(self.run) == bool(self.query), "`run` and `query` go together.")
        require(self.dataset_name or self.run or not self.revision, "only a dataset_name or a run has a revision.")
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
    """Prompts of this many tokens or more are left out, and for SFT and DPO, conversations of more. Null means the
    context length."""
    allow_validation_overlap: bool = False
    """Train on prompts that are validated on too. Otherwise they are left out of training, and counted."""
    rules_version: Annotated[Literal[1, 2], OnResume.FIXED] = 2
    """The rules by which rows are read, split and given to rewards. A resumed run keeps its own, so leave this out."""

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
        as_they_are = {"prompt_file": None} if entry.get("run") else {}  # A run's prompts have been through its own.
        filled = defaults | as_they_are | entry
        known = KNOWN_DATASETS.get(str(entry.get("dataset_name")))
        if known and split == "train" and "split_validation_size" not in entry:
            filled["split_validation_size"] = defaults.get("split_validation_size") or known.held_out
        return filled
    return entry  # Validation will refuse it.
