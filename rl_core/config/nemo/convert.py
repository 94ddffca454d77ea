"""Takes keys out of a NeMo-RL recipe until none is left."""

from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rl_core.config.base import flatten, section_of, validate
from rl_core.config.data import DatasetOptions
from rl_core.config.loading import Draft, literal
from rl_core.config.nemo.rules import FEATURES, OTHER_ARCHITECTURES, why_dropped, why_unsupported
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput, describe

type Tree = dict[str, Any]

MANDATORY = "???"
_OPTIMIZER, _SCHEDULER = "policy.megatron_cfg.optimizer", "policy.megatron_cfg.scheduler"
# Under the same name, these would mean something else or nothing, so the rules decide.
_NOT_CARRIED = ("grpo.max_rollout_turns", "policy.sequence_packing", "logger", "data.train", "data.validation")


@dataclass
class Conversion:
    source: Tree
    recipe: Tree = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)

    def peek(self, key: str, default: Any = None) -> Any:
        value: Any = self.source
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def take(self, key: str, default: Any = None) -> Any:
        parent, _, name = key.rpartition(".")
        holder = self.peek(parent) if parent else self.source
        value = holder.pop(name, None) if isinstance(holder, dict) else None
        return default if value is None else value

    def put(self, key: str, value: Any) -> None:
        *parents, name = key.split(".")
        reduce(lambda node, part: node.setdefault(part, {}), parents, self.recipe)[name] = value

    def move(self, key: str, target: str) -> None:
        if self.peek(key) is not None:
            self.put(target, self.take(key))

    def drop(self, key: str, reason: str) -> None:
        if self.peek(key) is not None:
            self.dropped |= dict.fromkeys(flatten({key: self.take(key)}), reason)

    def refuse(self, key: str, value: Any, reason: str | None = None) -> None:
        self.unsupported[key] = f"{value!r:.80}: {reason or why_unsupported(key)}"

    def judge(self, key: str, value: Any) -> None:
        if reason := why_dropped(key, value):
            self.dropped[key] = reason
        else:
            self.refuse(key, value)


def convert(file: str) -> Conversion:
    draft = Draft()
    draft.add_file(file, Path.cwd())
    work = Conversion(draft.resolve())
    if not all(isinstance(work.peek(section), dict) for section in ("grpo", "policy", "data")):
        raise BadInput(f"{file} is not a GRPO recipe: it needs the sections grpo, policy and data.")
    try:
        for step in (_trainer_backend, _disabled, _renamed, _datasets, _gym):
            step(work)
    except (TypeError, AttributeError, LookupError) as error:
        raise BadInput(f"{file} has a section in a shape that NeMo-RL does not use ({describe(error)}).") from None
    _carry(work, Recipe, "")
    for key, value in flatten(work.source).items():
        if value != {}:
            work.judge(key, value)
    _refuse_invalid(work, file)
    work.recipe = literal(_in_schema_order(work.recipe, Recipe))
    return work


def _trainer_backend(work: Conversion) -> None:
    """NeMo-RL has two trainers, each with its own optimizer keys. Those of the enabled one count."""
    if work.peek("policy.megatron_cfg.enabled", not work.peek("policy.dtensor_cfg.enabled")):
        for key in ("policy.optimizer", "policy.scheduler"):
            work.drop(key, "it belongs to the DTensor trainer, which is off")
        if (clip := work.take(f"{_OPTIMIZER}.clip_grad")) is not None:
            work.source["policy"]["max_grad_norm"] = clip or None
        start, end = (work.peek(f"{_SCHEDULER}.{side}_weight_decay") for side in ("start", "end"))
        if start is not None and start == end:
            work.drop(f"{_OPTIMIZER}.weight_decay", "the scheduler's weight decay replaces it")
            for side in ("start", "end"):
                work.move(f"{_SCHEDULER}.{side}_weight_decay", f"{_OPTIMIZER}.weight_decay")
        return
    work.drop("policy.megatron_cfg", "it belongs to the Megatron trainer, which is off")
    work.move("policy.dtensor_cfg.tensor_parallel_size", "policy.megatron_cfg.tensor_model_parallel_size")
    work.move("policy.dtensor_cfg.activation_checkpointing", "policy.megatron_cfg.activation_checkpointing")
    work.put(f"{_OPTIMIZER}.use_distributed_optimizer", True)  # DTensor shards the optimizer too
    rate = work.peek("policy.optimizer.kwargs.lr", 0)
    for name, ours in {"lr": "lr", "weight_decay": "weight_decay", "eps": "adam_eps"}.items():
        work.move(f"policy.optimizer.kwargs.{name}", f"{_OPTIMIZER}.{ours}")
    for number, beta in enumerate(work.take("policy.optimizer.kwargs.betas", []), start=1):
        work.put(f"{_OPTIMIZER}.adam_beta{number}", beta)
    _torch_schedule(work, rate)


def _torch_schedule(work: Conversion, rate: float) -> None:
    phases, warm_up = work.take("policy.scheduler", []), 0
    for number, phase in enumerate(phases if isinstance(phases, list) else [phases]):
        kind, options = phase.get("name", "").rpartition(".")[2], phase.get("kwargs") or {}
        if kind == "LinearLR" and number == 0 and options.get("end_factor", 1) == 1:
            work.put(f"{_SCHEDULER}.lr_warmup_iters", warm_up := options.get("total_iters", 5))
            work.put(f"{_SCHEDULER}.lr_warmup_init", float(f"{rate * options.get('start_factor', 1 / 3):.12g}"))
        elif kind == "CosineAnnealingLR":
            work.put(f"{_SCHEDULER}.lr_decay_style", "cosine")
            work.put(f"{_SCHEDULER}.lr_decay_iters", warm_up + options["T_max"])
            work.put(f"{_OPTIMIZER}.min_lr", options.get("eta_min", 0.0))
        elif (kind, options.get("factor")) != ("ConstantLR", 1) and phase.get("milestones") not in ([], [warm_up]):
            work.refuse(f"policy.scheduler.{number}", phase, "Winnow has a linear warm-up, then one decay")


