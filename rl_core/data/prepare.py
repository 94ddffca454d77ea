"""Turns a recipe's datasets into sets of prompts, and reports what became of every row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_core.chat.messages import Tool
from rl_core.config.data import Dataset
from rl_core.config.recipe import Recipe
from rl_core.data.cache import Preparation, ReadStats
from rl_core.data.prompts import Prompt, PromptSet
from rl_core.data.report import DatasetReport
from rl_core.data.sources import Source, open_source
from rl_core.errors import BadInput
from rl_core.samples.sample import Flags, Ints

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

    def _add(self, split: str, prompts: PromptSet, source: Source, stats: ReadStats) -> None:
        """Adds a set of prompts to a split, and reports on it."""
        if split == "train":
            self.train.append(prompts)
            also_in_train = 0
        else:
            self.validation.append(prompts)
            also_in_train = _count_overlap(prompts, self.train)
        report = DatasetReport(
            name=prompts.task,
            split=split,
            rows=len(prompts),
            source=source.label,
            content_hash=source.content_hash,
            revision=source.revision,
            environment=prompts.environment,
            **stats.model_dump(exclude={"agents"}),
            prompt_tokens=_length_summary(prompts),
            also_in_train=also_in_train,
        )
        self.reports.append(report)


def prepare_datasets(
    recipe: Recipe, tools: Mapping[str, Sequence[Tool]], chat: "Chat | None", context: int
) -> Datasets:
    """Reads every dataset of a recipe, holds out rows for validation, and repeats the other rows as asked.

    `tools` has each environment's tools, and `context` is the context length. Without `chat`, nothing is tokenised.
    """
    data = recipe.data
    token_limit = min(context, data.max_input_seq_length or context)
    prepared = Datasets()
    for split, datasets in [("train", data.train), ("validation", data.validation)]:
        for dataset, task in zip(datasets, task_names(datasets), strict=True):
            source = open_source(dataset)
            environment = recipe.env.name_for(dataset)
            section = recipe.env.sections[environment]
            own_tools = tools.get(environment, ())
            preparation = Preparation(dataset, source, environment, section, own_tools, chat, token_limit)
            table, stats = preparation.load()
            if len(table) == 0:
                raise BadInput(_no_rows_message(source, stats, token_limit))
            if not section.renders_prompts:
                prepared.agents |= stats.agents

            whole = PromptSet(task, environment, table, np.arange(len(table)), dataset.weight)
            held_out = np.zeros(len(whole), dtype=bool)
            if split == "train" and dataset.split_validation_size:
                held_out = _choose_held_out(whole.column("key"), dataset.split_validation_size, dataset.seed, source)

            kept_rows = np.tile(whole.rows[~held_out], dataset.repeat)
            prepared._add(split, replace(whole, rows=kept_rows), source, stats)
            if held_out.any():
                validation = replace(whole, rows=whole.rows[held_out])
                prepared._add("validation", validation, source, ReadStats(rows_read=len(validation)))
    return prepared


def task_names(datasets: Sequence[Dataset]) -> list[str]:
    """Gives each dataset a distinct name: its `task_name`, or else the name of its file.

    Files of the same name get their folder's name in front. A name that is still taken gets a number.
    """
    paths = [Path(dataset.data_path or str(dataset.dataset_name)) for dataset in datasets]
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


def _count_overlap(prompts: PromptSet, others: Sequence[PromptSet]) -> int:
    """Counts the prompts that are also in one of the other sets."""
    if not others:
        return 0
    other_keys = np.concatenate([other.column("key") for other in others])
    return int(np.isin(prompts.column("key"), other_keys).sum())


def _length_summary(prompts: PromptSet) -> dict[str, int]:
    lengths = prompts.column("length")
    if not lengths.any():  # the prompts were not tokenised
        return {}
    return {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())}


def _choose_held_out(keys: Ints, size: float, seed: int, source: Source) -> Flags:
    """Marks the rows to hold out for validation. `size` is a number of rows, or a fraction if it is below 1.

    Rows with the same prompt stay on the same side, even if that holds out a few more than were asked for.
    """
    wanted_rows = int(size) if size >= 1 else math.ceil(round(size * len(keys), 6))
    unique_keys, rows_per_key = np.unique(keys, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(unique_keys))
    keys_needed = np.searchsorted(rows_per_key[order].cumsum(), wanted_rows) + 1
    held_out = np.isin(keys, unique_keys[order[:keys_needed]])
    if held_out.all():
        raise BadInput(
            f"split_validation_size ({size:g}) leaves none of the {len(keys)} rows of {source.label} to train on."
        )
    return held_out


def _no_rows_message(source: Source, stats: ReadStats, token_limit: int) -> str:
    reasons = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in stats.left_out.items())
    message = f"{source.label} has no usable row ({reasons or 'it has none at all'})."
    if "too_long" in stats.left_out:
        message += (
            f" A prompt must be under {token_limit} tokens: "
            "see policy.max_total_sequence_length and data.max_input_seq_length."
        )
    return message
