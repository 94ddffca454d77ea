"""A regression suite: recipes, the checks on each, and the metrics that are compared with earlier nights."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from rl_core.config.base import Section, require, validate
from rl_core.config.loading import BUNDLED, Draft, parse_yaml, recipe_label
from rl_core.config.paths import anchor_paths
from rl_core.experiments.nightly.checks import parse_check
from rl_core.system.machine import Places


def _parsed(check: str) -> str:
    parse_check(check)
    return check


type Check = Annotated[str, AfterValidator(_parsed)]


class BaselineComparison(Section):
    metric: str
    statistic: Literal["mean", "median", "last"] = "mean"
    higher_is_better: bool = True
    tolerance: NonNegativeFloat = 0.0
    """A night may always be this much worse than the baseline."""
    relative_tolerance: NonNegativeFloat = 0.05
    """Likewise, as a share of the baseline. The wider of the two counts."""
    pinned_run: str | None = None
    """An MLflow run id to compare with, instead of earlier nights."""


class Entry(Section):
    recipe: str
    name: str | None = None
    overrides: list[str] = Field(default_factory=list)
    timeout_s: PositiveFloat | None = None
    checks: list[Check] = Field(default_factory=list)
    compare: list[BaselineComparison] = Field(default_factory=list)

    @property
    def label(self) -> str:
        return self.name or recipe_label(self.recipe)


class Suite(Section):
    """Its own `checks`, `compare` and `timeout_s` apply to every recipe."""

    recipes: list[Entry] = Field(min_length=1)
    timeout_s: PositiveFloat = 4 * 3600.0
    checks: list[Check] = Field(default_factory=list)
    compare: list[BaselineComparison] = Field(default_factory=list)

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        labels = [entry.label for entry in self.recipes]
        for label in labels:
            require(labels.count(label) == 1, f"two recipes are called {label}: give each a `name`.")
        return self


def load_suite(name: str, overrides: Sequence[str] = (), project: Path | None = None) -> list[Entry]:
    """Each entry stands alone: with the suite's settings, `overrides`, and paths that no longer need the file."""
    draft = Draft(library=BUNDLED / "suites")
    project = project or Places().project
    draft.add_file(name, project)
    folder = draft.find(name, project).parent
    suite = validate(Suite, draft.tree, lambda key: at.label if (at := draft.origin(key)) else name)
    return [
        Entry(
            name=entry.label,
            recipe=str(folder / entry.recipe) if (folder / entry.recipe).is_file() else entry.recipe,
            overrides=[*(_anchored(override, folder) for override in entry.overrides), *overrides],
            timeout_s=entry.timeout_s or suite.timeout_s,
            checks=suite.checks + entry.checks,
            compare=suite.compare + entry.compare,
        )
        for entry in suite.recipes
    ]


def _anchored(override: str, folder: Path) -> str:
    key, _, text = override.partition("=")
    value = parse_yaml(f"value: {text}", f"override {key}")["value"]
    anchored = anchor_paths(value, lambda _: folder, tuple(key.lstrip("+").split(".")))
    return override if anchored == value or "${" in text else f"{key}={json.dumps(anchored, ensure_ascii=False)}"
