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
from rl_core.errors import BadInput, nearest
from rl_core.system.machine import Places

__all__ = ["BUNDLED", "draft_of", "load_recipe", "recipe_label", "stage_names"]


def load_recipe(
    source: str | Mapping[str, Any], overrides: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
) -> Recipe:
    """Loads and validates a recipe. `source` is a file, also NeMo-RL's, a bundled name, or a run's stored settings.

    A file with `stages` is named with one of them, as `FILE#STAGE`.
    `WINNOW_` variables do not apply to stored settings. `defaults` has values by dotted key, in the place of
    the schema's.
    """
    project = Places().project
    draft = Draft(library=BUNDLED)
    if isinstance(source, str):
        draft = draft_of(source)
        if "stages" in draft.tree:
            example = f"{source}#{stage_names(draft)[-1]}"
            raise BadInput(f"{source} has stages, and this takes a single recipe. Name one stage, as in {example}.")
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


def draft_of(source: str) -> Draft:
    """Reads a recipe's files, or those of the one stage that `FILE#STAGE` names."""
    project = Places().project
    draft = Draft(library=BUNDLED)
    file, mark, stage = source.rpartition("#")
    if not mark or (project / Path(source).expanduser()).is_file():
        draft.add_file(source, project)
        return draft
    draft.add_file(file, project)
    names = stage_names(draft) if "stages" in draft.tree else []
    if stage not in names:
        raise BadInput(f"{file} has no stage {stage}.{nearest(stage, names)}")
    return _stage_draft(draft, stage)


def stage_names(draft: Draft) -> list[str]:
    """Returns the names under `stages`, in their order."""
    stages = draft.tree["stages"]
    place = draft.origins["stages",].label
    if not (stages and isinstance(stages, dict) and all(isinstance(own, dict) for own in stages.values())):
        raise BadInput(f"{place}: `stages` should give each stage's name, with that stage's settings under it.")
    for name in stages:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
            raise BadInput(f"{place}: a stage's name is a letter and then letters, digits, - and _, not {name!r}.")
    return list(stages)


def _stage_draft(whole: Draft, stage: str) -> Draft:
    """Later sources win: the stage's `defaults`, the settings beside `stages`, and the stage's own."""
    shared = dict(whole.tree)
    own = dict(shared.pop("stages")[stage])
    draft = Draft(library=BUNDLED)
    parents = own.pop("defaults", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        draft.add_file(str(parent), whole.origins["stages", stage, "defaults"].folder)
    if "stages" in draft.tree or "stages" in own:
        raise BadInput(f"{whole.origins['stages', stage].label}: a stage cannot have stages of its own.")
    draft.merge(shared)
    draft.origins |= {key: origin for key, origin in whole.origins.items() if key[0] != "stages"}
    draft.merge(own)
    draft.origins |= {key[2:]: origin for key, origin in whole.origins.items() if key[:2] == ("stages", stage)}
    del draft.origins[()]
    return draft


def recipe_label(source: str) -> str:
    """Returns a recipe's short name. Only a YAML suffix is cut, because a bundled name may hold a dot."""
    return re.sub(r"\.ya?ml(?=$|#)", "", Path(source).name)
