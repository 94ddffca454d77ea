"""Sums up what a regrade has changed, and keeps its result beside the ledger."""

import heapq
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rl_core.analysis.details import details_at
from rl_core.analysis.explain import RewardMeans, reward_means
from rl_core.analysis.regrade.grader import Regrader
from rl_core.analysis.search import Place
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import Ledger, samples_of
from rl_core.system.files import atomic

_EXAMPLES = 3


@dataclass(frozen=True)
class Example:
    id: str
    reward_before: float
    reward: float
    reference: str | None
    reply: str


@dataclass(frozen=True)
class ValidationChange:
    step: int
    samples: int
    correct_before: int
    correct: int


@dataclass(frozen=True)
class Changes:
    changed_code: list[str]
    """The rewards whose code is not the run's."""
    before: RewardMeans
    after: RewardMeans
    validations: list[ValidationChange]
    examples: list[Example]
    """The samples whose reward has moved most, the latest first."""


def summarise(run: RunFolder, regraded: Ledger, regrader: Regrader, validation_steps: Iterable[int]) -> Changes:
    steps = regraded.steps()
    places = _most_changed(run.ledger, regraded, steps)
    pairs = zip(details_at(run, run.ledger, places), details_at(run, regraded, places), strict=True)
    return Changes(
        changed_code=regrader.changed_code(),
        before=reward_means(run.ledger, steps),
        after=reward_means(regraded, steps),
        validations=[] if regrader.validation_problem else [_validate(run, regrader, n) for n in validation_steps],
        examples=[Example(old.id, old.reward, new.reward, old.reference, old.reply) for old, new in pairs],
    )


def keep(run: RunFolder, regraded: Ledger) -> None:
    """Makes a regrade the run's table `regraded`, in the place of the last one."""
    with atomic(run.regraded.folder, durable=False) as partial:
        partial.mkdir()  # A copy of the temporary folder would be closed to other users, as that is.
        for file in map(regraded.path, regraded.steps()):
            shutil.copyfile(file, partial / file.name)


def _validate(run: RunFolder, regrader: Regrader, step: int) -> ValidationChange:
    before = samples_of(run.validation.table(step))
    after = regrader.grade(before, "validation")
    return ValidationChange(step, len(before), *(sum(each.correct for each in samples) for samples in (before, after)))


def _most_changed(before: Ledger, after: Ledger, steps: Sequence[int]) -> list[Place]:
    """A reward that appears or goes missing counts as the largest change."""
    largest: list[tuple[float, Place]] = []
    for step in steps:
        old, new = (ledger.table(step, ["reward"])[0].to_numpy() for ledger in (before, after))
        with np.errstate(invalid="ignore"):
            changes = np.where(np.isfinite(old) == np.isfinite(new), np.abs(new - old), np.inf)
        found = [(float(changes[row]), (step, row)) for row in np.flatnonzero(changes > 0).tolist()]
        largest = heapq.nlargest(_EXAMPLES, largest + found)
    return [place for _, place in largest]
