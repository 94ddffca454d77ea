"""A recipe's datasets as sets of prompts, with an account of every row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_core.config.data import Dataset
from rl_core.config.recipe import Recipe
from rl_core.data.cache import Preparation, Tally
from rl_core.data.prompts import Prompt, PromptSet
from rl_core.data.report import DatasetReport
from rl_core.data.sources import Source, open_source
from rl_core.errors import BadInput
from rl_core.model.messages import Tool
from rl_core.samples.sample import Flags, Ints

if TYPE_CHECKING:
    from rl_core.model.chat import Chat


@dataclass
class Datasets:
    train: list[PromptSet] = field(default_factory=list)
    validation: list[PromptSet] = field(default_factory=list)
    reports: list[DatasetReport] = field(default_factory=list)
    agents: set[str | None] = field(default_factory=set)
    """The Gym agents that rows ask for; None for a row that names none."""

    def validation_prompts(self, limit: int | None) -> list[Prompt]:
        """Takes the first of every set, then the second of every set, and so on."""
        longest = min(max(map(len, self.validation), default=0), limit or math.inf)
        places = [(part, number) for number in range(int(longest)) for part in self.validation if number < len(part)]
        return [part[number] for part, number in places[:limit]]


def prepare_datasets(
    recipe: Recipe, tools: Mapping[str, Sequence[Tool]], chat: "Chat | None", context: int
) -> Datasets:
    data, prepared = recipe.data, Datasets()
    limit = min(context, data.max_input_seq_length or context)
    entries = [("train", data.train), ("validation", data.validation)]
    for split, datasets in entries:
        for dataset, task in zip(datasets, task_names(datasets), strict=True):
            source, environment = open_source(dataset), recipe.env.name_for(dataset)
            table, tally = Preparation(dataset, source, environment, tools.get(environment, ()), chat, limit).load()
            if not len(table):
                raise BadInput(_nothing_left(source, tally, limit))
            whole = PromptSet(task, environment, table, np.arange(len(table)), dataset.weight)
            held = _held_out(whole.column("key"), dataset if split == "train" else None, source)
            _add(prepared, split, replace(whole, rows=np.tile(whole.rows[~held], dataset.repeat)), source, tally)
            if held.any():
                _add(
                    prepared,
                    "validation",
                    replace(whole, rows=whole.rows[held]),
                    source,
                    Tally(rows_read=int(held.sum())),
                )
            prepared.agents |= tally.agents if environment == "nemo_gym" else set()
    return prepared


def task_names(datasets: Sequence[Dataset]) -> list[str]:
    """The file's name; where that is not enough, its folder's too, and then a number."""
    paths = [Path(dataset.data_path or str(dataset.dataset_name)) for dataset in datasets]
    stems = [Path(path.name.removesuffix(".gz")).stem if path.is_file() else path.name for path in paths]
    names: list[str] = []
    for dataset, path, stem in zip(datasets, paths, stems, strict=True):
        name = base = dataset.task_name or (f"{path.parent.name}-{stem}" if stems.count(stem) > 1 else stem)
        while name in names:
            name = f"{base}-{len(names) + 1}" if name == base else f"{name}+"
        names.append(name)
    return names


def _add(prepared: Datasets, split: str, prompts: PromptSet, source: Source, tally: Tally) -> None:
    lengths, keys = prompts.column("length"), prompts.column("key")
    trained = [part.column("key") for part in prepared.train] if split == "validation" else []
    (prepared.train if split == "train" else prepared.validation).append(prompts)
    report = DatasetReport(
        name=prompts.task,
        split=split,
        rows=len(prompts),
        source=source.label,
        content_hash=source.content_hash,
        environment=prompts.environment,
        **tally.model_dump(exclude={"agents"}),
        prompt_tokens={"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())}
        if lengths.any()
        else {},
        also_in_train=int(np.isin(keys, np.concatenate(trained)).sum()) if trained else 0,
    )
    prepared.reports.append(report)


def _held_out(keys: Ints, dataset: Dataset | None, source: Source) -> Flags:
    """Rows with the same prompt stay on the same side, even if that holds out a few more than were asked for."""
    if dataset is None or not (size := dataset.split_validation_size):
        return np.zeros(len(keys), dtype=bool)
    wanted = int(size) if size >= 1 else math.ceil(round(size * len(keys), 6))
    prompts, counts = np.unique(keys, return_counts=True)
    order = np.random.default_rng(dataset.seed).permutation(len(prompts))
    held = np.isin(keys, prompts[order[: np.searchsorted(counts[order].cumsum(), wanted) + 1]])
    if held.all():
        raise BadInput(
            f"split_validation_size ({size:g}) leaves none of the {len(keys)} rows of {source.label} to train on."
        )
    return held


def _nothing_left(source: Source, tally: Tally, limit: int) -> str:
    reasons = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in tally.left_out.items())
    advice = (
        f" A prompt must be under {limit} tokens: see policy.max_total_sequence_length and data.max_input_seq_length."
    )
    advice = advice if "too_long" in tally.left_out else ""
    return f"{source.label} has no usable row ({reasons or 'it has none at all'}).{advice}"
