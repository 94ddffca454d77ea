"""Batches that were stored, by a run's ledger or by NeMo-RL, with what was decided about them at the time."""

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
from rl_core.store.ledger import Ledger, arrays_of, samples_of
from rl_core.system.text import read_lines

DUMPS = "train_data_step*.jsonl*"


@dataclass(frozen=True)
class StoredStep:
    step: int
    samples: Sequence[Sample]
    trained: Flags
    advantages: Sequence[Floats | None]
    """For each row: one a turn, one a token, or None if they were not stored."""
    masked_upstream: Flags | None = None
    """Rows that another trainer masked, for a reason that it did not store."""


def ledger_step(ledger: Ledger, step: int) -> StoredStep:
    table = ledger.table(step)
    return StoredStep(step, samples_of(table), table["fate"].to_numpy() == "trained", arrays_of(table["advantages"]))


def find_dumps(path: Path) -> dict[int, Path]:
    """NeMo-RL's files by step: one that is named, or all in a folder."""
    if not path.exists():
        raise BadInput(f"{path}: no such file.")
    files = [path] if path.is_file() else sorted(path.glob(DUMPS)) or sorted(path.glob(f"*/{DUMPS}"))
    if not files:
        raise BadInput(
            f"{path} is not a Winnow run, and has no train_data_step*.jsonl. NeMo-RL writes none while "
            "env.should_log_nemo_gym_responses is true."
        )
    steps: dict[int, Path] = {}
    for file in files:
        step = int(found[1]) if (found := re.search(r"step(\d+)", file.name)) else 1
        if steps.setdefault(step, file) != file:
            raise BadInput(f"Both {steps[step]} and {file} hold step {step}. Name one, or one run's folder.")
    return dict(sorted(steps.items()))


class _DumpRow(BaseModel):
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
        return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value


def dump_step(file: Path, step: int, group_size: int) -> StoredStep:
    """Groups are consecutive rows."""
    samples, masks, advantages = [], [], []
    for number, (where, row) in enumerate(_dump_rows(file)):
        if not row.model_fields_set & {"rewards", "filtered_rewards"}:
            raise BadInput(f"{where}: rewards is required.")
        length = row.input_lengths
        fields = {name: getattr(row, name)[:length] for name in ("generation_logprobs", "prev_logprobs")}
        fields |= {"group": number // group_size, "token_mask": row.token_loss_mask[:length]}
        fields["reward"] = row.rewards if row.filtered_rewards is None else row.filtered_rewards
        sample = validate(PlainSample, fields, where).to_sample(str(number))
        whole = row.advantages and len(row.advantages) >= len(sample.token_ids)
        samples.append(sample)
        masks.append(row.sample_loss_mask > 0)
        advantages.append(np.array(row.advantages)[sample.positions] if whole else None)
    if not samples:
        raise BadInput(f"{file} is empty.")
    return StoredStep(step, samples, np.array(masks), advantages, masked_upstream=~np.array(masks))


def _dump_rows(file: Path) -> Iterator[tuple[str, _DumpRow]]:
    for number, line in enumerate(read_lines(file), start=1):
        if line.strip():
            where = f"{file}, line {number}"
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{where}: not valid JSON ({describe(error)}).") from None
            yield where, validate(_DumpRow, fields, where)
