"""Converts a NeMo-RL recipe. Each step takes the keys that it handles out of the source, so that none is overlooked."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rl_core.config.base import default_of, flatten, section_of, validate
from rl_core.config.data import DatasetOptions
from rl_core.config.loading import Draft, literal
from rl_core.config.nemo.rules import OTHER_ARCHITECTURES, UNSUPPORTED_SECTIONS, why_dropped, why_unsupported
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput, describe

type Tree = dict[str, Any]

MANDATORY = "???"
_OPTIMIZER = "policy.megatron_cfg.optimizer"
_SCHEDULER = "policy.megatron_cfg.scheduler"
# Winnow has these keys too, but NeMo-RL's values would mean something else or nothing. They are not copied as they are.
_NOT_COPIED = ("grpo.max_rollout_turns", "policy.sequence_packing", "logger", "data.train", "data.validation")
# In these sections `enabled: false` is itself a setting that Winnow needs.
_KEPT_WHEN_DISABLED = ("checkpointing", "policy.generation.colocated")
# Each key on the left is left out when it equals the key on the right.
_REDUNDANT_IF_EQUAL = {
    "policy.tokenizer.name": "policy.model_name",
    "policy.generation.val_temperature": "policy.generation.temperature",
    "policy.generation.vllm_cfg.max_model_len": "policy.max_total_sequence_length",
}


@dataclass
class Conversion:
    """A conversion in progress, and in the end its result. All keys are dotted."""

    source: Tree
    """The NeMo-RL settings that no step has taken yet."""
    recipe: Tree = field(default_factory=dict)
    """The Winnow recipe."""
    dropped: dict[str, str] = field(default_factory=dict)
    """The keys that were left out without changing what the run learns, each with the reason."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """The keys that Winnow cannot honour, each with its value and the reason."""

    def peek(self, key: str, default: Any = None) -> Any:
        """Returns a value from the source, or `default` if it is absent or null."""
        value: Any = self.source
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def take(self, key: str, default: Any = None) -> Any:
        """Removes a key from the source and returns its value, or `default` if it is absent or null."""
        parent, _, name = key.rpartition(".")
        section = self.peek(parent) if parent else self.source
        value = section.pop(name, None) if isinstance(section, dict) else None
        return default if value is None else value

    def put(self, key: str, value: Any) -> None:
        """Sets a key in the Winnow recipe."""
        *parents, name = key.split(".")
        section = self.recipe
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value

    def move(self, key: str, target: str) -> None:
        """Moves a value, if there is one, from `key` in the source to `target` in the recipe."""
        if self.peek(key) is not None:
            self.put(target, self.take(key))

    def drop(self, key: str, reason: str) -> None:
        """Removes a key or a whole section from the source, and lists every key in it as dropped."""
        if self.peek(key) is None:
            return
        for dropped_key in flatten({key: self.take(key)}):
            self.dropped[dropped_key] = reason

    def refuse(self, key: str, value: Any, reason: str | None = None) -> None:
        """Lists a key as unsupported."""
        self.unsupported[key] = f"{value!r:.80}: {reason or why_unsupported(key)}"

    def drop_or_refuse(self, key: str, value: Any, refusal: str | None = None) -> None:
        """Lists a key as dropped if the rules allow that, and otherwise as unsupported."""
        if reason := why_dropped(key, value):
            self.dropped[key] = reason
        else:
            self.refuse(key, value, refusal)


def convert(file: str) -> Conversion:
    """Converts the NeMo-RL recipe in `file`, together with the files that it inherits from."""
    draft = Draft()
    draft.add_file(file, Path.cwd())
    conversion = Conversion(draft.resolve())
    if not all(isinstance(conversion.peek(section), dict) for section in ("grpo", "policy", "data")):
        raise BadInput(f"{file} is not a GRPO recipe: it needs the sections grpo, policy and data.")
    try:
        _convert_trainer(conversion)
        _remove_optional_sections(conversion)
        _convert_renamed_keys(conversion)
        _convert_policy(conversion)
        _convert_datasets(conversion)
        _convert_gym(conversion)
    except (TypeError, AttributeError, LookupError) as error:
        raise BadInput(f"{file} has a section in a shape that NeMo-RL does not use ({describe(error)}).") from None
    _copy_shared_keys(conversion, Recipe, "")
    for key, value in flatten(conversion.source).items():
        if value != {}:
            conversion.drop_or_refuse(key, value)
    _remove_invalid_values(conversion)
    validate(Recipe, conversion.recipe, file)
    conversion.recipe = literal(_in_schema_order(conversion.recipe, Recipe))
    return conversion


def _convert_trainer(conversion: Conversion) -> None:
    """Converts the keys of the trainer that is enabled. NeMo-RL has two, each with its own optimizer keys."""
    dtensor_enabled = conversion.peek("policy.dtensor_cfg.enabled")
    if conversion.peek("policy.megatron_cfg.enabled", default=not dtensor_enabled):
        _convert_megatron_trainer(conversion)
    else:
        _convert_dtensor_trainer(conversion)


def _convert_megatron_trainer(conversion: Conversion) -> None:
    for key in ("policy.optimizer", "policy.scheduler"):
        conversion.drop(key, "it belongs to the DTensor trainer, which is off")
    clip_grad = conversion.take(f"{_OPTIMIZER}.clip_grad")
    if clip_grad is not None:
        conversion.source["policy"]["max_grad_norm"] = clip_grad or None  # In Megatron, 0 means no clipping.
    start_decay = conversion.peek(f"{_SCHEDULER}.start_weight_decay")
    end_decay = conversion.peek(f"{_SCHEDULER}.end_weight_decay")
    if start_decay is not None and start_decay == end_decay:
        conversion.drop(f"{_OPTIMIZER}.weight_decay", "the scheduler's weight decay replaces it")
        conversion.move(f"{_SCHEDULER}.start_weight_decay", f"{_OPTIMIZER}.weight_decay")
        conversion.move(f"{_SCHEDULER}.end_weight_decay", f"{_OPTIMIZER}.weight_decay")


def _convert_dtensor_trainer(conversion: Conversion) -> None:
    conversion.drop("policy.megatron_cfg", "it belongs to the Megatron trainer, which is off")
    conversion.move("policy.dtensor_cfg.tensor_parallel_size", "policy.megatron_cfg.tensor_model_parallel_size")
    conversion.move("policy.dtensor_cfg.activation_checkpointing", "policy.megatron_cfg.activation_checkpointing")
    conversion.put(f"{_OPTIMIZER}.use_distributed_optimizer", True)  # DTensor shards the optimizer too.
    learning_rate = conversion.peek("policy.optimizer.kwargs.lr", 0)
    conversion.move("policy.optimizer.kwargs.lr", f"{_OPTIMIZER}.lr")
    conversion.move("policy.optimizer.kwargs.weight_decay", f"{_OPTIMIZER}.weight_decay")
    conversion.move("policy.optimizer.kwargs.eps", f"{_OPTIMIZER}.adam_eps")
    for number, beta in enumerate(conversion.take("policy.optimizer.kwargs.betas", []), start=1):
        conversion.put(f"{_OPTIMIZER}.adam_beta{number}", beta)
    _convert_torch_schedule(conversion, learning_rate)


def _convert_torch_schedule(conversion: Conversion, learning_rate: float) -> None:
    """Converts a list of PyTorch schedulers into a linear warm-up and one decay, and refuses any other phase."""
    phases = conversion.take("policy.scheduler", [])
    if not isinstance(phases, list):
        phases = [phases]
    warmup_iters = 0
    for index, phase in enumerate(phases):
        class_name = phase.get("name", "").rpartition(".")[2]
        options = phase.get("kwargs") or {}
        if class_name == "LinearLR" and index == 0 and options.get("end_factor", 1) == 1:
            warmup_iters = options.get("total_iters", 5)  # The fallbacks are PyTorch's defaults.
            initial_rate = learning_rate * options.get("start_factor", 1 / 3)
            conversion.put(f"{_SCHEDULER}.lr_warmup_iters", warmup_iters)
            conversion.put(f"{_SCHEDULER}.lr_warmup_init", float(f"{initial_rate:.12g}"))  # Drops rounding noise.
        elif class_name == "CosineAnnealingLR":
            conversion.put(f"{_SCHEDULER}.lr_decay_style", "cosine")
            conversion.put(f"{_SCHEDULER}.lr_decay_iters", warmup_iters + options["T_max"])
            conversion.put(f"{_OPTIMIZER}.min_lr", options.get("eta_min", 0.0))
        else:
            factor = options.get("factor")
            keeps_rate = class_name == "ConstantLR" and factor == 1
            only_ends_warmup = phase.get("milestones") in ([], [warmup_iters])
            if not (keeps_rate or only_ends_warmup):
                conversion.refuse(f"policy.scheduler.{index}", phase, "Winnow has a linear warm-up, then one decay")


def _remove_optional_sections(conversion: Conversion) -> None:
    """Drops each section that is disabled, and refuses each enabled one that Winnow does not support."""
    for key, enabled in flatten(conversion.source).items():
        section, _, name = key.rpartition(".")
        if name != "enabled" or section in _KEPT_WHEN_DISABLED:
            continue
        if conversion.peek(section) is None:  # It was removed with a section that holds it.
            continue
        if not enabled:
            conversion.drop(section, "it is off")
        elif UNSUPPORTED_SECTIONS.fullmatch(section):
            conversion.take(section)
            conversion.refuse(section, "enabled")


def _convert_renamed_keys(conversion: Conversion) -> None:
    """Converts the estimator, checkpoint and MLflow keys whose place or spelling differs in Winnow."""
    for name in ("normalize_rewards", "use_leave_one_out_baseline"):
        if conversion.peek(f"grpo.adv_estimator.{name}") is None:
            conversion.move(f"grpo.{name}", f"grpo.adv_estimator.{name}")
    if metric := conversion.take("checkpointing.metric_name"):
        conversion.put("checkpointing.metric_name", metric.replace("val:", "validation/").replace("train:", "train/"))
    if not conversion.peek("checkpointing.enabled", True):
        conversion.drop("checkpointing", "it is off")
        del conversion.dropped["checkpointing.enabled"]
        conversion.put("checkpointing", {"enabled": False})
    if conversion.peek("logger.mlflow_enabled"):
        for name in ("experiment_name", "run_name", "tracking_uri"):
            conversion.move(f"logger.mlflow.{name}", f"logger.mlflow.{name}")


def _convert_policy(conversion: Conversion) -> None:
    """Keeps the pack size, drops the policy keys that Winnow does not need, and checks the model's name."""
    conversion.move("policy.sequence_packing.train_mb_tokens", "policy.sequence_packing.train_mb_tokens")
    for key, other_key in _REDUNDANT_IF_EQUAL.items():
        if conversion.peek(key) == conversion.peek(other_key):
            conversion.drop(key, f"it equals {other_key}")
    if conversion.peek("policy.generation.backend") != "vllm":
        conversion.drop("policy.generation.backend", "Winnow generates with vLLM")
    model_name = conversion.peek("policy.model_name", "")
    if OTHER_ARCHITECTURES.search(model_name):
        conversion.refuse("policy.model_name", model_name, "by its name, not of a model family that Winnow supports")


