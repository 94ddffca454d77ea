"""Reads, renders and tokenises a dataset once, into an Arrow file named by its content and settings."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from filelock import FileLock
from pydantic import BaseModel

from rl_core.chat.messages import Tool, without_details
from rl_core.config.data import Dataset
from rl_core.config.environments import EnvSection
from rl_core.data.answers import ANSWER_COLUMNS
from rl_core.data.columns import Columns
from rl_core.data.doubts import Commas, with_decimal_point
from rl_core.data.images.rows import FileStamp, RowImages, are_unchanged
from rl_core.data.sources import Rows, Source
from rl_core.errors import BadInput
from rl_core.system.files import atomic, hash_content, hash_json
from rl_core.system.forks import map_batches
from rl_core.system.machine import home

if TYPE_CHECKING:
    from rl_core.chat.template import Chat

_VERSION = 7  # raise it when the same input would give other rows
_PIECE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 16  # Cutting a text in two adds fewer tokens than this.
_SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "place": pa.int32(),  # among the rows of its line, from 1
        "key": pa.int64(),  # equal for rows with the same prompt
        "question": pa.int64(),  # equal for rows with the same question, whatever the prompt files add
        "shown": pa.int64(),  # equal for rows that end up as the same prompt, whichever file held which part
        "length": pa.int32(),
        "token_ids": pa.list_(pa.int32()),
        "images": pa.list_(pa.struct({"hash": pa.string(), "start": pa.int32(), "end": pa.int32()})),
        "answers": pa.list_(pa.string()),
        "facts": pa.string(),  # the other fields of `Prompt`, as JSON
    }
)
_AS_TEXT = json.JSONEncoder(ensure_ascii=False, default=str, check_circular=False)
_AS_ASCII = json.JSONEncoder(default=str, check_circular=False)

type PlacedRow = tuple[int, int, Any]
"""A row, after its line and its place on that line."""


class ReadStats(BaseModel):
    """Records what was found while reading a dataset. It is cached beside the rows."""

    rows_read: int = 0
    left_out: Counter[str] = Counter()
    """The number of rows left out for each reason."""
    first_left_out: dict[str, int] = {}
    """For each reason, the first line that it applied to."""
    remarks: Counter[str] = Counter()
    """The number of rows that each warning applies to."""
    first_remarks: dict[str, int] = {}
    """For each warning, the first line that it applies to."""
    agents: set[str | None] = set()
    """The Gym agents that rows ask for, with None for a row that names none."""
    columns: set[str] = set()
    """Every column that some row has."""
    images: int = 0
    image_files: dict[str, FileStamp] = {}
    """The files that rows name as their images, as they were when they were read."""
    image_files_hash: str | None = None

    def leave_out(self, reason: str, line: int) -> None:
        self.left_out[reason] += 1
        self.first_left_out.setdefault(reason, line)

    def note_batch(self, rows: int, images: RowImages) -> None:
        self.rows_read += rows
        self.images += images.count
        self.image_files |= images.files

    def add(self, later: "ReadStats") -> None:
        """Adds what was found in later rows."""
        self.rows_read += later.rows_read
        self.left_out += later.left_out
        self.first_left_out = later.first_left_out | self.first_left_out
        self.remarks += later.remarks
        self.first_remarks = later.first_remarks | self.first_remarks
        self.agents |= later.agents
        self.columns |= later.columns
        self.images += later.images
        self.image_files |= later.image_files

    def remark(self, text: str, line: int) -> None:
        self.remarks[text] += 1
        self.first_remarks.setdefault(text, line)


@dataclass
class Preparation:
    """Prepares one dataset for one environment and tokenizer, unless the cache already holds the result."""

    dataset: Dataset
    source: Source
    environment: str
    section: EnvSection
    tools: Sequence[Tool]
    """The environment's tools. If it has any, they replace a row's tools."""
    chat: "Chat | None"
    """The chat format. Without one, rows are read and checked but not tokenised."""
    token_limit: int
    """A prompt with this many tokens or more is left out."""
    rules_version: int
    for_trl: bool = False
    """A reward of the environment is in TRL's form."""
    has_images: bool = False
    """A run has found images in these rows, so they are read whatever the rules and the model."""
    stats: ReadStats = field(default_factory=ReadStats)
    commas: Commas = field(default_factory=Commas)

    def load(self) -> tuple[pa.Table, ReadStats]:
        """Returns the prepared rows, mapped into memory, and their statistics. Fills the cache first if need be."""
        columns = Columns(
            self.dataset,
            self.section,
            from_arrow=self.source.from_arrow,
            for_trl=self.for_trl,
            rules_version=self.rules_version,
        )
        return cached_rows(self._cache_key(columns), lambda file: self._write(file, columns))

    @cached_property
    def _grades_math(self) -> bool:
        return "math" in self.section.graders

    def _cache_key(self, columns: Columns) -> list[Any]:
        dataset = self.dataset
        fingerprint = self.chat.fingerprint if self.chat else None
        settings: list[Any] = [dataset.input_key, dataset.output_key, dataset.agent, dataset.prefill]
        settings += [dataset.apply_chat_template, columns.template, columns.system_prompt]
        settings += [self.rules_version, columns.for_trl, columns.calls_tools, columns.for_agent]
        rendering = [self.environment, self.section.graders, self.tools, fingerprint, self.token_limit]
        # A copy of the file may have other images beside it.
        settings += [str(self.source.folder), self._reads_image_columns(columns)]
        return [_VERSION, self.source.content_hash, settings, rendering]

    def _reads_image_columns(self, columns: Columns) -> bool:
        """An agent reads its row by itself, so it may have a use for pictures that the model cannot take."""
        may_reach_model = not columns.for_agent or bool(self.chat and self.chat.images)
        return self.has_images or (self.rules_version > 1 and may_reach_model)

    def _write(self, file: Path, columns: Columns) -> ReadStats:
        def prepare(rows: list[PlacedRow]) -> tuple[pa.RecordBatch, ReadStats, Commas]:
            part = replace(self, stats=ReadStats(), commas=Commas())
            return part._prepare_batch(rows, columns), part.stats, part.commas

        rows = with_places(self.source.rows(columns.wanted))
        with pa.ipc.new_file(str(file), _SCHEMA) as writer:
            for batch, stats, commas in map_batches(prepare, rows, may_fork=not (self.chat and self.chat.images)):
                writer.write(batch)
                self.stats.add(stats)
                self.commas.doubtful += commas.doubtful
                self.commas.signs_of_lists += commas.signs_of_lists
        self._settle_commas()
        return self.stats

    def _settle_commas(self) -> None:
        """Refuses references such as 2,5, unless the rest of the dataset shows that they are lists."""
        if not self.commas.doubtful:
            return
        line, reference = self.commas.doubtful[0]
        if self.rules_version > 1 and not self.commas.are_lists:
            raise BadInput(
                f"{self.source.label}, {self.source.unit} {line}: the reference {reference} may be one number with a "
                f"decimal comma, or a list of two. In every such row ({len(self.commas.doubtful):,}), write a number "
                "with a point, as in 2.5, and a list with a space, as in 2, 5."
            )
        for line, _ in self.commas.doubtful:
            self.stats.remark("a reference such as 2,5 is read as a list. If it is one number, write 2.5.", line)

    def _tokenise(self, batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Replaces each row's text with its token ids, and leaves out the rows that are too long."""
        marked_texts = [row.pop("marked_text") for row in batch]
        texts = [row.pop("text") for row in batch]
        encoded = self.chat.encode(texts) if self.chat else [[]] * len(batch)
        kept = []
        for row, marked_text, text, token_ids in zip(batch, marked_texts, texts, encoded, strict=True):
            if self.chat and not row.pop("is_templated"):  # No template has written its BOS.
                token_ids = self.chat.tokenizer(text, verbose=False)["input_ids"]
            if len(token_ids) < self.token_limit:
                images = self.chat.place_images(marked_text, token_ids) if self.chat else ()
                kept.append(row | {"token_ids": token_ids, "length": len(token_ids), "images": list(map(vars, images))})
            else:
                self.stats.leave_out("too_long", row["line"])
        return kept

    def _prepare_batch(self, rows: list[PlacedRow], columns: Columns) -> pa.RecordBatch:
        images = RowImages(
            self.source.folder,
            named=columns.named,
            reads_columns=self._reads_image_columns(columns),
            has_tower=bool(self.chat and self.chat.images),
        )
        batch = []
        for line, place, row in rows:
            try:
                prepared = self._prepare_row(line, row, columns, images)
            except BadInput as error:
                raise BadInput(f"{self.source.label}, {self.source.unit} {line}: {error}") from None
            if prepared:
                prepared["place"] = place
                batch.append(prepared)
        self.stats.note_batch(len(rows), images)
        return pa.RecordBatch.from_pylist(self._tokenise(batch), _SCHEMA)

    def _prepare_row(self, line: int, row: Any, columns: Columns, images: RowImages) -> dict[str, Any] | None:
        """Checks a row and renders its prompt. Returns None if the row is left out."""
        if not isinstance(row, dict):
            raise BadInput(f"a row should be an object with named columns, not {row!r:.60}.")
        row = images.stored(row)
        reading = columns.read(row)
        self.stats.columns.update(row)
        if self.rules_version == 1:  # Such a run has begun with a guess.
            reading.remarks += reading.doubts
        elif reading.doubts:
            raise BadInput(reading.doubts[0])
        elif reading.is_summary:
            self.stats.leave_out("spreadsheet_total", line)
            return None
        if columns.for_grader and not reading.answers:
            raise BadInput(
                f"the {self.environment} environment needs a reference answer, and none of the columns "
                f"{', '.join(row)} is called {' or '.join(ANSWER_COLUMNS[:2])}. Set output_key, or another env_name."
            )
        # A Gym agent may write the prompt from the row's other fields.
        if not reading.messages and not columns.for_agent:
            self.stats.leave_out("blank_prompt", line)
            return None
        if reading.answers == [""] and columns.for_grader:
            self.stats.leave_out("blank_answer", line)
            return None
        if reading.answers == [""] and not columns.for_agent:
            self.stats.remark("the reference is blank, and the row is still used. Remove it if it is no prompt.", line)
        for remark in reading.remarks:
            self.stats.remark(remark, line)
        if self._grades_math:
            if self.rules_version > 1:
                reading.answers = list(map(with_decimal_point, reading.answers))
            self.commas.count(line, reading.answers, [message["content"] for message in reading.messages])

        agent = _agent_name(row) or self.dataset.agent
        self.stats.agents.add(str(agent) if agent else agent)
        messages = reading.messages
        tools = list(self.tools) or reading.tools
        prompt_fields = {"messages": messages, "tools": tools, "row": reading.row, "agent": agent}
        prompt_fields["output_key"] = self.dataset.output_key
        if columns.for_tests:  # Tests are a reference, but no reply could give them as its answer.
            prompt_fields |= {"answer": None, "output_key": columns.reference_column(row)}
        prompt_fields["prompt_column"] = reading.prompt_column
        prompt_fields |= {"is_chat": reading.is_chat, "is_templated": reading.is_templated}
        facts = _AS_ASCII.encode(prompt_fields)
        if "\\ud" in facts:
            _encode([messages, tools, reading.answers])  # Neither the tokenizer nor Arrow takes what this refuses.
        marked_text = ""
        text = ""
        if self.chat and messages:
            marked_text = self.chat.render(messages, tools) if reading.is_templated else messages[0]["content"]
            text = self.chat.expand_images(marked_text)
        if self.chat and is_far_too_long(text, self.chat, self.token_limit):
            self.stats.leave_out("too_long", line)
            return None
        if self.rules_version == 1 and self.tools:
            reading.identity[1] = list(self.tools)
        return {
            "line": line,
            "key": hash_row(reading.identity),
            "question": hash_row(reading.question),
            "shown": hash_row([list(map(without_details, messages)), reading.listed_tools, reading.hidden_cells]),
            "marked_text": marked_text,
            "text": text,
            "is_templated": reading.is_templated,
            "answers": reading.answers,
            "facts": facts,
        }


def cached_rows(key: Any, write: Callable[[Path], ReadStats]) -> tuple[pa.Table, ReadStats]:
    """Returns the rows that the cache holds under a key. If it has none, `write` first makes their Arrow file."""
    folder = home() / "datasets" / hash_json(key)[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder.exists() and are_unchanged(_read_stats(folder).image_files)):
            with atomic(folder) as partial:
                partial.mkdir()
                stats = write(partial / "rows.arrow")
                if stats.image_files:
                    stats.image_files_hash = hash_json([hash_content(Path(file)) for file in stats.image_files])
                (partial / "tally.json").write_text(stats.model_dump_json())
    table = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).read_all()
    return table, _read_stats(folder)


