"""A regression suite: recipes, the checks on each, and the metrics that are compared with earlier nightly runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator
from pydantic_core import ErrorDetails

from rl_core.analysis.audit.finding import Kind
from rl_core.config.base import Section, require, validate
from rl_core.config.draft import Draft
from rl_core.config.loading import BUNDLED, draft_of, recipe_label
from rl_core.config.paths import anchor_paths
from rl_core.config.yaml_text import parse_yaml
from rl_core.experiments.nightly.checks import parse_check
from rl_core.system.machine import Places


def _validate_check(check: str) -> str:
    parse_check(check)
    return check


type Check = Annotated[str, AfterValidator(_validate_check)]


class BaselineComparison(Section):
    """A metric to compare with earlier nightly runs, and how much worse it may be."""

    metric: str
    statistic: Literal["mean", "median", "last"] = "mean"
    higher_is_better: bool = True
    tolerance: NonNegativeFloat = 0.0
    """A run may always be this much worse than the baseline."""
    relative_tolerance: NonNegativeFloat = 0.05
    """A run may also be worse by this share of the baseline. The wider of the two tolerances applies."""
    pinned_run: str | None = None
    """The id of an MLflow run to compare with, instead of earlier nightly runs."""


class Entry(Section):
    """One recipe of a suite, with its own overrides and checks."""

    recipe: str
    name: str | None = None
    overrides: list[str] = Field(default_factory=list)
    timeout_s: PositiveFloat | None = None
    checks: list[Check] = Field(default_factory=list)
    compare: list[BaselineComparison] = Field(default_factory=list)
    fail_on: list[Kind] = Field(default_factory=list)
    """The kinds of finding that the run's audit must not have."""

    @property
    def label(self) -> str:
        return self.name or recipe_label(self.recipe)


class Suite(Section):
    """The contents of a suite file. Every key beside `recipes` applies to each recipe."""

    recipes: list[Entry] = Field(min_length=1)
    timeout_s: PositiveFloat = 4 * 3600.0
    checks: list[Check] = Field(default_factory=list)
    compare: list[BaselineComparison] = Field(default_factory=list)
    fail_on: list[Kind] = Field(default_factory=list)

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        labels = [entry.label for entry in self.recipes]
        for label in labels:
            require(labels.count(label) == 1, f"two recipes are called {label}: give each a `name`.")
        return self


def is_suite(name: str) -> bool:
    """Tells a suite's file from a recipe's. A bundled name is always a recipe's."""
    return "recipes" in draft_of(name).tree


def load_suite(name: str, overrides: Sequence[str] = (), project: Path | None = None) -> list[Entry]:
    """Reads a suite and returns its entries.

    Each entry is self-contained: it includes the suite's settings and `overrides`, and its paths are no longer
    relative to the suite file.
    """
    draft = Draft(library=BUNDLED / "suites")
    project = project or Places().project
    draft.add_file(name, project)
    folder = draft.find(name, project).parent

    def source_of(error: ErrorDetails) -> str:
        origin = draft.origin(error["loc"])
        return origin.label if origin else name

    suite = validate(Suite, draft.tree, source_of)
    return [_resolve_entry(entry, suite, folder, overrides) for entry in suite.recipes]


def _resolve_entry(entry: Entry, suite: Suite, folder: Path, overrides: Sequence[str]) -> Entry:
    recipe_file = folder / entry.recipe
    own_overrides = [_anchor_override(override, folder) for override in entry.overrides]
    return Entry(
        name=entry.label,
        recipe=str(recipe_file) if recipe_file.is_file() else entry.recipe,
        overrides=[*own_overrides, *overrides],
        timeout_s=entry.timeout_s or suite.timeout_s,
        checks=suite.checks + entry.checks,
        compare=suite.compare + entry.compare,
        fail_on=list(dict.fromkeys(suite.fail_on + entry.fail_on)),
    )


def _anchor_override(override: str, folder: Path) -> str:
    """Resolves the relative paths in an override against `folder`. An override that interpolates is left as it is."""
    key, _, text = override.partition("=")
    value = parse_yaml(f"value: {text}", f"override {key}")["value"]
    anchored = anchor_paths(value, lambda _: folder, tuple(key.lstrip("+").split(".")))
    if anchored == value or "${" in text:
        return override
    return f"{key}={json.dumps(anchored, ensure_ascii=False)}"
