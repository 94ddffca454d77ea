"""Counts what happened to a run's samples, and tests whether its gates favour some samples over others."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from rl_core.analysis.stored import gate_names
from rl_core.samples.sample import MAX_REWARD, Flags, Floats
from rl_core.store.ledger import Ledger, arrays_of, gate_settings

_COLUMNS = ["task", "fate", "reasons", "dropped", "failure", "length", "correct", "advantages"]
_OPTIONAL_COLUMNS = ["reward_error", "zeroed_tokens", "no_gradient"]
_STANDARD_ERRORS = 3
"""A bias is a difference of more standard errors than this. Samples of one group are alike, so 2 would be too few."""
_CAUSES_KEPT = 1000


@dataclass
class SampleCounts:
    """How many samples were generated, and how many of those were trained on, masked and dropped."""

    generated: int = 0
    trained: int = 0
    masked: dict[str, int] = field(default_factory=dict)
    """A sample that several gates masked is counted under the first."""
    dropped: dict[str, int] = field(default_factory=dict)

    def add(self, fate: str, cause: str, count: int) -> None:
        self.generated += count
        if fate == "trained":
            self.trained += count
        else:
            causes = self.masked if fate == "masked" else self.dropped
            causes[cause] = causes.get(cause, 0) + count


@dataclass
class TokenCounts:
    """How many tokens were generated, and how many of those had no gradient from their reward."""

    generated: int = 0
    masked_or_dropped: int = 0
    without_advantage: int = 0
    """These are in trained samples. Only a KL penalty in the loss gives them a gradient."""
    zeroed: int = 0
    """These have an advantage, and the loss or a skipped update gave them no policy gradient."""
    share_without_gradient: float = 0.0

    def add(self, table: pa.Table) -> None:
        lengths = table["length"].to_numpy()
        is_trained = table["fate"].to_numpy() == "trained"
        has_advantage = np.array([values.any() for values in arrays_of(table["advantages"])], dtype=bool)
        self.generated += int(lengths.sum())
        self.masked_or_dropped += int(lengths[~is_trained].sum())
        self.without_advantage += int(lengths[is_trained & ~has_advantage].sum())
        self.zeroed += sum(_values(table, "zeroed_tokens"))
        without_gradient = self.masked_or_dropped + self.without_advantage + self.zeroed
        self.share_without_gradient = without_gradient / (self.generated or 1)


@dataclass(frozen=True)
class Contrast:
    """A mean over the samples that a gate fired on, against the mean over the rest."""

    fired: float | None
    rest: float | None
    differs: bool


@dataclass(frozen=True)
class GateSummary:
    """One gate's settings and counts, and how the samples that it fired on differ from the rest."""

    name: str
    enabled: bool
    threshold: float
    fired: int
    masked: int
    length: Contrast
    correct: Contrast


@dataclass(frozen=True)
class RewardMeans:
    """Means over the samples that have the value. They are None or left out if no sample has."""

    reward: float | None
    accuracy: float | None
    parts: dict[str, float]
    """They are not weighted."""


@dataclass(frozen=True)
class Explanation:
    total: SampleCounts
    steps: dict[int, SampleCounts]
    tasks: dict[str, SampleCounts]
    gates: list[GateSummary]
    failures: dict[str, int]
    """The commonest causes of `rollout_failed`."""
    tokens: TokenCounts
    no_gradient: dict[str, int]
    """The trained samples that had an advantage and no policy gradient, by reason."""
    penalised: dict[str, int]
    """The commonest errors of the reward for which replies were penalised."""


@dataclass
class _Moments:
    """The running sums from which a mean and a variance follow."""

    count: int = 0
    total: float = 0.0
    total_of_squares: float = 0.0

    def add(self, values: Floats) -> None:
        self.count += len(values)
        self.total += float(values.sum())
        self.total_of_squares += float(np.square(values).sum())

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


class _SplitMoments:
    """The moments of one quantity, kept apart for the samples that a gate fired on and for the rest."""

    def __init__(self) -> None:
        self.fired = _Moments()
        self.rest = _Moments()

    def add(self, values: Floats, fired: Flags) -> None:
        self.fired.add(values[fired])
        self.rest.add(values[~fired])

    def contrast(self) -> Contrast:
        fired = self.fired
        rest = self.rest
        if fired.mean is None or rest.mean is None:
            return Contrast(fired.mean, rest.mean, differs=False)
        count = fired.count + rest.count
        mean = (fired.total + rest.total) / count
        variance = max(0, (fired.total_of_squares + rest.total_of_squares) / count - mean**2)
        standard_error = math.sqrt(variance * (1 / fired.count + 1 / rest.count))
        differs = abs(fired.mean - rest.mean) > _STANDARD_ERRORS * standard_error
        return Contrast(fired.mean, rest.mean, differs)


