"""A run's books, and whether its gates favour some samples over others."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rl_core.samples.gates import GATE_NAMES
from rl_core.samples.sample import Floats
from rl_core.store.ledger import Ledger, gate_settings

_COLUMNS = ["task", "fate", "reasons", "dropped", "failure", "length", "correct", *(f"{n}_fired" for n in GATE_NAMES)]
_STANDARD_ERRORS = 3
"""A smaller difference is not called a bias. Samples of one group are alike, so the usual 2 would be too eager."""
_CAUSES_KEPT = 1000


@dataclass
class SampleCounts:
    generated: int = 0
    trained: int = 0
    masked: dict[str, int] = field(default_factory=dict)
    """By first reason."""
    dropped: dict[str, int] = field(default_factory=dict)

    def enter(self, fate: str, cause: str, count: int) -> None:
        self.generated += count
        if fate == "trained":
            self.trained += count
        else:
            causes = self.masked if fate == "masked" else self.dropped
            causes[cause] = causes.get(cause, 0) + count


@dataclass(frozen=True)
class Contrast:
    """A mean over the samples that a gate fired on, against the mean over the rest."""

    fired: float | None
    rest: float | None
    differs: bool


@dataclass(frozen=True)
class GateAccount:
    name: str
    enabled: bool
    threshold: float
    fired: int
    masked: int
    length: Contrast
    correct: Contrast


@dataclass(frozen=True)
class Explanation:
    total: SampleCounts
    steps: dict[int, SampleCounts]
    tasks: dict[str, SampleCounts]
    gates: list[GateAccount]
    failures: dict[str, int]
    """The commonest causes of `rollout_failed`."""


def explain(ledger: Ledger, steps: Iterable[int]) -> Explanation:
    total, failures, settings = SampleCounts(), Counter[str](), {}
    by_step: dict[int, SampleCounts] = defaultdict(SampleCounts)
    by_task: dict[str, SampleCounts] = defaultdict(SampleCounts)
    moments = {name: np.zeros((2, 2, 3)) for name in GATE_NAMES}  # [length, correct] × [fired, rest]
    for step in steps:
        table = ledger.table(step, _COLUMNS)
        settings = gate_settings(table)
        for (task, fate, cause), count in _entries(table).items():
            for books in (total, by_step[step], by_task[task]):
                books.enter(fate, cause, count)
        failures.update(table["failure"].drop_null().to_pylist())
        failures = Counter(dict(failures.most_common(_CAUSES_KEPT)))
        kept = table["dropped"].is_null().to_numpy()
        measures = [table[column].to_numpy().astype(np.float64) for column in ("length", "correct")]
        for name, sums in moments.items():
            fired = table[f"{name}_fired"].to_numpy()
            sums += [[_moments(values[rows & kept]) for rows in (fired, ~fired)] for values in measures]
    gates = [
        GateAccount(
            name,
            **settings[name],
            fired=int(length[0, 0]),
            masked=total.masked.get(name, 0),
            length=_contrast(*length),
            correct=_contrast(*correct),
        )
        for name, (length, correct) in moments.items()
        if name in settings
    ]
    return Explanation(total, dict(by_step), dict(by_task), gates, dict(failures.most_common(5)))


def _entries(table: pa.Table) -> Counter[tuple[str, str, str]]:
    rows = zip(*(table[name].to_pylist() for name in ("task", "fate", "reasons", "dropped")), strict=True)
    return Counter((task, fate, reasons[0] if reasons else dropped) for task, fate, reasons, dropped in rows)


def _moments(values: Floats) -> list[float]:
    return [len(values), float(values.sum()), float(np.square(values).sum())]


def _contrast(fired: Floats, rest: Floats) -> Contrast:
    means = [float(total / count) if count else None for count, total, _ in (fired, rest)]
    if means[0] is None or means[1] is None:
        return Contrast(means[0], means[1], differs=False)
    count, total, squares = fired + rest
    error = math.sqrt(max(0, squares / count - (total / count) ** 2) * (1 / fired[0] + 1 / rest[0]))
    return Contrast(means[0], means[1], differs=abs(means[0] - means[1]) > _STANDARD_ERRORS * error)
