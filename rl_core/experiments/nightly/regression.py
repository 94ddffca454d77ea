"""Compares a nightly run's metrics with earlier runs, and presents a suite's results as a table and as JUnit XML."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any
from xml.etree import ElementTree

from scipy.special import stdtrit

from rl_core.config.base import flatten
from rl_core.config.recipe import Recipe
from rl_core.experiments.nightly.checks import CheckOutcome, Values, finite_values
from rl_core.experiments.nightly.suite import BaselineComparison
from rl_core.system.files import hash_json

MIN_BASELINE_RUNS = 5
_PREDICTION_QUANTILE = 0.99
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class CheckResult:
    recipe: str
    check: str
    passed: bool
    detail: str


@dataclass
class NightlyResult:
    """The results of one run of a suite: every check, and the run folder of each recipe."""

    suite: str
    folder: Path
    checks: list[CheckResult] = field(default_factory=list)
    runs: dict[str, Path] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    """For a night that failed, lines that say what has changed since the last good one."""

    HEADER = ("recipe", "check", "result", "measured")

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def rows(self) -> list[tuple[str, ...]]:
        return [(check.recipe, check.check, "pass" if check.passed else "FAIL", check.detail) for check in self.checks]

    def summary(self) -> str:
        failed = [check for check in self.checks if not check.passed]
        if not failed:
            return f"The suite {self.suite} passed all {len(self.checks)} checks."
        first = failed[0]
        verdict = (
            f"The suite {self.suite} failed {len(failed)} of {len(self.checks)} checks. "
            f"The first is {first.recipe}: {first.check} ({first.detail})"
        )
        return "\n".join([verdict, *self.changes])

    def junit(self) -> str:
        root = ElementTree.Element("testsuites", name=self.suite)
        for recipe, group in groupby(self.checks, lambda check: check.recipe):
            checks = list(group)
            failures = sum(not check.passed for check in checks)
            counts = {"tests": str(len(checks)), "failures": str(failures)}
            suite = ElementTree.SubElement(root, "testsuite", counts, name=recipe)
            for check in checks:
                case = ElementTree.SubElement(suite, "testcase", classname=recipe, name=check.check)
                detail = ElementTree.SubElement(case, "system-out" if check.passed else "failure")
                detail.text = check.detail
        return _NOT_XML.sub("?", ElementTree.tostring(root, encoding="unicode", xml_declaration=True))


def baseline_key(recipe: Recipe) -> str:
    """Returns a hash of the recipe. Nightly runs with the same hash are comparable.

    The seed, the logger, the folders of files and a change to a default value do not affect it.
    """
    left_out: dict[str, Any] = {"logger": True, recipe.course.key: {"seed"}}
    settings = recipe.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
    hashed = {}
    for key, value in flatten(settings).items():
        if str(value).startswith("/"):
            hashed[key] = Path(value).name
        elif value != {}:
            hashed[key] = value
    return hash_json(hashed)[:16]


def against_baseline(
    comparison: BaselineComparison, series: Mapping[str, Values], earlier: Sequence[Values]
) -> CheckOutcome:
    """Compares a run's metric with its values in `earlier` runs.

    The test is one-sided. A run fails only if it is worse than both the prediction interval and the tolerance allow.
    """
    try:
        value = _statistic(comparison, finite_values(series, comparison.metric))
    except ValueError as error:
        return CheckOutcome(False, str(error))
    statistics = [_statistic(comparison, values) for values in earlier if values]
    history = [statistic for statistic in statistics if math.isfinite(statistic)]
    if comparison.pinned_run and not history:
        return CheckOutcome(False, f"the pinned run has no finite {comparison.metric}")
    if not comparison.pinned_run and len(history) < MIN_BASELINE_RUNS:
        return CheckOutcome(True, f"{value:.6g}; no baseline ({len(history)} of {MIN_BASELINE_RUNS} nights)")
    centre = fmean(history)
    margin = max(_prediction_margin(history), comparison.tolerance, comparison.relative_tolerance * abs(centre))
    if comparison.higher_is_better:
        limit = centre - margin
        passed = value >= limit
    else:
        limit = centre + margin
        passed = value <= limit
    source = "the pinned run" if comparison.pinned_run else f"{len(history)} nights"
    return CheckOutcome(passed, f"{value:.6g}; limit {limit:.6g}, from {source} at {centre:.6g}")


def _prediction_margin(history: Sequence[float]) -> float:
    """Returns the distance from the mean of `history` to the one-sided prediction limit for one more value."""
    count = len(history)
    if count < 2:
        return 0.0
    return float(stdtrit(count - 1, _PREDICTION_QUANTILE)) * stdev(history) * math.sqrt(1 + 1 / count)


def _statistic(comparison: BaselineComparison, values: Values) -> float:
    if comparison.statistic == "last":
        return values[max(values)]
    if comparison.statistic == "mean":
        return fmean(values.values())
    return median(values.values())
