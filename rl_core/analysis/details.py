"""Reads single samples from the ledger: their text, each gate's reading, and where the engines disagree."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from rl_core.analysis.backfill import Backfill
from rl_core.analysis.search import Place, Search
from rl_core.samples.sample import Sample
from rl_core.samples.turn_tree import turn_tree
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import Ledger, gate_settings, samples_of

type Decode = Callable[[list[int]], str]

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
    failure: str | None
    dropped: str | None
    reward: float
    reward_parts: dict[str, float]
    """They are not weighted."""
    correct: bool
    reference: str | None
    length: int
    advantage: float | None
    """The advantage of the first generated token."""
    passages: list[Passage]
    gates: list[GateValue]
    worst_tokens: list[TokenGap]
    fate: str | None = None
    """A validation's samples have none."""
    reasons: Sequence[str] = ()
    reward_error: str | None = None
    zeroed_tokens: int = 0
    zeroed_by: Sequence[str] = ()
    no_gradient: str | None = None

    @property
    def reply(self) -> str:
        return "".join(passage.text for passage in self.passages if passage.generated)


def find_samples(run: RunFolder, steps: Sequence[int], reason: str) -> Iterator[SampleDetail]:
    """Yields the samples of each step that have this reason, as `Search` takes it, with masked samples first."""
    return details_at(run, run.ledger, Search(reason).places(run.ledger, steps, Backfill(run, "train")))


def details_at(run: RunFolder, ledger: Ledger, places: Iterable[Place]) -> Iterator[SampleDetail]:
    """Describes samples of one of a run's ledgers."""
    decode = _decoder(run)
    backfill = Backfill(run, "validation" if ledger is run.validation else "train")
    read = lru_cache(maxsize=1)(ledger.table)
    for step, row in places:
        yield _detail(read(step).slice(row, 1), decode, backfill)


def _decoder(run: RunFolder) -> Decode:
    """Returns a function that turns token ids into text. If the run has no tokenizer, the text lists the ids."""
    file = run.tokenizer / "tokenizer.json"
    if not file.exists():
        return lambda ids: " ".join(map(str, ids))
    return partial(Tokenizer.from_file(str(file)).decode, skip_special_tokens=False)


def _detail(table: pa.Table, decode: Decode, backfill: Backfill) -> SampleDetail:
    """Describes the sample in a table of one row."""
    (sample,) = samples_of(table)
    (row,) = table.to_pylist()
    stored_fields: dict[str, Any] = {name: row[name] for name in SampleDetail.__annotations__ if name in row}
    if "reference" not in row:
        stored_fields["reference"] = backfill.reference(sample.prompt_id, sample.environment)
    stored_fields["reward_parts"] = {name: value for name, value in sample.reward_parts.items() if value is not None}
    return SampleDetail(
        **stored_fields,
        advantage=row["advantages"][0] if row.get("advantages") else None,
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
