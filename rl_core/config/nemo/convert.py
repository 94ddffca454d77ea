"""Converts a NeMo-RL recipe. Each of its keys is carried over, dropped with a reason, or listed as unsupported."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rl_core.config.base import default_of, flatten, has_named_entries, section_of
from rl_core.config.draft import Draft
from rl_core.config.nemo.conversion import Conversion
from rl_core.config.nemo.data import convert_datasets, convert_gym
from rl_core.config.nemo.generation import convert_async, convert_generator, convert_model
from rl_core.config.nemo.images import convert_images
from rl_core.config.nemo.rules import UNSUPPORTED_SECTIONS
from rl_core.config.nemo.stored import convert_stored_objective
from rl_core.config.nemo.trainer import convert_trainer, count_schedule_in_updates
from rl_core.config.nemo.variables import hide_variables, is_decoded_variable, restore_variables
from rl_core.config.operation.logger import TensorBoard, Wandb
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput, describe

# Winnow has these keys too, but NeMo-RL's values would mean something else or nothing. They are not copied as they are.
_NOT_COPIED = ("grpo.max_rollout_turns", "policy.sequence_packing", "logger", "data.train", "data.validation")
# In these sections `enabled: false` is itself a setting that Winnow needs.
_KEPT_WHEN_DISABLED = ("checkpointing", "policy.generation.colocated")
# These hold the settings of other programs, in which `enabled` is none of NeMo-RL's switches.
_PASSED_ON = ("env.nemo_gym.", "policy.generation.vllm_kwargs.", "policy.hf_config_overrides.")
_METRIC_NAMES = {
    "val:": "validation/",
    "train:": "train/",
    "total_reward/mean": "reward",
    "val_loss": "loss",
    "validation-default_loss": "loss",
}
_OBJECTIVES = ("grpo", "sft", "dpo")


def convert(file: str) -> Conversion:
    """Converts the NeMo-RL recipe in `file`, together with the files that it inherits from."""
    draft = Draft()
    draft.add_file(file, Path.cwd())
    return convert_draft(draft, file, Path.cwd())


def convert_draft(draft: Draft, file: str, project: Path, rules_version: int | None = None) -> Conversion:
    conversion = Conversion(Draft(hide_variables(draft.tree)).resolve())
    objectives = [section for section in _OBJECTIVES if isinstance(conversion.peek(section), dict)]
    if len(objectives) != 1 or not all(isinstance(conversion.peek(section), dict) for section in ("policy", "data")):
        raise BadInput(
            f"{file} is not a GRPO, SFT or DPO recipe: it needs the sections policy and data, and one of grpo, sft "
            "and dpo."
        )
    (objective,) = objectives
    is_stored = objective != "grpo"
    try:
        convert_trainer(conversion)
        convert_images(conversion)
        if is_stored:
            convert_stored_objective(conversion, objective)
        convert_async(conversion)
        _remove_optional_sections(conversion)
        _convert_renamed_keys(conversion)
        convert_model(conversion)
        convert_generator(conversion)
        convert_datasets(conversion, (project / Path(file).expanduser()).resolve().parent, is_stored=is_stored)
        convert_gym(conversion)
    except (TypeError, AttributeError, LookupError) as error:
        raise BadInput(f"{file} has a section in a shape that NeMo-RL does not use ({describe(error)}).") from None
    _copy_shared_keys(conversion, Recipe, "")
    for key, value in flatten(conversion.source).items():
        if value != {}:
            conversion.drop_or_refuse(key, value)
    _remove_invalid_values(conversion)
    if not is_stored:
        conversion.put("grpo.adv_estimator.std_of", "others")
        if rules_version != 1:
            count_schedule_in_updates(conversion)
    if conversion.recipe.get("cluster", {}).get("num_nodes", 1) != 1:
        conversion.notes.append("Set cluster.launcher, for example to slurm, or work pools, to reach the other nodes.")
    conversion.notes = list(dict.fromkeys(conversion.notes))
    conversion.recipe = restore_variables(_in_schema_order(conversion.recipe, Recipe))
    return conversion


def _remove_optional_sections(conversion: Conversion) -> None:
    """Drops each section that is disabled, and refuses each enabled one that Winnow does not support."""
    for key, enabled in flatten(conversion.source).items():
        section, _, name = key.rpartition(".")
        if name != "enabled" or section in _KEPT_WHEN_DISABLED or key.startswith(_PASSED_ON):
            continue
        if conversion.peek(section) is None:  # It was removed with a section that holds it.
            continue
        if not enabled:
            conversion.drop(section, "it is off")
        elif UNSUPPORTED_SECTIONS.fullmatch(section):
            conversion.take(section)
            conversion.refuse(section, "enabled")


def _convert_renamed_keys(conversion: Conversion) -> None:
    """Converts the estimator, checkpoint and tracker keys whose place or spelling differs in Winnow."""
    for name in ("normalize_rewards", "use_leave_one_out_baseline"):
        if conversion.peek(f"grpo.adv_estimator.{name}") is None:
            conversion.take(f"grpo.adv_estimator.{name}")
            conversion.move(f"grpo.{name}", f"grpo.adv_estimator.{name}")
    if not conversion.peek("checkpointing.enabled", True):
        conversion.take("checkpointing.enabled")
        conversion.drop("checkpointing", "it is off")
        conversion.put("checkpointing.enabled", False)
    if metric := conversion.take("checkpointing.metric_name"):
        for theirs, ours in _METRIC_NAMES.items():
            metric = metric.replace(theirs, ours)
        conversion.put("checkpointing.metric_name", metric)
    if conversion.peek("logger.mlflow_enabled"):
        for name in ("experiment_name", "run_name", "tracking_uri"):
            conversion.move(f"logger.mlflow.{name}", f"logger.mlflow.{name}")
    for tracker, section in (("wandb", Wandb), ("tensorboard", TensorBoard)):
        if conversion.peek(f"logger.{tracker}_enabled"):
            conversion.move(f"logger.{tracker}_enabled", f"logger.{tracker}_enabled")
            for name in section.model_fields:
                conversion.move(f"logger.{tracker}.{name}", f"logger.{tracker}.{name}")


def _copy_shared_keys(conversion: Conversion, model: type[BaseModel], prefix: str) -> None:
    """Moves the keys that NeMo-RL and Winnow share. Winnow's defaults are left out, which keeps the recipe short."""
    settings = conversion.peek(prefix.removesuffix(".")) if prefix else conversion.source
    if not isinstance(settings, dict):
        return
    for name, info in model.model_fields.items():
        key = prefix + name
        if key in _NOT_COPIED or name not in settings:
            continue
        section = section_of(info.annotation)
        if section and settings[name] is None:
            conversion.drop(key, "it is off")
        elif section and not has_named_entries(info.annotation):
            _copy_shared_keys(conversion, section, f"{key}.")
        else:
            value = settings.pop(name)
            is_unset = value is None and isinstance(default_of(info), dict | list)
            if value != default_of(info) and not is_unset:
                conversion.put(key, value)


