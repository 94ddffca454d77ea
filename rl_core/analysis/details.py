"""Single samples from the ledger: their text, each gate's reading, and where the engines disagree."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from rl_core.errors import BadInput, nearest
from rl_core.samples.gates import GATE_NAMES
from rl_core.samples.sample import Sample
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import gate_settings, samples_of

type Decode = Callable[[list[int]], str]

FATES = ("trained", "masked", "dropped")
_WORST_TOKENS = 3


@dataclass(frozen=True)
class Passage:
    generated: bool
    text: str


@dataclass(frozen=True)
class GateValue:
    name: str
    enabled: bool
    threshold: float
    value: float
    fired: bool


@dataclass(frozen=True)
class TokenGap:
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
    """Of its first generated token."""
    passages: list[Passage]
    gates: list[GateValue]
    worst_tokens: list[TokenGap]

    @property
    def reply(self) -> str:
        return "".join(passage.text for passage in self.passages if passage.generated)


def find_samples(
    run: RunFolder, steps: Sequence[int], reason: str | None = None, sample: str | None = None
) -> Iterator[SampleDetail]:
    """`reason` is a fate, or a gate that fired, whether or not it is on. `sample` is an id or a row number."""
    if reason not in (None, *FATES, *GATE_NAMES):
        raise BadInput(f"There is no reason {reason}.{nearest(str(reason), FATES + GATE_NAMES)}")
    decode = _decoder(run)
    for step in steps:
        index = run.ledger.table(step, ["id", "row", "fate", *(f"{name}_fired" for name in GATE_NAMES)])
        fates, chosen = index["fate"].to_numpy(), np.ones(len(index), dtype=bool)
        if reason:
            chosen &= fates == reason if reason in FATES else index[f"{reason}_fired"].to_numpy()
        if sample:
            chosen &= (index["id"].to_numpy() == sample) | (index["row"].to_numpy().astype(str) == sample)
        if rows := sorted(np.flatnonzero(chosen), key=lambda row: fates[row] != "masked"):
            table = run.ledger.table(step)
            yield from (_detail(table.slice(row, 1), decode) for row in rows)


def _decoder(run: RunFolder) -> Decode:
    file = run.tokenizer / "tokenizer.json"
    if not file.exists():
        return lambda ids: " ".join(map(str, ids))
    return partial(Tokenizer.from_file(str(file)).decode, skip_special_tokens=False)


def _detail(table: pa.Table, decode: Decode) -> SampleDetail:
    (sample,), (row,) = samples_of(table), table.to_pylist()
    edges = [0, *(edge for turn in sample.turns for edge in (turn.start, turn.end)), len(sample.token_ids)]
    facts: dict[str, Any] = {name: row[name] for name in SampleDetail.__annotations__ if name in row}
    return SampleDetail(
        **facts,
        advantage=next(iter(row["advantages"]), None),
        passages=[
            Passage(number % 2 == 1, decode(row["token_ids"][start:end]))
            for number, (start, end) in enumerate(pairwise(edges))
            if start < end
        ],
        gates=[
            GateValue(name, **settings, value=row[f"{name}_value"], fired=row[f"{name}_fired"])
            for name, settings in gate_settings(table).items()
        ],
        worst_tokens=list(_worst_tokens(sample, decode)),
    )


def _worst_tokens(sample: Sample, decode: Decode) -> Iterator[TokenGap]:
    if sample.policy_logprobs is None:
        return
    with np.errstate(invalid="ignore"):
        gaps = np.abs(sample.generation_logprobs - sample.policy_logprobs)
    for token in gaps.argsort()[::-1][:_WORST_TOKENS]:  # NaN sorts last, and so comes first
        position = int(sample.positions[token])
        logprobs = float(sample.generation_logprobs[token]), float(sample.policy_logprobs[token])
        yield TokenGap(position, decode([int(sample.token_ids[position])]), *logprobs)
