"""Defines a prompt, and a set of prompts that stays on disk until one is asked for."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rl_core.chat.messages import Message, Tool
from rl_core.data.cells import as_text
from rl_core.samples.images import PlacedImage
from rl_core.samples.sample import Flags, Ints


@dataclass(frozen=True)
class Prompt:
    """Holds one row of a dataset, ready for a rollout."""

    id: str
    """The task, and the row's line or number in its file. The second row on line 7 is `7.2`."""
    task: str
    environment: str
    token_ids: list[int]
    messages: list[Message]
    tools: list[Tool]
    row: dict[str, Any]
    """Every column, as it was read. An image is its mark."""
    answer: str | None = None
    """The reference answer. Of several accepted answers, it is the first."""
    agent: str | None = None
    """The name of the Gym agent that runs the rollout."""
    accepted_answers: list[str] = field(default_factory=list)
    """Every answer that the reference accepts. It is empty if the row has no reference."""
    output_key: str | None = None
    """The column that the recipe names for the reference, if it names one."""
    prompt_column: str | None = None
    is_chat: bool = False
    """The row holds its prompt as messages, and not as plain text."""
    is_templated: bool = True
    """The token ids come from the chat template. Otherwise they are those of the one message's text."""
    key: int | None = None
    """It is equal for rows that ask the same."""
    columns: Collection[str] = ()
    """Every column that some row for this environment has."""
    images: tuple[PlacedImage, ...] = ()

    @property
    def data_source(self) -> str | None:
        """The row's `data_source` column, by which verl's files tell their tasks apart."""
        return as_text(self.row.get("data_source")).encode(errors="replace").decode() or None


@dataclass(frozen=True, eq=False)
class PromptSet:
    """Selects some rows of a prepared dataset, and decodes a row only when it is asked for."""

    task: str
    environment: str
    table: pa.Table
    """A prepared dataset, mapped into memory."""
    rows: Ints
    """Which of the table's rows belong to the set, repeats included."""
    weight: float | None = None
    """The set's share of each step, relative to the weights of the other sets."""
    columns: Collection[str] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        (stored,) = self.table.slice(int(self.rows[index]), 1).to_pylist()
        prompt_id = self._id(stored["line"], stored["place"])
        other_fields = json.loads(stored["facts"])
        answers = stored["answers"]
        other_fields = {"answer": answers[0] if answers else None, "accepted_answers": answers} | other_fields
        other_fields |= {"key": stored["key"], "columns": self.columns}
        other_fields["images"] = tuple(PlacedImage(**image) for image in stored["images"] or ())
        return Prompt(prompt_id, self.task, self.environment, stored["token_ids"], **other_fields)

    def without(self, left_out: Flags) -> "PromptSet":
        return replace(self, rows=self.rows[~left_out])

    def ids(self) -> list[str]:
        """Returns the id of each of the set's prompts."""
        return list(map(self._id, self.column("line").tolist(), self.column("place").tolist()))

    def _id(self, line: int, place: int) -> str:
        return f"{self.task}:{line}" if place == 1 else f"{self.task}:{line}.{place}"

    def references(self) -> Iterator[tuple[int, str]]:
        """Yields each distinct accepted answer with the first line that has it, in the order of the file."""
        rows = self.table.select(["line", "answers"]).take(np.unique(self.rows))
        seen = set()
        for line, answers in zip(rows["line"].to_pylist(), rows["answers"].to_pylist(), strict=True):
            for answer in answers:
                if answer not in seen:
                    seen.add(answer)
                    yield line, answer

    def column(self, name: str) -> Ints:
        """Returns an integer column of the table, for the set's rows only."""
        values: Ints = self.table[name].to_numpy()[self.rows]
        return values
