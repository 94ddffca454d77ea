"""Reads a sample or its whole group, with what training made of each token."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_core.analysis.backfill import Backfill
from rl_core.analysis.details import GateValue
from rl_core.analysis.reading.overview import Split
from rl_core.analysis.reading.tokens import Decoder
from rl_core.errors import BadInput
from rl_core.samples.sample import Floats, Sample
from rl_core.samples.turn_tree import turn_tree
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import Ledger, gate_settings, samples_of

_MOST_MEMBERS = 64
_MEMBER_TOKENS = 1000
"""In a group, a longer turn loses its middle."""
_BATCH_ROWS = 256


@dataclass(frozen=True)
class Piece:
    """A generated token, a stretch of input, an image, or the number of tokens that were left out."""

    text: str = ""
    image: str | None = None
    left_out: int = 0
    advantage: float | None = None
    """Only a sample that was trained on has one."""
    gap: float | None = None
    """The trainer's logprob minus the generator's."""
    logprob: float | None = None
    """The trainer's, or else the generator's."""


@dataclass(frozen=True)
class Passage:
    """One generated turn, or the input before or after one."""

    generated: bool
    pieces: list[Piece]
    turn: int | None = None
    follows: int | None = None
    """The number of the last turn that the model had seen by then."""
    depth: int = 0
    """How many times the path to the turn has branched into another context."""
    finish_reason: str | None = None


@dataclass(frozen=True)
class Reading:
    id: str
    step: int
    prompt_id: str
    length: int
    reward: float | None
    reward_parts: Mapping[str, float | None]
    correct: bool | None
    advantage: float | None
    """That of the first generated token."""
    gates: list[GateValue]
    passages: list[Passage]
    notes: dict[str, Any]
    """What went wrong, what the loss zeroed, and the reward code's other values."""
    fate: str | None = None
    reasons: Sequence[str] = ()
    reference: str | None = None
    preferred: bool | None = None


@dataclass(frozen=True)
class Group:
    size: int
    members: list[Reading]
    """Of a very large group, these are the first."""


class Reader:
    """Reads the samples of one of a run's splits."""

    def __init__(self, run: RunFolder, split: Split) -> None:
        self._ledger = run.ledger if split == "train" else run.validation
        self._decoder = Decoder(run)
        self._backfill = Backfill(run, split)

    def sample(self, step: int, sample_id: str) -> Reading:
        row, _ = _locate(self._ledger, step, sample_id)
        (table,) = _rows(self._ledger, step, [row])
        return self._read(table, limit=None)

    def group(self, step: int, sample_id: str) -> Group:
        """Reads the group that a sample is in."""
        _, rows = _locate(self._ledger, step, sample_id)
        tables = _rows(self._ledger, step, rows[:_MOST_MEMBERS])
        return Group(len(rows), [self._read(table, _MEMBER_TOKENS) for table in tables])

    def _read(self, table: pa.Table, limit: int | None) -> Reading:
        reading = _reading(table, self._decoder, limit)
        if "reference" in table.column_names:
            return reading
        environment = table["environment"][0].as_py() if "environment" in table.column_names else None
        return replace(reading, reference=self._backfill.reference(reading.prompt_id, environment))


def _locate(ledger: Ledger, step: int, sample_id: str) -> tuple[int, list[int]]:
    """Returns a sample's row, and the rows of its group."""
    names = ledger.table(step, ["id", "group_id"]).to_pydict()
    if sample_id not in names["id"]:
        raise BadInput(f"Step {step} has no sample {sample_id}.")
    row = names["id"].index(sample_id)
    return row, [number for number, group in enumerate(names["group_id"]) if group == names["group_id"][row]]


def _rows(ledger: Ledger, step: int, rows: list[int]) -> Iterator[pa.Table]:
    """Yields a table for each of these rows, which ascend. A step's tokens may not fit in memory all at once."""
    start = 0
    try:
        with pq.ParquetFile(ledger.path(step)) as file:
            for batch in file.iter_batches(_BATCH_ROWS):
                table = pa.Table.from_batches([batch], file.schema_arrow)
                yield from (table.slice(row - start, 1) for row in rows if 0 <= row - start < len(table))
                start += len(table)
                if start > rows[-1]:
                    return
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{ledger.path(step)} is damaged: {error}") from None