def _convert_datasets(conversion: Conversion) -> None:
    default = conversion.take("data.default", {})
    for split in ("train", "validation"):
        split_key = f"data.{split}"
        listed = conversion.take(split_key, [])
        if isinstance(listed, list):
            entries = {f"{split_key}.{index}": entry for index, entry in enumerate(listed)}
        else:
            entries = {split_key: listed}
        datasets = [_convert_dataset(conversion, key, entry, default) for key, entry in entries.items()]
        if len(datasets) == 1:
            conversion.put(split_key, datasets[0])
        elif datasets:
            conversion.put(split_key, datasets)


def _convert_dataset(conversion: Conversion, key: str, entry: Tree, default: Tree) -> Tree:
    """Returns the dataset at `key` as Winnow's, with the keys that it leaves out filled from `default`."""
    dataset = {"data_path": MANDATORY}
    for name, value in (default | entry).items():
        known_key = name in ("data_path", "split", "subset", *DatasetOptions.model_fields)
        unknown_env = name == "env_name" and value not in ("math", "nemo_gym")
        if value is None or not known_key or unknown_env:
            section = key if name in entry else "data.default"
            conversion.drop_or_refuse(f"{section}.{name}", value)
        elif name.endswith(("_path", "_file")) and Path(value).exists():
            dataset[name] = str(Path(value).absolute())  # NeMo-RL's paths are relative to the working folder.
        else:
            dataset[name] = value
    return dataset


