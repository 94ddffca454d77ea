"""Loads a NeMo-RL recipe where one of Winnow's own is expected."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_core.config.base import flatten, section_at
from rl_core.config.draft import BUNDLED, Draft, Origin
from rl_core.config.nemo.conversion import Conversion
from rl_core.config.nemo.convert import convert_draft
from rl_core.config.recipe import Recipe
from rl_core.config.references import with_references
from rl_core.errors import BadInput

_ONLY_IN_NEMO = re.compile(
    r"policy\.(dtensor_cfg\..*|megatron_cfg\.enabled|optimizer.*|\w+_micro_batch_size|logprob_batch_size)"
    r"|logger\.(log_dir|mlflow_enabled|swanlab_enabled)|checkpointing\.checkpoint_dir|grpo\.val_batch_size"
)
_NOTHING_TO_DO_WITH_NEMO = re.compile(r"env\.(?!math\b|nemo_gym\b|should_)|(grpo|sft|dpo)\.gates\b|logger\.mlflow\b")


def is_nemo_recipe(draft: Draft) -> bool:
    """One such setting is more likely a mistake in a recipe of Winnow's, and so is any beside a bundled parent."""
    settings = {tuple(key.split(".")[:2]) for key in flatten(draft.tree) if _ONLY_IN_NEMO.fullmatch(key)}
    return len(settings) > 1 and all(origin.folder != BUNDLED.resolve() for origin in draft.origins.values())


def load_nemo_recipe(
    source: Draft, file: str, overrides: Sequence[str], project: Path, defaults: Mapping[str, Any]
) -> Recipe:
    """Converts a recipe and applies the overrides, which may have NeMo-RL's keys or Winnow's.

    One of NeMo-RL's is applied before the conversion, so that the values that refer to it follow.
    """
    keys = {override: override.strip().lstrip("+~").partition("=")[0] for override in overrides}
    before = [override for override in overrides if _is_for_nemo(keys[override], source)]
    for override in before:
        source.add_override(override, project)
    conversion = convert_draft(source, file, project, defaults.get("data.rules_version"))
    if conversion.unsupported:
        lines = [f"{key} = {reason}" for key, reason in conversion.unsupported.items()]
        raise BadInput("\n  ".join([f"{file} is a NeMo-RL recipe, and Winnow does not support:", *lines]))

    draft = Draft(conversion.recipe, origins={(section,): Origin(file, project) for section in conversion.recipe})
    draft.add_environment(project)
    for override in overrides:
        key = keys[override]
        reasons = [reason for name, reason in conversion.dropped.items() if f"{name}.".startswith(f"{key}.")]
        if override not in before or (reasons and _is_winnows(key) and not override.startswith("~")):
            draft.add_override(override, project)
        elif key in conversion.dropped:
            conversion.notes.append(f"The override of {key} has no effect: {reasons[0]}.")
    draft.set_defaults(defaults)
    return with_references(draft.build(Recipe), draft.tree).with_import_notes(conversion.notes)


def _is_for_nemo(key: str, source: Draft) -> bool:
    if _NOTHING_TO_DO_WITH_NEMO.match(key) or key in ("data.train", "data.validation") or key.endswith(".env_name"):
        return False
    return Conversion(source.tree).has(key) or not _is_winnows(key)


def _is_winnows(key: str) -> bool:
    return all(section is None or name in section.model_fields for section, name in section_at(Recipe, key.split(".")))
