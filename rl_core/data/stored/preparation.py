"""Reads and tokenises a dataset of stored conversations once, into the cache of datasets."""

import copy
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rl_core.chat.messages import without_details
from rl_core.chat.trained import Transcriber, Transcript, Unusable
from rl_core.config.data import Dataset
from rl_core.data.cache import PlacedRow, ReadStats, cached_rows, hash_row, is_far_too_long, with_places
from rl_core.data.images import RowImages
from rl_core.data.sources import Source
from rl_core.data.stored.formats import Dialogue, RowFormats, StoredRow
from rl_core.errors import BadInput
from rl_core.system.forks import map_batches

if TYPE_CHECKING:
    from rl_core.chat.template import Chat

_VERSION = 2  # raise it when the same input would give other rows
_MAX_TEMPLATE_OPTIONS = 64
_TURN = pa.struct({"start": pa.int32(), "end": pa.int32(), "context_start": pa.int32()})
_IMAGE = pa.struct({"hash": pa.string(), "start": pa.int32(), "end": pa.int32()})
_TRANSCRIPT = pa.struct({"token_ids": pa.list_(pa.int32()), "turns": pa.list_(_TURN), "images": pa.list_(_IMAGE)})
_SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "place": pa.int32(),
        "key": pa.int64(),  # This and the next two are as for prompts, and leave the replies out.
        "question": pa.int64(),
        "shown": pa.int64(),
        "length": pa.int32(),  # of the longer transcript
        "transcripts": pa.list_(_TRANSCRIPT),
        "row": pa.string(),
    }
)


@dataclass
class StoredPreparation:
    """Prepares one dataset for SFT or DPO, unless the cache already holds the result."""

    dataset: Dataset
    source: Source
    chat: "Chat | None"
    """The chat format. Without one, rows are read and checked but not tokenised."""
    token_limit: int
    """A conversation with more tokens than this is left out."""
    pairs: bool
    only_final: bool = False
    stats: ReadStats = field(default_factory=ReadStats)
    _transcribers: dict[str, Transcriber] = field(default_factory=dict)

    def load(self) -> tuple[pa.Table, ReadStats]:
        dataset = self.dataset
        formats = RowFormats(dataset, pairs=self.pairs, from_arrow=self.source.from_arrow)
        settings: list[Any] = [dataset.input_key, dataset.output_key, dataset.apply_chat_template]
        settings += [formats.prompts.template, formats.prompts.system_prompt, self.pairs, self.only_final]
        settings.append(str(self.source.folder))  # A copy of the file may have other images beside it.
        rendering = [self.chat.fingerprint, sorted(self.chat.stop_ids), self.token_limit] if self.chat else None
        key = ["stored", _VERSION, self.source.content_hash, settings, rendering]
        return cached_rows(key, lambda file: self._write(file, formats))

    def _write(self, file: Path, formats: RowFormats) -> ReadStats:
        def prepare(rows: list[PlacedRow]) -> tuple[pa.RecordBatch, ReadStats]:
            part = replace(self, stats=ReadStats())
            return part._prepare_batch(rows, formats), part.stats

        rows = with_places(self.source.rows(formats.wanted))
        with pa.ipc.new_file(str(file), _SCHEMA) as writer:
            for batch, stats in map_batches(prepare, rows, may_fork=not (self.chat and self.chat.images)):
                writer.write(batch)
                self.stats.add(stats)
        return self.stats

    def _prepare_batch(self, rows: list[PlacedRow], formats: RowFormats) -> pa.RecordBatch:
        has_tower = bool(self.chat and self.chat.images)
        images = RowImages(self.source.folder, named=formats.prompts.named, has_tower=has_tower)
        batch = []
        for line, place, row in rows:
            try:
                if not isinstance(row, dict):
                    raise BadInput(f"a row should be an object with named columns, not {row!r:.60}.")
                batch.append(self._prepare_row(line, images.stored(row), formats) | {"place": place})
            except Unusable as reason:
                self.stats.leave_out(str(reason), line)
            except BadInput as error:
                raise BadInput(f"{self.source.label}, {self.source.unit} {line}: {error}") from None
        self.stats.note_batch(len(rows), images)
        return pa.RecordBatch.from_pylist(batch, _SCHEMA)

    def _prepare_row(self, line: int, row: dict[str, Any], formats: RowFormats) -> dict[str, Any]:
        stored = formats.read(row)
        _check_usable(stored, row)
        hash_row([[dialogue.messages for dialogue in stored.dialogues], stored.tools])  # It refuses what is not text.
        transcripts = [self._transcribe(dialogue, stored) for dialogue in stored.dialogues] if self.chat else []
        length = max((transcript.length for transcript in transcripts), default=0)
        if length > self.token_limit:
            raise Unusable("too_long")
        for remark in sorted({*stored.remarks, *(remark for each in transcripts for remark in each.remarks)}):
            self.stats.remark(remark, line)

        first = stored.dialogues[0]
        shown = [without_details(message) for place, message in enumerate(first.messages) if place not in first.trained]
        key = hash_row(stored.question)
        return {
            "line": line,
            "key": key,
            "question": key,
            "shown": hash_row([shown, stored.tools]) if stored.is_templated else key,
            "length": length,
            "transcripts": list(map(_as_struct, transcripts)),
            "row": json.dumps(row, default=str),
        }

    def _transcribe(self, dialogue: Dialogue, stored: StoredRow) -> Transcript:
        transcriber = self._transcriber(stored.template_options)
        messages = dialogue.messages
        texts = [message["content"] for message in messages[: dialogue.trained[-1] + 1]]
        if any(is_far_too_long(text, transcriber.chat, self.token_limit) for text in texts):
            raise Unusable("too_long")
        if not stored.is_templated:
            return transcriber.plain(*texts)
        trained = dialogue.trained[-1:] if self.only_final else dialogue.trained
        return transcriber.conversation(messages, stored.tools, trained)

    def _transcriber(self, options: dict[str, Any]) -> Transcriber:
        """Returns the transcriber for a row's own `chat_template_kwargs`, which go before the recipe's."""
        assert self.chat
        key = json.dumps(options, default=str)
        if key not in self._transcribers:
            if len(self._transcribers) == _MAX_TEMPLATE_OPTIONS:
                self._transcribers.clear()
            chat = copy.copy(self.chat)
            chat.template_options = self.chat.template_options | options
            self._transcribers[key] = Transcriber(chat)
        return self._transcribers[key]


def _as_struct(transcript: Transcript) -> dict[str, Any]:
    return {
        "token_ids": transcript.token_ids,
        "turns": list(map(vars, transcript.turns)),
        "images": list(map(vars, transcript.images)),
    }


def _check_usable(stored: StoredRow, row: dict[str, Any]) -> None:
    for dialogue in stored.dialogues:
        replies = [dialogue.messages[place] for place in dialogue.trained]
        if not any(reply["content"].strip() or "tool_calls" in reply for reply in replies):
            raise Unusable("blank_reply" if replies else "no_reply")
    first, *others = stored.dialogues
    if first in others:
        raise Unusable("equal_replies")
    if row.get("label") is False and not others:  # This is how TRL marks a reply that is not to be imitated.
        raise Unusable("labelled_false")
