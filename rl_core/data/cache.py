"""Reads, renders and tokenises a dataset once, into an Arrow file named by its content and settings."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from filelock import FileLock
from pydantic import BaseModel

from rl_core.config.data import Dataset
from rl_core.data.columns import ANSWER_COLUMNS, Columns
from rl_core.data.sources import Source
from rl_core.errors import BadInput
from rl_core.model.messages import Tool
from rl_core.system.files import atomic, hash_json
from rl_core.system.machine import home

if TYPE_CHECKING:
    from rl_core.model.chat import Chat

_VERSION = 1  # raise it when the same input would give other rows
_BATCH_ROWS, _BATCH_CHARACTERS = 1024, 2**22
_SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "key": pa.int64(),
        "length": pa.int32(),
        "token_ids": pa.list_(pa.int32()),
        "facts": pa.string(),
    }
)
_NEED_ANSWERS = ("math", "multiple_choice")
_LOCAL_NUMBER = re.compile(r"-?(\d+(\.\d{3})*,(\d{1,2}|\d{4,})|\d{1,3}(\s\d{3})+(,\d+)?)")


class Tally(BaseModel):
    rows_read: int = 0
    left_out: Counter[str] = Counter()
    first_left_out: dict[str, int] = {}
    """For each reason, the first line that it applied to."""
    first_ambiguous_answer: int | None = None
    agents: set[str | None] = set()

    def leave_out(self, reason: str, line: int) -> None:
        self.left_out[reason] += 1
        self.first_left_out.setdefault(reason, line)


@dataclass
class Preparation:
    dataset: Dataset
    source: Source
    environment: str
    tools: Sequence[Tool]
    """The environment's own, which replace a row's."""
    chat: "Chat | None"
    """Without one, rows are read and checked but not tokenised."""
    limit: int
    tally: Tally = field(default_factory=Tally)

    def load(self) -> tuple[pa.Table, Tally]:
        dataset, gym = self.dataset, self.environment == "nemo_gym"
        columns = Columns(
            dataset.model_copy(update={"prompt_file": None, "system_prompt_file": None}) if gym else dataset
        )
        settings = [dataset.input_key, dataset.output_key, dataset.agent, columns.template, columns.system]
        rendering = [self.environment, self.tools, self.chat and self.chat.fingerprint, self.limit]
        folder = home() / "datasets" / hash_json([_VERSION, self.source.content_hash, settings, rendering])[:32]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with atomic(folder) as partial:
                    self._write(partial, columns)
        table = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).read_all()
        return table, Tally.model_validate_json((folder / "tally.json").read_text())

    def _write(self, folder: Path, columns: Columns) -> None:
        folder.mkdir()
        with pa.ipc.new_file(str(folder / "rows.arrow"), _SCHEMA) as writer:
            for batch in self._batches(columns):
                texts = [row.pop("text") for row in batch]
                kept = []
                for row, ids in zip(batch, self.chat.encode(texts) if self.chat else [[]] * len(batch), strict=True):
                    if len(ids) < self.limit:
                        kept.append(row | {"token_ids": ids, "length": len(ids)})
                    else:
                        self.tally.leave_out("too_long", row["line"])
                writer.write(pa.RecordBatch.from_pylist(kept, _SCHEMA))
        (folder / "tally.json").write_text(self.tally.model_dump_json())

    def _batches(self, columns: Columns) -> Iterator[list[dict[str, Any]]]:
        batch, size = [], 0
        for line, row in self.source.rows(columns.wanted):
            self.tally.rows_read += 1
            try:
                prepared = self._prepare(line, row, columns)
            except BadInput as error:
                raise BadInput(f"{self.source.label}, {self.source.unit} {line}: {error}") from None
            if prepared:
                batch.append(prepared)
                size += len(prepared["facts"])
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _prepare(self, line: int, row: Any, columns: Columns) -> dict[str, Any] | None:
        if not isinstance(row, dict):
            raise BadInput(f"a row should be an object with named columns, not {row!r:.60}.")
        messages, tools, answer = columns.read(row)
        if self.environment in _NEED_ANSWERS and answer is None:
            raise BadInput(
                f"the {self.environment} environment needs a reference answer, and none of the columns "
                f"{', '.join(row)} is called {' or '.join(ANSWER_COLUMNS[:2])}. Set output_key, or another env_name."
            )
        gym = self.environment == "nemo_gym"  # its agent may write the prompt from the row's other fields
        if not (messages or gym) or (self.environment in _NEED_ANSWERS and not answer):
            self.tally.leave_out("blank_answer" if messages else "blank_prompt", line)
            return None
        if self.environment == "math" and _LOCAL_NUMBER.fullmatch(answer or ""):
            self.tally.first_ambiguous_answer = self.tally.first_ambiguous_answer or line
        reference = row.get("agent_ref")
        agent = (reference.get("name") if isinstance(reference, dict) else None) or self.dataset.agent
        self.tally.agents.add(agent and str(agent))
        tools = list(self.tools) or tools
        try:
            identity = json.dumps([messages, tools] if messages else row, ensure_ascii=False, default=str).encode()
        except UnicodeError:
            raise BadInput("the prompt holds half of a surrogate pair, which is not text.") from None
        facts = {"messages": messages, "tools": tools, "row": row, "answer": answer, "agent": agent}
        return {
            "line": line,
            "key": int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest(), signed=True),
            "text": self.chat.render(messages, tools) if self.chat and messages else "",
            "facts": json.dumps(facts, default=str),
        }
