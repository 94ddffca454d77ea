"""Reads the numbers of every training sample into arrays. Tokens and text stay on disk."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_core.samples.sample import MAX_REWARD, Flags, Floats, Ints
from rl_core.store.ledger import Ledger

_PLAIN = ["row", "group_id", "prompt_id", "task", "reward", "shaped_reward", "correct", "truncated", "length"]
_OPTIONAL = ["environment", "data_source", "reward_parts"]
_CONDENSED = ["failure", "dropped", "reasons", "advantages"]
_PART = "reward_parts."
_GATE = "masked_by."


@dataclass(frozen=True)
class Labels:
    """A column of texts, as their places in `names`."""

    codes: Ints
    names: list[str]

    def __getitem__(self, sample: int) -> str:
        return self.names[int(self.codes[sample])]


@dataclass(frozen=True)
class Facts:
    """Each array has an entry for every sample, in the order of the steps. A sample is named by its place in them."""

    step: Ints
    row: Ints
    """The sample's row in its step's file."""
    group: Ints
    """Groups are numbered through the whole run, in the order of the steps."""
    prompt: Labels
    task: Labels
    """The row's `data_source` if it has one, and otherwise its dataset."""
    environment: Labels
    reward: Floats
    """It is NaN if the sample has no real reward."""
    shaped_reward: Floats
    parts: dict[str, Floats]
    """The unweighted parts of the reward. Each is NaN where it does not apply."""
    correct: Flags
    truncated: Flags
    length: Ints
    has_advantage: Flags
    dropped: Flags
    surplus: Flags
    """Dynamic sampling dropped the sample only because its step was full."""
    masked_by: dict[str, Flags]

    def __len__(self) -> int:
        return len(self.step)

    @property
    def is_scored(self) -> Flags:
        return np.isfinite(self.reward)


def read_facts(ledger: Ledger, steps: list[int]) -> Facts:
    table = pa.concat_tables([_step_table(ledger, step) for step in steps], promote_options="default")
    reward = _floats(table["reward"])
    is_scored = (np.abs(reward) <= MAX_REWARD) & ~_flags(table["failed"])
    step = table["step"].to_numpy()
    group_ids = _labels(table["group_id"])
    names = table.column_names
    return Facts(
        step=step,
        row=table["row"].to_numpy(),
        group=np.unique(step * len(group_ids.names) + group_ids.codes, return_inverse=True)[1],
        prompt=_labels(table["prompt_id"]),
        task=_labels(pc.coalesce(table["data_source"], table["task"])),
        environment=_labels(table["environment"]),
        reward=np.where(is_scored, reward, np.nan),
        shaped_reward=_floats(table["shaped_reward"]),
        parts={name.removeprefix(_PART): _floats(table[name]) for name in names if name.startswith(_PART)},
        correct=_flags(table["correct"]),
        truncated=_flags(table["truncated"]),
        length=table["length"].to_numpy(),
        has_advantage=_flags(table["has_advantage"]),
        dropped=_flags(table["dropped"].is_valid()),
        surplus=_flags(pc.equal(table["dropped"], "surplus")),
        masked_by={name.removeprefix(_GATE): _flags(table[name]) for name in names if name.startswith(_GATE)},
    )


def _step_table(ledger: Ledger, step: int) -> pa.Table:
    """Reads one step, with a flag in the place of each column that may be large."""
    stored = ledger.table(step, [*_PLAIN, *_OPTIONAL, *_CONDENSED]).flatten()
    absent = pa.nulls(len(stored), pa.string())
    columns = {"environment": absent, "data_source": absent}
    columns |= {name: stored[name] for name in stored.column_names if name not in _CONDENSED}
    columns["step"] = np.full(len(stored), step)
    columns["failed"] = stored["failure"].is_valid()
    columns["dropped"] = stored["dropped"]
    advantages = stored["advantages"]
    columns["has_advantage"] = _lists_with(advantages, pc.not_equal(pc.list_flatten(advantages), 0))
    reasons = pc.list_flatten(stored["reasons"])
    for gate in reasons.unique().to_pylist():
        columns[_GATE + gate] = _lists_with(stored["reasons"], pc.equal(reasons, gate))
    return pa.table(columns)


def _lists_with(lists: pa.ChunkedArray, is_wanted: pa.ChunkedArray) -> Flags:
    """Marks the lists that have a wanted item. `is_wanted` has an entry for each item of each list."""
    flags = np.zeros(len(lists), dtype=bool)
    flags[pc.list_parent_indices(lists).filter(is_wanted).to_numpy()] = True
    return flags


def _labels(column: pa.ChunkedArray) -> Labels:
    encoded = column.fill_null("").combine_chunks().dictionary_encode()
    return Labels(encoded.indices.to_numpy(), encoded.dictionary.to_pylist())


def _floats(column: pa.ChunkedArray) -> Any:
    return column.fill_null(np.nan).to_numpy()


def _flags(column: pa.ChunkedArray) -> Any:
    return column.fill_null(False).to_numpy()