def _convert_gym(conversion: Conversion) -> None:
    if not conversion.peek("env.nemo_gym.config_paths"):
        return
    conversion.move("env.nemo_gym.config_paths", "env.nemo_gym.config_paths")
    conversion.put("env.nemo_gym.python", MANDATORY)
    template_key = "env.nemo_gym.policy_model.responses_api_models.vllm_model.extra_body.chat_template_kwargs"
    if conversion.peek(template_key):  # Winnow renders the chat itself.
        tokenizer = conversion.source["policy"].setdefault("tokenizer", {})
        tokenizer["chat_template_kwargs"] = conversion.take(template_key)
    servers = [name for name, value in conversion.peek("env.nemo_gym").items() if isinstance(value, dict)]
    if servers:
        overrides = {name: conversion.take(f"env.nemo_gym.{name}") for name in servers}
        conversion.put("env.nemo_gym.overrides", overrides)


def _copy_shared_keys(conversion: Conversion, model: type[BaseModel], prefix: str) -> None:
    """Moves the keys that NeMo-RL and Winnow share. Winnow's defaults are left out, which keeps the recipe short."""
    settings = conversion.peek(prefix.removesuffix(".")) if prefix else conversion.source
    if not isinstance(settings, dict):
        return
    for name, info in model.model_fields.items():
        key = prefix + name
        if key in _NOT_COPIED or name not in settings:
            continue
        if section := section_of(info.annotation):
            _copy_shared_keys(conversion, section, f"{key}.")
        else:
            value = settings.pop(name)
            if value != default_of(info):
                conversion.put(key, value)


def _in_schema_order(tree: Any, model: type[BaseModel] | None) -> Any:
    """Returns the settings with their keys in the order of the configuration reference."""
    if model is None or not isinstance(tree, dict):
        return tree
    ordered = {}
    for name, info in model.model_fields.items():
        if name in tree:
            ordered[name] = _in_schema_order(tree[name], section_of(info.annotation))
    return ordered


def _remove_invalid_values(conversion: Conversion) -> None:
    """Takes each value that Winnow's schema refuses out of the recipe, and lists it as dropped or unsupported."""
    try:
        Recipe.model_validate(conversion.recipe)
    except ValidationError as failure:
        converted = Conversion(source=conversion.recipe)  # Its `take` removes keys from the Winnow recipe.
        for error in failure.errors():
            if error["type"] == "missing" or isinstance(error["input"], dict):  # No single value is at fault.
                continue
            key = ".".join(map(str, error["loc"]))
            refusal = error["msg"].removeprefix("Value error, ")
            conversion.drop_or_refuse(key, converted.take(key), refusal)
