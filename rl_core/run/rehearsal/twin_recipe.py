"""Derives the recipe that a rehearsal trains: the same data, rewards, gates, loss and mode, at the least size."""

import math
import string
from pathlib import Path
from typing import Any

from rl_core.chat.tokenizer import load_tokenizer, tokenizer_repository
from rl_core.cluster.layout import Layout
from rl_core.config.policy.parallelism import Parallelism
from rl_core.config.recipe import Recipe
from rl_core.model.frozen.spec import NAME_KEYS, REVISION_KEYS
from rl_core.model.source import ModelSpec
from rl_core.model.twin import build_twin
from rl_core.system.files import hash_json

_REPLY_TOKENS = 32
_GROUP_SIZE = 4
_MOST_PROMPTS = 8
_PACK_TOKENS = 4096
_STOPPING_SHARE = 0.15
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "val_temperature", "val_top_p", "val_top_k", "stop_token_ids")
DATA_PARALLEL = "data_parallel_size"


def twin_settings(recipe: Recipe, model: ModelSpec, tracking_uri: str) -> dict[str, Any]:
    """Returns the settings of a run of one step on one rank, which reaches no other host."""
    settings = recipe.model_dump(mode="json")
    prompts = min(2 * len(recipe.data.train), _MOST_PROMPTS)
    course = settings[recipe.course.key]
    course |= {
        "max_num_steps": 1,
        "max_num_epochs": None,
        "val_period": 0,
        "val_at_start": None if not recipe.data.has_validation else False,
        "val_at_end": None,
    }
    if recipe.data.has_validation:
        course["max_val_samples"] = max(2, len(recipe.data.train) + len(recipe.data.validation))
    tokenizer = load_tokenizer(recipe.policy.tokenizer, model)
    policy = settings["policy"]
    policy |= _twin_policy(recipe, model, tokenizer)
    if recipe.generates:
        course |= _twin_rollouts(recipe, prompts)
        policy["generation"] = _twin_generation(recipe, tokenizer)
        policy["train_global_batch_size"] = prompts * _GROUP_SIZE // 2 if recipe.updates_per_step > 1 else None
    else:
        policy["train_global_batch_size"] = prompts
    for frozen in model.frozen:
        twin = str(_frozen_twin(frozen.model, tokenizer))
        for key, value in ((NAME_KEYS[frozen.role], twin), (REVISION_KEYS[frozen.role], None)):
            section, name = key.split(".")
            settings[section][name] = value
    settings["cluster"] = {}
    settings["checkpointing"] |= {"enabled": True, "save_period": 1, "keep_top_k": 0}
    settings["logger"]["mlflow"] |= {"tracking_uri": tracking_uri}
    settings["logger"] = {"mlflow": settings["logger"]["mlflow"]}  # A twin's metrics reach no other tracker.
    for environment in settings["env"].values():
        if isinstance(environment, dict) and "num_workers" in environment:
            environment["num_workers"] = min(2, environment["num_workers"])
    if recipe.env.nemo_gym.config_paths:
        settings["env"]["nemo_gym"] |= {"host": "127.0.0.1", "port": 0}
    return settings


def _twin_rollouts(recipe: Recipe, prompts: int) -> dict[str, Any]:
    grpo = recipe.grpo
    return {
        "num_prompts_per_step": prompts,
        "num_generations_per_prompt": _GROUP_SIZE,
        "val_num_generations_per_prompt": min(2, grpo.val_num_generations_per_prompt),
        "batch_multiplier": 2.0 if grpo.batch_multiplier != 1 else 1.0,
        "carry_over_groups": min(grpo.carry_over_groups, prompts),
        "random_rewards": True,
    }


def _twin_policy(recipe: Recipe, model: ModelSpec, tokenizer: Any) -> dict[str, Any]:
    policy = recipe.policy.model_dump(mode="json")
    tokenizer_folder = tokenizer_repository(recipe.policy.tokenizer, model).folder
    packing = policy["sequence_packing"]
    even_stages = dict.fromkeys(["num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"])
    return {
        "model_name": str(build_twin(model, len(tokenizer))),
        "revision": None,
        "hf_config_overrides": {},
        "precision": "float32",
        "kernels": "auto",
        "tokenizer": policy["tokenizer"] | {"name": str(tokenizer_folder), "revision": None},
        "sequence_packing": packing | {"train_mb_tokens": min(_PACK_TOKENS, recipe.policy.sequence_packing.tokens)},
        "megatron_cfg": policy["megatron_cfg"] | Parallelism().settings | even_stages,
    }


def _twin_generation(recipe: Recipe, tokenizer: Any) -> dict[str, Any]:
    generation = recipe.policy.generation
    return {
        **generation.model_dump(mode="json", include=set(_SAMPLING_KEYS)),
        "backend": "transformers",
        "max_new_tokens": _REPLY_TOKENS,
        "stop_strings": [*(generation.stop_strings or []), *_frequent_characters(tokenizer)],
    }


def _frozen_twin(model: ModelSpec, tokenizer: Any) -> Path:
    """Returns a twin that has the tokenizer, and other weights than the policy's twin even if their shapes agree."""
    seed = int(hash_json(sorted(tokenizer.get_vocab().items()))[:8], 16)
    folder = build_twin(model, len(tokenizer), seed)
    tokenizer.save_pretrained(folder)
    return folder


def _frequent_characters(tokenizer: Any) -> list[str]:
    """Returns stop strings that end a random model's replies after several tokens. It would hardly ever stop itself."""
    texts = tokenizer.batch_decode([[token] for token in range(0, len(tokenizer), 1 + len(tokenizer) // 4096)])
    wanted = _STOPPING_SHARE * len(texts)
    chosen = []
    for character in sorted(string.ascii_letters + string.digits, key=lambda each: sum(each in text for text in texts)):
        chosen.append(character)
        if sum(any(each in text for each in chosen) for text in texts) >= wanted:
            break
    return chosen


def step_layouts(recipe: Recipe, layout: Layout) -> list[dict[str, int]]:
    """Returns the layouts of the two steps. Between them they have each kind of parallelism in use, at size 2.

    Neither has more than four ranks. Experts are divided wherever a stage has two ranks.
    """
    parallelism = recipe.policy.megatron_cfg.parallelism
    sizes = {
        "tensor_model_parallel_size": parallelism.tensor,
        DATA_PARALLEL: parallelism.replicas(layout.ranks),
        "pipeline_model_parallel_size": parallelism.pipeline,
        "context_parallel_size": parallelism.context,
    }
    in_use = [kind for kind, size in sizes.items() if size > 1]
    half = math.ceil(len(in_use) / 2)
    layouts = []
    for kinds in (in_use[:half], in_use[half:] or in_use):
        step_layout = dict.fromkeys(kinds, 2)
        if parallelism.expert > 1 and set(kinds) - {"pipeline_model_parallel_size"}:
            step_layout["expert_model_parallel_size"] = 2
        layouts.append(step_layout)
    return layouts


def layout_overrides(layout: dict[str, int]) -> list[str]:
    ranks = math.prod(size for kind, size in layout.items() if kind != "expert_model_parallel_size")
    sizes = [f"policy.megatron_cfg.{kind}={size}" for kind, size in layout.items() if kind != DATA_PARALLEL]
    return [*sizes, f"cluster.gpus_per_node={ranks}"]