def explain(ledger: Ledger, steps: Iterable[int]) -> Explanation:
    """Counts the samples of `steps` by fate, and compares those that each gate fired on with the rest.

    A gate is judged on the steps that recorded it, and shown with its settings in the last of them.
    """
    total = SampleCounts()
    tokens = TokenCounts()
    by_step: dict[int, SampleCounts] = defaultdict(SampleCounts)
    by_task: dict[str, SampleCounts] = defaultdict(SampleCounts)
    failures = Counter[str]()
    penalised = Counter[str]()
    no_gradient = Counter[str]()
    settings: dict[str, dict[str, Any]] = {}
    lengths: dict[str, _SplitMoments] = defaultdict(_SplitMoments)
    correctness: dict[str, _SplitMoments] = defaultdict(_SplitMoments)
    for step in steps:
        fired_columns = [f"{name}_fired" for name in gate_names(ledger, step)]
        table = ledger.table(step, _COLUMNS + _OPTIONAL_COLUMNS + fired_columns)
        settings |= gate_settings(table)
        tokens.add(table)
        for (task, fate, cause), count in _count_rows(table).items():
            for counts in (total, by_step[step], by_task[task]):
                counts.add(fate, cause, count)
        failures.update(table["failure"].drop_null().to_pylist())
        failures = Counter(dict(failures.most_common(_CAUSES_KEPT)))
        penalised.update(_values(table.filter(table["failure"].is_null()), "reward_error"))
        penalised = Counter(dict(penalised.most_common(_CAUSES_KEPT)))
        no_gradient.update(_values(table, "no_gradient"))
        _add_column(lengths, table, "length")
        _add_column(correctness, table, "correct")
    gates = [
        GateSummary(
            name,
            **settings[name],
            fired=lengths[name].fired.count,
            masked=total.masked.get(name, 0),
            length=lengths[name].contrast(),
            correct=correctness[name].contrast(),
        )
        for name in settings
    ]
    return Explanation(
        total=total,
        steps=dict(by_step),
        tasks=dict(by_task),
        gates=gates,
        failures=dict(failures.most_common(5)),
        tokens=tokens,
        no_gradient=dict(no_gradient),
        penalised=dict(penalised.most_common(5)),
    )


def reward_means(ledger: Ledger, steps: Iterable[int]) -> RewardMeans:
    reward = _Moments()
    accuracy = _Moments()
    parts: dict[str, _Moments] = defaultdict(_Moments)
    for step in steps:
        table = ledger.table(step, ["reward", "failure", "correct", "reward_parts"])
        accuracy.add(table["correct"].to_numpy().astype(np.float64))
        is_real = np.abs(table["reward"].to_numpy()) <= MAX_REWARD
        rewarded = table.filter(is_real & table["failure"].is_null().to_numpy()).flatten()
        reward.add(rewarded["reward"].to_numpy())
        for name in rewarded.column_names:
            if name.startswith("reward_parts."):
                parts[name.removeprefix("reward_parts.")].add(rewarded[name].drop_null().to_numpy())
    means = {name: part.mean for name, part in parts.items() if part.mean is not None}
    return RewardMeans(reward.mean, accuracy.mean if reward.count else None, means)


def _values(table: pa.Table, column: str) -> list[Any]:
    """Returns a column's values without its nulls. A file may lack the column."""
    return list(table[column].drop_null().to_pylist()) if column in table.column_names else []


def _count_rows(table: pa.Table) -> Counter[tuple[str, str, str]]:
    """Counts a step's rows by task, fate and cause. The cause is the first gate, or the reason for dropping."""
    columns = [table[name].to_pylist() for name in ("task", "fate", "reasons", "dropped")]
    counts = Counter[tuple[str, str, str]]()
    for task, fate, reasons, dropped in zip(*columns, strict=True):
        cause = reasons[0] if reasons else dropped
        counts[task, fate, cause] += 1
    return counts


def _add_column(moments_by_gate: dict[str, _SplitMoments], table: pa.Table, column: str) -> None:
    """Adds a step's values of `column` to the moments of each of its gates. Dropped samples are left out."""
    kept = table["dropped"].is_null().to_numpy()
    values = table[column].to_numpy().astype(np.float64)[kept]
    for name in gate_settings(table):
        moments_by_gate[name].add(values, table[f"{name}_fired"].to_numpy()[kept])
