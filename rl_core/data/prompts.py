"""A prompt, and a set of them that stays on disk until one is asked for."""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rl_core.model.messages import Message, Tool
from rl_core.samples.sample import Ints


@dataclass(frozen=True)
class Prompt:
    id: str
    """The task, and the row's line or number in its file."""
    task: str
    environment: str
    token_ids: list[int]
    messages: list[Message]
    tools: list[Tool]
    row: dict[str, Any]
    """Every column, as it was read."""
    answer: str | None = None
    agent: str | None = None


@dataclass(frozen=True, eq=False)
class PromptSet:
    task: str
    environment: str
    table: pa.Table
    """A prepared dataset, mapped into memory."""
    rows: Ints
    """Which of the table's rows belong to the set, repeats included."""
    weight: float | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Prompt:
        (stored,) = self.table.slice(int(self.rows[number]), 1).to_pylist()
        facts = json.loads(stored["facts"])
        return Prompt(f"{self.task}:{stored['line']}", self.task, self.environment, stored["token_ids"], **facts)

    def column(self, name: str) -> Ints:
        values: Ints = self.table[name].to_numpy()[self.rows]
        return values
