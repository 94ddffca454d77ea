"""Turns a recipe's datasets into sets of prompts, and reports what became of every row."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_core.chat.messages import Tool
from rl_core.config.data import Dataset
from rl_core.config.environments import NemoGym
from rl_core.config.recipe import Recipe
from rl_core.data.cache import Preparation, ReadStats
from rl_core.data.held_out import choose_held_out, rows_to_leave_out, shared_rows
from rl_core.data.prompts import Prompt, PromptSet
from rl_core.data.report import NO_ENVIRONMENT, DatasetReport
from rl_core.data.sources import Source, open_source
from rl_core.data.stored.examples import ExampleSet
from rl_core.data.stored.preparation import StoredPreparation
from rl_core.errors import BadInput
from rl_core.samples.sample import Flags
from rl_core.system.files import hash_json
from rl_core.system.text import read_text

if TYPE_CHECKING:
    from rl_core.chat.template import Chat

ANY_LENGTH = 2**31 - 1
"""The context length for prompts that are not tokenised."""


@dataclass
class Datasets:
    """Holds a run's prepared prompts, with a report on each set."""

    train: list[PromptSet] = field(default_factory=list)
    validation: list[PromptSet] = field(default_factory=list)
    reports: list[DatasetReport] = field(default_factory=list)
    agents: set[str | None] = field(default_factory=set)
    """The Gym agents that rows ask for; None for a row that names none."""

    @property
    def longest_prompt(self) -> int:
        return max(report.prompt_tokens.get("max", 0) for report in self.reports)

    @property
    def has_images(self) -> bool:
        return any(report.images for report in self.reports)

    def validation_prompts(self, limit: int | None) -> list[Prompt]:
        """Returns up to `limit` validation prompts: the first of every set, then the second, and so on."""
        longest = max(map(len, self.validation), default=0)
        prompts: list[Prompt] = []
        for index in range(longest):
            for prompt_set in self.validation:
                if len(prompts) == limit:
                    return prompts
                if index < len(prompt_set):
                    prompts.append(prompt_set[index])
        return prompts


@dataclass(frozen=True)
class _ReadSet:
    """A set of prompts before the splits are separated, with what its report needs."""

    prompts: PromptSet
    dataset: Dataset
    source: Source
    stats: ReadStats
    repeat: int

    def without(self, rows: Flags, reason: str) -> "_ReadSet":
        stats = self.stats.model_copy(deep=True)
        for line in self.prompts.column("line")[rows].tolist():
            stats.leave_out(reason, line)
        return replace(self, prompts=self.prompts.without(rows), stats=stats)


def prepare_datasets(
    recipe: Recipe,
    tools: Mapping[str, Sequence[Tool]],
    chat: "Chat | None",
    context: int,
    for_trl: Collection[str] = (),
) -> Datasets:
    """Reads every dataset of a recipe, keeps validation prompts out of training, and repeats rows as asked.

    `tools` has each environment's tools, and `for_trl` names those with a reward in TRL's form. `context` is the
    context length. Without `chat`, nothing is tokenised.
    """
    data = recipe.data
    token_limit = min(context, data.max_input_seq_length or context)

    def read_stored(dataset: Dataset, task: str) -> _ReadSet:
        source = open_source(dataset)
        only_final = bool(recipe.sft and recipe.sft.only_unmask_final)
        table, stats = StoredPreparation(dataset, source, chat, token_limit, bool(recipe.dpo), only_final).load()
        if len(table) == 0:
            raise BadInput(_no_rows_message(source, stats, f"A conversation may have {token_limit} tokens"))
        examples = ExampleSet(task, NO_ENVIRONMENT, table, np.arange(len(table)), dataset.weight)
        return _ReadSet(examples, dataset, source, stats, dataset.repeat)

    def read_prompts(dataset: Dataset, task: str) -> _ReadSet:
        source = open_source(dataset)
        name = recipe.env.name_for(dataset)
        section = recipe.env.sections[name]
        own_tools = tools.get(name, ())
        preparation = Preparation(
            dataset, source, name, section, own_tools, chat, token_limit, data.rules_version, name in for_trl
        )
        table, stats = preparation.load()
        if len(table) == 0:
            raise BadInput(_no_rows_message(source, stats, f"A prompt must be under {token_limit} tokens"))
        prompts = PromptSet(task, name, table, np.arange(len(table)), dataset.weight)
        return _ReadSet(prompts, dataset, source, stats, dataset.repeat)

    read = read_prompts if recipe.generates else read_stored
    train = []
    validation = []
    for whole in map(read, data.train, task_names(data.train)):
        kept, held_out = _split(whole, data.rules_version)
        train.append(kept)
        validation += held_out
    validation += map(read, data.validation, task_names(data.validation))
    if not data.allow_validation_overlap:
        train, validation = _separated(train, validation)
    return _datasets(train, validation, recipe)


