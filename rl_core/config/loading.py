"""Loads a recipe. Later sources win: defaults, parent files, the file, `WINNOW_` variables, overrides."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_core.config.draft import BUNDLED, Draft
from rl_core.config.nemo.direct import is_nemo_recipe, load_nemo_recipe
from rl_core.config.objectives.sections import objective_defaults
from rl_core.config.recipe import Recipe
from rl_core.config.references import loadable, with_references
from rl_core.system.machine import Places

__all__ = ["BUNDLED", "load_recipe", "recipe_label"]


def load_recipe(
    source: str | Mapping[str, Any], overrides: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
) -> Recipe:
    """Loads and validates a recipe. `source` is a file, also NeMo-RL's, a bundled name, or a run's stored settings.

    `WINNOW_` variables do not apply to stored settings. `defaults` has values by dotted key, in the place of
    the schema's.
    """
    project = Places().project
    draft = Draft(library=BUNDLED)
    if isinstance(source, str):
        draft.add_file(source, project)
        if is_nemo_recipe(draft):
            return load_nemo_recipe(draft, source, overrides, project, defaults or {})
        draft.add_environment(project)
    else:
        draft.merge(loadable(source))
    for override in overrides:
        draft.add_override(override, project)
    draft.set_defaults(defaults or {})
    draft.set_defaults(objective_defaults(draft.tree))
    return with_references(draft.build(Recipe), draft.tree)


def recipe_label(source: str) -> str:
    """Returns a recipe's short name. Only a YAML suffix is cut, because a bundled name may hold a dot."""
    return re.sub(r"\.ya?ml$", "", Path(source).name)