def _reading(table: pa.Table, decoder: Decoder, limit: int | None) -> Reading:
    (sample,) = samples_of(table)
    (row,) = table.to_pylist()
    gates = gate_settings(table) if "fate" in row else {}
    advantages = row["advantages"] if row.get("fate") == "trained" else None
    has_reward = not math.isnan(sample.reward)
    notes = {name: row.get(name) for name in ("failure", "reward_error", "dropped", "no_gradient", "zeroed_by")}
    return Reading(
        **{name: row[name] for name in ("fate", "reasons", "reference", "preferred") if name in row},
        id=sample.id,
        step=row["step"],
        prompt_id=sample.prompt_id,
        length=sample.length,
        reward=sample.reward if has_reward else None,
        reward_parts=sample.reward_parts,
        correct=row["correct"] if has_reward else None,
        advantage=advantages[0] if advantages else None,
        gates=[
            GateValue(name, **settings, value=row[f"{name}_value"], fired=row[f"{name}_fired"])
            for name, settings in gates.items()
        ],
        passages=list(_passages(sample, _token_values(sample, advantages), decoder, limit)),
        notes=dict(sample.reward_info) | {name: note for name, note in notes.items() if note},
    )


def _token_values(sample: Sample, advantages: list[float] | None) -> dict[str, Floats]:
    """Returns those of a piece's numbers that the sample has, for each generated token."""
    values: dict[str, Floats] = {}
    if advantages:  # There is one for each token, or for each turn.
        lengths = [turn.end - turn.start for turn in sample.turns]
        values["advantage"] = np.repeat(advantages, 1 if len(advantages) == sample.length else lengths)
    if sample.generation_logprobs is not None:
        values["logprob"] = sample.generation_logprobs
    if sample.policy_logprobs is not None:
        if "logprob" in values:
            with np.errstate(invalid="ignore"):
                values["gap"] = sample.policy_logprobs - values["logprob"]
        values["logprob"] = sample.policy_logprobs
    return values


def _passages(sample: Sample, values: dict[str, Floats], decoder: Decoder, limit: int | None) -> Iterator[Passage]:
    """Yields each turn after its input, in the order of their tree, and then what no turn has read."""
    ids = sample.token_ids.tolist()
    offsets = [0, *accumulate(turn.end - turn.start for turn in sample.turns)]
    for node in turn_tree(ids, sample.turns):
        turn = node.turn
        if node.input_start < turn.start:
            pieces = list(_input_pieces(sample, node.input_start, turn.start, decoder))
            yield Passage(False, pieces, node.number, node.follows, node.depth)
        of_turn = {name: array[offsets[node.number - 1] : offsets[node.number]] for name, array in values.items()}
        pieces = list(_turn_pieces(ids[turn.start : turn.end], of_turn, decoder, limit))
        yield Passage(True, pieces, node.number, node.follows, node.depth, turn.finish_reason)
    end = sample.turns[-1].end if sample.turns else 0
    if end < len(ids):
        yield Passage(False, list(_input_pieces(sample, end, len(ids), decoder)))


def _input_pieces(sample: Sample, start: int, end: int, decoder: Decoder) -> Iterator[Piece]:
    """Yields the text of these tokens, with each image in the place of its placeholders."""
    for image in sample.images:
        if start <= image.start < end:
            yield Piece(decoder.text(sample.token_ids[start : image.start].tolist()))
            yield Piece(image=image.hash)
            start = image.end
    yield Piece(decoder.text(sample.token_ids[start:end].tolist()))


def _turn_pieces(ids: list[int], values: dict[str, Floats], decoder: Decoder, limit: int | None) -> Iterator[Piece]:
    """Tokens that share a character make one piece. Each of its numbers is theirs that is farthest from zero."""
    if limit and len(ids) > limit:
        half = limit // 2
        yield from _turn_pieces(ids[:half], {name: array[:half] for name, array in values.items()}, decoder, None)
        yield Piece(left_out=len(ids) - 2 * half)
        yield from _turn_pieces(ids[-half:], {name: array[-half:] for name, array in values.items()}, decoder, None)
        return
    lists = {name: array.tolist() for name, array in values.items()}
    for place, text in decoder.pieces(ids):
        yield Piece(text, **{name: max(numbers[place], key=_magnitude) for name, numbers in lists.items()})


def _magnitude(number: float) -> float:
    return math.inf if math.isnan(number) else abs(number)
