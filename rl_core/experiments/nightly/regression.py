"""A night's results: whether a metric fell behind earlier nights, and the whole as a table and as JUnit."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import fmean, median, stdev
from xml.etree import ElementTree

from scipy.special import stdtrit

from rl_core.config.base import flatten
from rl_core.config.recipe import Recipe
from rl_core.experiments.nightly.checks import CheckOutcome, Values, finite_values
from rl_core.experiments.nightly.suite import BaselineComparison
from rl_core.system.files import hash_json

FEWEST_NIGHTS = 5
_LEVEL = 0.99
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class CheckResult:
    recipe: str
    check: str
    passed: bool
    detail: str


@dataclass
class NightlyResult:
    suite: str
    folder: Path
    checks: list[CheckResult] = field(default_factory=list)
    runs: dict[str, Path] = field(default_factory=dict)

    HEADER = ("recipe", "check", "result", "measured")

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def rows(self) -> list[tuple[str, ...]]:
        return [(c.recipe, c.check, "pass" if c.passed else "FAIL", c.detail) for c in self.checks]

    def summary(self) -> str:
        failed = [check for check in self.checks if not check.passed]
        if not failed:
            return f"The suite {self.suite} passed all {len(self.checks)} checks."
        first = failed[0]
        return (
            f"The suite {self.suite} failed {len(failed)} of {len(self.checks)} checks. "
            f"The first is {first.recipe}: {first.check} ({first.detail})"
        )

    def junit(self) -> str:
        root = ElementTree.Element("testsuites", name=self.suite)
        for recipe, group in groupby(self.checks, lambda check: check.recipe):
            checks = list(group)
            counts = {"tests": str(len(checks)), "failures": str(sum(not check.passed for check in checks))}
            suite = ElementTree.SubElement(root, "testsuite", counts, name=recipe)
            for check in checks:
                case = ElementTree.SubElement(suite, "testcase", classname=recipe, name=check.check)
                ElementTree.SubElement(case, "system-out" if check.passed else "failure").text = check.detail
        return _NOT_XML.sub("?", ElementTree.tostring(root, encoding="unicode", xml_declaration=True))


def baseline_key(recipe: Recipe) -> str:
    """Nights are comparable if this is the same. Seeds, places and changed defaults leave it alone."""
    settings = flatten(
        recipe.model_dump(mode="json", exclude_defaults=True, exclude={"logger": True, "grpo": {"seed"}})
    )
    named = {key: Path(value).name if str(value).startswith("/") else value for key, value in settings.items()}
    return hash_json({key: value for key, value in named.items() if value != {}})[:16]


def against_baseline(
    watched: BaselineComparison, series: Mapping[str, Values], earlier: Sequence[Values]
) -> CheckOutcome:
    """One-sided: a night fails only if it is worse than both the prediction interval and the tolerance allow."""
    try:
        value = _statistic(watched, finite_values(series, watched.metric))
    except ValueError as error:
        return CheckOutcome(False, str(error))
    history = [past for values in earlier if values and math.isfinite(past := _statistic(watched, values))]
    if watched.pinned_run and not history:
        return CheckOutcome(False, f"the pinned run has no finite {watched.metric}")
    if not watched.pinned_run and len(history) < FEWEST_NIGHTS:
        return CheckOutcome(True, f"{value:.6g}; no baseline ({len(history)} of {FEWEST_NIGHTS} nights)")
    centre, count = fmean(history), len(history)
    interval = float(stdtrit(count - 1, _LEVEL)) * stdev(history) * math.sqrt(1 + 1 / count) if count > 1 else 0.0
    margin = max(interval, watched.tolerance, watched.relative_tolerance * abs(centre))
    limit = centre - margin if watched.higher_is_better else centre + margin
    source = "the pinned run" if watched.pinned_run else f"{count} nights"
    passed = value >= limit if watched.higher_is_better else value <= limit
    return CheckOutcome(passed, f"{value:.6g}; limit {limit:.6g}, from {source} at {centre:.6g}")


def _statistic(watched: BaselineComparison, values: Values) -> float:
    if watched.statistic == "last":
        return values[max(values)]
    return fmean(values.values()) if watched.statistic == "mean" else median(values.values())
