"""Reads single samples from the ledger: their text, each gate's reading, and where the engines disagree."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from rl_core.algorithm.zeroed import REASONS as ZEROING_REASONS
from rl_core.analysis.stored import gate_names
from rl_core.errors import BadInput
from rl_core.samples.sample import Sample
from rl_core.samples.turn_tree import turn_tree
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import gate_settings, samples_of

type Decode = Callable[[list[int]], str]

FATES = ("trained", "masked", "dropped")
_NAMING_COLUMNS = ("no_gradient", "reward_error")
"""Each is a reason too, for the samples that have a value in it."""
_OTHER_REASONS = (*FATES, *_NAMING_COLUMNS, *ZEROING_REASONS)
_WORST_TOKENS = 3


@dataclass(frozen=True)
class Passage:
    """A stretch of a sample's text: either one generated turn, or the input before or after one."""

    generated: bool
    text: str
    turn: int | None = None
    """The number of the turn that this is, or that it is the input of."""
    follows: int | None = None
    """The number of the last turn that the model had seen by then."""
    depth: int = 0
    """How many times the path to the turn has branched into another context."""


@dataclass(frozen=True)
class GateValue:
    """One gate's settings, and what it measured on one sample."""

    name: str
    enabled: bool
    threshold: float
    value: float
    fired: bool


@dataclass(frozen=True)
class TokenGap:
    """A generated token, with the generator's and the trainer's logprob for it."""

    position: int
    token: str
    generation_logprob: float
    policy_logprob: float


@dataclass(frozen=True)
class SampleDetail:
    id: str
    step: int
    row: int
    prompt_id: str
    fate: str
    reasons: list[str]
    failure: str | None
    dropped: str | None
    reward: float
    length: int
    advantage: float | None
    """The advantage of the first generated token."""
    passages: list[Passage]
    gates: list[GateValue]
    worst_tokens: list[TokenGap]
    reward_error: str | None = None
    zeroed_tokens: int = 0
    zeroed_by: Sequence[str] = ()
    no_gradient: str | None = None

    @property
    def reply(self) -> str:
        return "".join(passage.text for passage in self.passages if passage.generated)


def find_samples(
    run: RunFolder, steps: Sequence[int], reason: str | None = None, sample: str | None = None
) -> Iterator[SampleDetail]:
    """Yields the matching samples of each step, with a step's masked samples first.

    `reason` is a fate, a gate that fired, whether or not it is on, or what zeroed tokens or penalised a reply.
    `sample` is an id or a row number.
    """
    if reason and reason not in _OTHER_REASONS:
        _check_gate(run, steps, reason)
    decode = _decoder(run)
    for step in steps:
        if rows := _matching_rows(run, step, reason, sample):
            table = run.ledger.table(step)
            for row in rows:
                yield _detail(table.slice(row, 1), decode)


def _check_gate(run: RunFolder, steps: Sequence[int], name: str) -> None:
    """Refuses a gate that none of the steps recorded, because they cannot say where it would have fired."""
    recorded: dict[str, None] = {}
    for step in steps:
        recorded |= dict.fromkeys(gate_names(run.ledger, step))
        if name in recorded:
            return
    if steps:
        reasons = [*FATES, *recorded, *_NAMING_COLUMNS]
        raise BadInput(f"There is no reason {name} here, only {', '.join(reasons)}.")


def _matching_rows(run: RunFolder, step: int, reason: str | None, sample: str | None) -> list[int]:
    """Returns the numbers of a step's matching rows, masked ones first. It reads only a few small columns."""
    fired_columns = [f"{name}_fired" for name in gate_names(run.ledger, step)]
    table = run.ledger.table(step, ["id", "row", "fate", "zeroed_by", *_NAMING_COLUMNS, *fired_columns])
    fates = table["fate"].to_numpy()
    chosen = np.ones(len(table), dtype=bool)
    if reason in FATES:
        chosen &= fates == reason
    elif f"{reason}_fired" in fired_columns:
        chosen &= table[f"{reason}_fired"].to_numpy()
    elif reason in _NAMING_COLUMNS and reason in table.column_names:
        chosen &= table[reason].is_valid().to_numpy()
    elif reason in ZEROING_REASONS and "zeroed_by" in table.column_names:
        chosen &= [reason in reasons for reasons in table["zeroed_by"].to_pylist()]
    elif reason:
        return []
    if sample:
        id_matches = table["id"].to_numpy() == sample
        row_matches = table["row"].to_numpy().astype(str) == sample
        chosen &= id_matches | row_matches
    return sorted(np.flatnonzero(chosen).tolist(), key=lambda row: fates[row] != "masked")


def _decoder(run: RunFolder) -> Decode:
    """Returns a function that turns token ids into text. If the run has no tokenizer, the text lists the ids."""
    file = run.tokenizer / "tokenizer.json"
    if not file.exists():
        return lambda ids: " ".join(map(str, ids))
    return partial(Tokenizer.from_file(str(file)).decode, skip_special_tokens=False)


def _detail(table: pa.Table, decode: Decode) -> SampleDetail:
    """Describes the sample in a table of one row."""
    (sample,) = samples_of(table)
    (row,) = table.to_pylist()
    stored_fields: dict[str, Any] = {name: row[name] for name in SampleDetail.__annotations__ if name in row}
    return SampleDetail(
        **stored_fields,
        advantage=row["advantages"][0] if row["advantages"] else None,
        passages=list(_passages(sample, decode)),
        gates=[
            GateValue(name, **settings, value=row[f"{name}_value"], fired=row[f"{name}_fired"])
            for name, settings in gate_settings(table).items()
        ],
        worst_tokens=list(_worst_tokens(sample, decode)),
    )


def _passages(sample: Sample, decode: Decode) -> Iterator[Passage]:
    """Yields each turn after its input, in the order of their tree, and then what no turn has read."""
    ids = sample.token_ids.tolist()
    for node in turn_tree(ids, sample.turns):
        turn = node.turn
        if node.input_start < turn.start:
            yield Passage(False, decode(ids[node.input_start : turn.start]), node.number, node.follows, node.depth)
        yield Passage(True, decode(ids[turn.start : turn.end]), node.number, node.follows, node.depth)
    if unread := ids[sample.turns[-1].end if sample.turns else 0 :]:
        yield Passage(False, decode(unread))


def _worst_tokens(sample: Sample, decode: Decode) -> Iterator[TokenGap]:
    """Yields the tokens on which the generator and the trainer disagree most."""
    if sample.policy_logprobs is None or sample.generation_logprobs is None:
        return
    with np.errstate(invalid="ignore"):
        gaps = np.abs(sample.generation_logprobs - sample.policy_logprobs)
    largest_first = gaps.argsort()[::-1]  # NaN sorts last, so here it comes first.
    for index in largest_first[:_WORST_TOKENS]:
        position = int(sample.positions[index])
        yield TokenGap(
            position=position,
            token=decode([int(sample.token_ids[position])]),
            generation_logprob=float(sample.generation_logprobs[index]),
            policy_logprob=float(sample.policy_logprobs[index]),
        )
