"""Reads batches from a run's ledger or from NeMo-RL's dumps, with the masks and advantages that they were given."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, field_validator

from rl_core.algorithm.plain import PlainSample
from rl_core.config.base import validate
from rl_core.errors import BadInput, describe
from rl_core.samples.sample import Flags, Floats, Sample
from rl_core.store.ledger import Ledger, arrays_of, gate_settings, samples_of
from rl_core.system.text import read_lines

DUMPS = "train_data_step*.jsonl*"


@dataclass(frozen=True)
class StoredStep:
    step: int
    samples: Sequence[Sample]
    trained: Flags
    advantages: Sequence[Floats | None]
    """Each row has one advantage a turn or one a token, or None if its advantages were not stored."""
    masked_upstream: Flags | None = None
    """Rows that another trainer masked, for a reason that it did not store."""


def ledger_step(ledger: Ledger, step: int) -> StoredStep:
    table = ledger.table(step)
    trained = table["fate"].to_numpy() == "trained"
    return StoredStep(step, samples_of(table), trained, arrays_of(table["advantages"]))


def gate_names(ledger: Ledger, step: int) -> list[str]:
    """Returns the gates that a step recorded. Another release of Winnow may have written it, with other gates."""
    return list(gate_settings(ledger.table(step, ["row"])))


def find_dumps(path: Path) -> dict[int, Path]:
    """Returns NeMo-RL's dump files by step.

    `path` is one file, or a folder that has them in it or one level down.
    """
    if not path.exists():
        raise BadInput(f"{path}: no such file.")
    files = [path]
    if not path.is_file():
        files = sorted(path.glob(DUMPS)) or sorted(path.glob(f"*/{DUMPS}"))
    if not files:
        raise BadInput(
            f"{path} is not a Winnow run, and has no train_data_step*.jsonl. NeMo-RL writes none while "
            "env.should_log_nemo_gym_responses is true."
        )
    steps: dict[int, Path] = {}
    for file in files:
        match = re.search(r"step(\d+)", file.name)
        step = int(match[1]) if match else 1
        if step in steps:
            raise BadInput(f"Both {steps[step]} and {file} hold step {step}. Name one, or one run's folder.")
        steps[step] = file
    return dict(sorted(steps.items()))


class _DumpRow(BaseModel):
    """One line of a dump. NeMo-RL may wrap each value in a list of one, which the validators remove."""

    rewards: float | None = None
    filtered_rewards: float | None = None
    input_lengths: int | None = None
    sample_loss_mask: float = 1.0
    token_loss_mask: list[Literal[0, 1]]
    generation_logprobs: list[float]
    prev_logprobs: list[float]
    advantages: list[float] | None = None

    @field_validator("rewards", "filtered_rewards", "input_lengths", "sample_loss_mask", mode="before")
    @classmethod
    def _unwrap_number(cls, value: Any) -> Any:
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    @field_validator("token_loss_mask", "generation_logprobs", "prev_logprobs", "advantages", mode="before")
    @classmethod
    def _unwrap_list(cls, value: Any) -> Any:
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
            return value[0]
        return value


def dump_step(file: Path, step: int, group_size: int) -> StoredStep:
    """Reads one dump file. Each `group_size` consecutive rows form a group."""
    samples = []
    trained = []
    advantages: list[Floats | None] = []
    for number, (where, row) in enumerate(_dump_rows(file)):
        sample = _plain_sample(row, number // group_size, where).to_sample(str(number))
        samples.append(sample)
        trained.append(row.sample_loss_mask > 0)
        if row.advantages and len(row.advantages) >= len(sample.token_ids):
            advantages.append(np.array(row.advantages)[sample.positions])
        else:
            advantages.append(None)
    if not samples:
        raise BadInput(f"{file} is empty.")
    return StoredStep(step, samples, np.array(trained), advantages, masked_upstream=~np.array(trained))


def _plain_sample(row: _DumpRow, group: int, where: str) -> PlainSample:
    """Converts a dump's row, without its padding."""
    if not row.model_fields_set & {"rewards", "filtered_rewards"}:
        raise BadInput(f"{where}: rewards is required.")
    length = row.input_lengths
    fields = {
        "generation_logprobs": row.generation_logprobs[:length],
        "prev_logprobs": row.prev_logprobs[:length],
        "group": group,
        "token_mask": row.token_loss_mask[:length],
        "reward": row.rewards if row.filtered_rewards is None else row.filtered_rewards,
    }
    return validate(PlainSample, fields, where)


def _dump_rows(file: Path) -> Iterator[tuple[str, _DumpRow]]:
    """Yields each row of a dump, after its file and line for use in messages."""
    for number, line in enumerate(read_lines(file), start=1):
        if line.strip():
            where = f"{file}, line {number}"
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{where}: not valid JSON ({describe(error)}).") from None
            yield where, validate(_DumpRow, fields, where)