def _disabled(work: Conversion) -> None:
    for key, enabled in flatten(work.source).items():
        section, _, name = key.rpartition(".")
        if (
            name != "enabled"
            or work.peek(section) is None
            or section in ("checkpointing", "policy.generation.colocated")
        ):
            continue
        if not enabled:
            work.drop(section, "it is off")
        elif FEATURES.fullmatch(section):
            work.take(section)
            work.refuse(section, "enabled")


def _renamed(work: Conversion) -> None:
    for name in ("normalize_rewards", "use_leave_one_out_baseline"):
        if work.peek(f"grpo.adv_estimator.{name}") is None:
            work.move(f"grpo.{name}", f"grpo.adv_estimator.{name}")
    if metric := work.take("checkpointing.metric_name"):
        work.put("checkpointing.metric_name", metric.replace("val:", "validation/").replace("train:", "train/"))
    if not work.peek("checkpointing.enabled", True):
        work.drop("checkpointing", "it is off")
        del work.dropped["checkpointing.enabled"]
        work.put("checkpointing", {"enabled": False})
    if work.peek("logger.mlflow_enabled"):
        for name in ("experiment_name", "run_name", "tracking_uri"):
            work.move(f"logger.mlflow.{name}", f"logger.mlflow.{name}")
    work.move("policy.sequence_packing.train_mb_tokens", "policy.sequence_packing.train_mb_tokens")
    same = {
        "policy.tokenizer.name": "policy.model_name",
        "policy.generation.val_temperature": "policy.generation.temperature",
    }
    for key, other in (same | {"policy.generation.vllm_cfg.max_model_len": "policy.max_total_sequence_length"}).items():
        if work.peek(key) == work.peek(other):
            work.drop(key, f"it equals {other}")
    if work.peek("policy.generation.backend") != "vllm":
        work.drop("policy.generation.backend", "Winnow generates with vLLM")
    if OTHER_ARCHITECTURES.search(model := work.peek("policy.model_name", "")):
        work.refuse("policy.model_name", model, "by its name, not a dense Llama, Qwen2 or Qwen3")


def _datasets(work: Conversion) -> None:
    default = work.take("data.default", {})
    for split in ("train", "validation"):
        listed = work.take(f"data.{split}", [])
        places = (
            {f"data.{split}.{n}": e for n, e in enumerate(listed)}
            if isinstance(listed, list)
            else {f"data.{split}": listed}
        )
        if converted := [_dataset(work, place, entry, default) for place, entry in places.items()]:
            work.put(f"data.{split}", converted if converted[1:] else converted[0])


def _dataset(work: Conversion, place: str, entry: Tree, default: Tree) -> Tree:
    dataset = {"data_path": MANDATORY}
    for name, value in (default | entry).items():
        known = name in ("data_path", "split", "subset", *DatasetOptions.model_fields)
        if value is None or not known or (name == "env_name" and value not in ("math", "nemo_gym")):
            work.judge(f"{place if name in entry else 'data.default'}.{name}", value)
        elif name.endswith(("_path", "_file")) and Path(value).exists():  # NeMo-RL's are relative to where it runs
            dataset[name] = str(Path(value).absolute())
        else:
            dataset[name] = value
    return dataset


def _gym(work: Conversion) -> None:
    if not work.peek("env.nemo_gym.config_paths"):
        return
    work.move("env.nemo_gym.config_paths", "env.nemo_gym.config_paths")
    work.put("env.nemo_gym.python", MANDATORY)
    rendering = "env.nemo_gym.policy_model.responses_api_models.vllm_model.extra_body.chat_template_kwargs"
    if work.peek(rendering):  # Winnow renders the chat itself
        work.source["policy"].setdefault("tokenizer", {})["chat_template_kwargs"] = work.take(rendering)
    if servers := [name for name, value in work.peek("env.nemo_gym").items() if isinstance(value, dict)]:
        work.put("env.nemo_gym.overrides", {name: work.take(f"env.nemo_gym.{name}") for name in servers})


def _carry(work: Conversion, model: type[BaseModel], prefix: str) -> None:
    """Keys that both have. A value that is Winnow's default too is left out, which keeps the recipe short."""
    for name, info in model.model_fields.items():
        key, holder = prefix + name, work.peek(prefix[:-1]) if prefix else work.source
        if key in _NOT_CARRIED or not isinstance(holder, dict) or name not in holder:
            continue
        if section := section_of(info.annotation):
            _carry(work, section, f"{key}.")
        elif (value := holder.pop(name)) != info.get_default(call_default_factory=True):
            work.put(key, value)


def _in_schema_order(tree: Any, model: type[BaseModel] | None) -> Any:
    if not (model and isinstance(tree, dict)):
        return tree
    fields = model.model_fields
    return {name: _in_schema_order(tree[name], section_of(fields[name].annotation)) for name in fields if name in tree}


def _refuse_invalid(work: Conversion, file: str) -> None:
    try:
        Recipe.model_validate(work.recipe)
    except ValidationError as error:
        for fault in error.errors():
            key, ours = ".".join(map(str, fault["loc"])), Conversion(work.recipe)
            if fault["type"] != "missing" and not isinstance(fault["input"], dict):
                value, reason = ours.take(key), fault["msg"].removeprefix("Value error, ")
                if harmless := why_dropped(key, value):
                    work.dropped[key] = harmless
                else:
                    work.refuse(key, value, reason)
    validate(Recipe, work.recipe, file)
