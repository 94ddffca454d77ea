"""Reads the text of chosen samples, and chooses as many as an audit has time for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rl_core.analysis.audit.facts import Facts
from rl_core.analysis.backfill import Backfill
from rl_core.samples.sample import Ints
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import arrays_of

_MOST_STEPS = 48
_MOST_REPLIES = 8192
_MOST_OF_A_GROUP = 8
_KEPT_CHARACTERS = 3000


@dataclass(frozen=True, slots=True)
class Reply:
    sample: int
    """Its place in the facts."""
    id: str
    prompt: str
    text: str
    """A long one has lost its middle."""
    reference: str | None
    surprise: float
    """The mean over its tokens of minus their logprob, which estimates the policy's entropy. It may be NaN."""


class ReplyReader:
    def __init__(self, run: RunFolder, facts: Facts) -> None:
        self._ledger = run.ledger
        self._facts = facts
        self._backfill = Backfill(run, "train")

    def read(self, samples: Ints, *, prompts: bool = False, surprise: bool = False) -> Iterator[Reply]:
        """Yields the replies in the order of their steps. Prompts and surprise are read only if asked for."""
        steps = self._facts.step[samples]
        for step in np.unique(steps):
            yield from self._read_step(int(step), samples[steps == step], prompts, surprise)

    def _read_step(self, step: int, samples: Ints, prompts: bool, surprise: bool) -> Iterator[Reply]:
        has_text = "completion" in self._ledger.schema(step).names
        texts = ["completion", "prompt"] if prompts else ["completion"]
        columns = ["id", "prompt_id", "environment", "reference", *(texts if has_text else ["token_ids", "turns"])]
        rows = self._facts.row[samples]
        surprises = self._surprises(step, rows) if surprise else [np.nan] * len(rows)
        table = self._ledger.table(step, columns).take(rows)
        stored = (row for batch in table.to_batches(max_chunksize=64) for row in batch.to_pylist())
        for sample, row, mean_surprise in zip(samples.tolist(), stored, surprises, strict=True):
            if not has_text:
                row["completion"] = self._backfill.completion(row["token_ids"], row["turns"])
                row["prompt"] = self._backfill.prompt(row["token_ids"], row["turns"]) if prompts else ""
            if "reference" not in row:
                row["reference"] = self._backfill.reference(row["prompt_id"], row.get("environment"))
            text = without_middle(row["completion"], _KEPT_CHARACTERS)
            yield Reply(sample, row["id"], row.get("prompt", ""), text, row["reference"] or None, mean_surprise)

    def _surprises(self, step: int, rows: Ints) -> list[float]:
        logprobs = arrays_of(self._ledger.table(step, ["generation_logprobs"])["generation_logprobs"].take(rows))
        return [np.nan if values is None or not len(values) else -float(values.mean()) for values in logprobs]


def without_middle(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def choose_samples(facts: Facts) -> Ints:
    """Chooses the scored samples whose text is searched. A small run has all of them chosen.

    In a long run, the chosen steps lie closest together at its start and at its end, where a change may be recent.
    """
    scored = np.flatnonzero(facts.is_scored)
    if len(scored) <= _MOST_REPLIES:
        return scored
    steps = np.unique(facts.step[scored])
    count = max(_MOST_STEPS, _MOST_REPLIES * len(steps) // len(scored))
    if len(steps) > count:
        places = (1 - np.cos(np.linspace(0, np.pi, count))) / 2
        steps = np.unique(steps[np.rint(places * (len(steps) - 1)).astype(int)])
    random = np.random.default_rng(0)
    chosen = []
    for step in steps:
        of_step = scored[facts.step[scored] == step]
        groups = random.permutation(np.unique(facts.group[of_step]))
        for group in groups[: max(1, _MOST_REPLIES // _MOST_OF_A_GROUP // len(steps))]:
            chosen.append(random.permutation(of_step[facts.group[of_step] == group])[:_MOST_OF_A_GROUP])
    return np.sort(np.concatenate(chosen))