def _in_schema_order(tree: Any, model: type[BaseModel] | None) -> Any:
    """Returns the settings with their keys in the order of the configuration reference."""
    if model is None or not isinstance(tree, dict):
        return tree
    ordered = {}
    for name, info in model.model_fields.items():
        if name in tree:
            section = None if has_named_entries(info.annotation) else section_of(info.annotation)
            ordered[name] = _in_schema_order(tree[name], section)
    return ordered


def _remove_invalid_values(conversion: Conversion) -> None:
    """Lists what Winnow's schema refuses. A single value is also taken out, which may show an error of its section."""
    converted = Conversion(source=conversion.recipe)  # Its `take` removes keys from the Winnow recipe.
    has_changed = True
    while has_changed:
        has_changed = False
        for error in _errors(conversion.recipe):
            key = ".".join(map(str, error["loc"])) or "recipe"
            refusal = error["msg"].removeprefix("Value error, ")
            if converted.has(key) and not isinstance(error["input"], dict):
                conversion.drop_or_refuse(key, converted.take(key), refusal)
                has_changed = True
            elif not any(other.startswith(key) for other in conversion.unsupported):
                conversion.unsupported[key] = f"as a whole: {refusal}"


def _errors(recipe: dict[str, Any]) -> list[ErrorDetails]:
    try:
        Recipe.model_validate(recipe)
    except ValidationError as failure:
        return [error for error in failure.errors() if not is_decoded_variable(error["input"])]
    return []