def _split(whole: _ReadSet, rules_version: int) -> tuple[_ReadSet, list[_ReadSet]]:
    """Returns the part of a training set to train on, and the part that it holds out, if any."""
    size = whole.dataset.split_validation_size
    if not size:
        return whole, []
    rows = choose_held_out(whole.prompts, size, whole.dataset.seed, rules_version)
    if rows.all():
        raise BadInput(
            f"split_validation_size ({size:g}) leaves none of the {len(rows)} rows of {whole.source.label} to train on."
        )
    held_out = replace(
        whole, prompts=whole.prompts.without(~rows), stats=ReadStats(rows_read=int(rows.sum())), repeat=1
    )
    return replace(whole, prompts=whole.prompts.without(rows)), [held_out]


def _separated(train: list[_ReadSet], validation: list[_ReadSet]) -> tuple[list[_ReadSet], list[_ReadSet]]:
    from_train, from_validation = rows_to_leave_out(_prompts_of(train), _prompts_of(validation))
    return (
        [read.without(rows, "in_validation") for read, rows in zip(train, from_train, strict=True)],
        [read.without(rows, "in_training") for read, rows in zip(validation, from_validation, strict=True)],
    )


def _prompts_of(sets: Sequence[_ReadSet]) -> list[PromptSet]:
    return [read.prompts for read in sets]


def _datasets(train: list[_ReadSet], validation: list[_ReadSet], recipe: Recipe) -> Datasets:
    """Repeats each set's rows as asked, and reports on it."""
    datasets = Datasets()
    columns: dict[str, set[str]] = defaultdict(set)
    for read in train + validation:
        columns[read.prompts.environment] |= read.stats.columns
        if isinstance(recipe.env.sections.get(read.prompts.environment), NemoGym):
            datasets.agents |= read.stats.agents
    for split, sets, prepared in [("train", train, datasets.train), ("validation", validation, datasets.validation)]:
        for read in sets:
            rows = np.tile(read.prompts.rows, read.repeat)
            prompts = replace(read.prompts, rows=rows, columns=sorted(columns[read.prompts.environment]))
            also_in_train = int(shared_rows(prompts, datasets.train).sum()) if split == "validation" else 0
            prepared.append(prompts)
            datasets.reports.append(_report(split, prompts, read, also_in_train))
    return datasets


def _report(split: str, prompts: PromptSet, read: _ReadSet, also_in_train: int) -> DatasetReport:
    return DatasetReport(
        name=prompts.task,
        split=split,
        rows=len(prompts),
        source=read.source.label,
        content_hash=read.source.content_hash,
        revision=read.source.revision,
        environment=prompts.environment,
        **read.stats.model_dump(exclude={"agents", "columns", "image_files"}),
        prompt_tokens=_length_summary(prompts),
        also_in_train=also_in_train,
        rows_hash=hashlib.sha256(read.prompts.column("line").tobytes()).hexdigest(),
        prompt_files_hash=prompt_files_hash(read.dataset),
    )


def prompt_files_hash(dataset: Dataset) -> str | None:
    texts = [read_text(Path(file)) for file in (dataset.prompt_file, dataset.system_prompt_file) if file]
    return hash_json(texts) if texts else None


def task_names(datasets: Sequence[Dataset]) -> list[str]:
    """Gives each dataset a distinct name: its `task_name`, or else the name of its file.

    Files of the same name get their folder's name in front. A name that is still taken gets a number.
    """
    paths = [Path(dataset.data_path or dataset.dataset_name or "replies") for dataset in datasets]
    stems = [_stem(path) for path in paths]
    names: list[str] = []
    for dataset, path, stem in zip(datasets, paths, stems, strict=True):
        if dataset.task_name:
            name = dataset.task_name
        elif stems.count(stem) > 1:
            name = f"{path.parent.name}-{stem}"
        else:
            name = stem
        if name in names:
            name = f"{name}-{len(names) + 1}"
        while name in names:
            name += "+"
        names.append(name)
    return names


def _stem(path: Path) -> str:
    """Returns a file's name without its suffix or `.gz`. A folder or a hub dataset keeps its whole name."""
    if path.is_file():
        return Path(path.name.removesuffix(".gz")).stem
    return path.name


def _length_summary(prompts: PromptSet) -> dict[str, int]:
    lengths = prompts.column("length")
    if not lengths.any():  # the prompts were not tokenised
        return {}
    return {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())}


def _no_rows_message(source: Source, stats: ReadStats, length_rule: str) -> str:
    reasons = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in stats.left_out.items())
    message = f"{source.label} has no usable row ({reasons or 'it has none at all'})."
    if "too_long" in stats.left_out:
        message += f" {length_rule}: see policy.max_total_sequence_length and data.max_input_seq_length."
    return message