def _read_stats(folder: Path) -> ReadStats:
    return ReadStats.model_validate_json((folder / "tally.json").read_text())


def is_far_too_long(text: str, chat: "Chat", token_limit: int) -> bool:
    """Counts a long text's tokens piece by piece, up to the limit. Tokenising all of it could take gigabytes."""
    if len(text) <= _PIECE_CHARACTERS:
        return False
    tokens = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        (ids,) = chat.encode([text[start : start + _PIECE_CHARACTERS]])
        tokens += len(ids) - _TOKENS_PER_CUT
        if tokens >= token_limit:
            return True
    return False


def with_places(rows: Rows) -> Iterator[PlacedRow]:
    """Numbers the rows of each line, because a JSON array may have all of them on one."""
    for line, on_line in groupby(rows, key=itemgetter(0)):
        for place, (_, row) in enumerate(on_line, start=1):
            yield line, place, row


def _agent_name(row: dict[str, Any]) -> Any:
    """Returns the name of the Gym agent that a row asks for, or None."""
    reference = row.get("agent_ref")
    return reference.get("name") if isinstance(reference, dict) else None


def hash_row(value: Any) -> int:
    """Hashes to 64 bits. The hashes choose the rows that are held out, so a resumed run relies on them."""
    return int.from_bytes(hashlib.blake2b(_encode(value), digest_size=8).digest(), signed=True)


def _encode(value: Any) -> bytes:
    try:
        return _AS_TEXT.encode(value).encode()
    except UnicodeError:
        raise BadInput("the row holds half of a surrogate pair, which is not text.") from None
