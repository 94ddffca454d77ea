"""Describes the model that a recipe names, and refuses one that the trainer would get wrong."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, GenerationConfig

from rl_core.config.policy import Policy, Precision
from rl_core.config.policy.parallelism import SplitLimits
from rl_core.errors import BadInput
from rl_core.model.adapters import parts_by_layer
from rl_core.model.dequantise import METHODS
from rl_core.model.families import families
from rl_core.model.families.family import Experts, Family, head_size, key_heads
from rl_core.model.families.vision import Vision
from rl_core.model.fp8 import fp8_problem
from rl_core.model.hub import Repository, explaining_load_errors, open_repository
from rl_core.model.overrides import OVERRIDES_KEY, apply_overrides

if TYPE_CHECKING:
    from rl_core.model.frozen.spec import FrozenSpec

DEFAULT_CONTEXT = 4096
_KEY = "policy.model_name"
_QUANTISATION = "quantization_config"
_STATIC_ROPE = ("default", "linear", "llama3", "yarn", "proportional")  # The others change with a sequence's length.


@dataclass(frozen=True)
class ModelSpec:
    """The description of a model. Making one downloads no weights."""

    name: str
    """What the recipe calls it. The repository may be a changed copy, which has another name."""
    commit: str | None
    """The commit on the hub that `name` has. A folder has none."""
    repository: Repository
    settings: dict[str, Any]
    """The contents of its config.json as the engines must see it: with the overrides, and not quantised."""
    whole_config: Any
    """The checkpoint's transformers config, which may nest the language model's beside a vision tower's."""
    generation_config: Any
    precision: Precision
    context: int
    """The most tokens that a sample may have, prompt included."""
    generates_in_fp8: bool
    float32_logits: bool
    sees_images: bool = False
    """Whether the engines load its vision tower."""
    frozen: tuple["FrozenSpec", ...] = ()
    """The models that the trainer holds beside this one. `describe_models` adds them."""

    @property
    def config(self) -> Any:
        """The transformers config of the language model."""
        return self.whole_config.get_text_config()

    @property
    def folder(self) -> Path:
        """The local folder. For a model on the hub, it has the weights only after `weights_folder`."""
        return self.repository.folder

    def weights_folder(self) -> Path:
        """Downloads the weights if they are not here yet, and returns their folder."""
        self.repository.download_weights()
        return self.folder

    @property
    def family(self) -> Family:
        return _family_for_run(self.whole_config.model_type, self.sees_images)

    @property
    def vision(self) -> Vision | None:
        """It is None unless the run sees images."""
        return self.family.vision

    @property
    def experts(self) -> Experts | None:
        return self.family.experts(self.config)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32

    @property
    def head_size(self) -> int:
        return head_size(self.config)

    @property
    def rotary_width(self) -> int:
        """The number of entries of a head that RoPE rotates."""
        if self.family.rotary is None:
            return 0
        return int(self.head_size * self.config.rope_parameters.get("partial_rotary_factor", 1))

    @property
    def split_limits(self) -> SplitLimits:
        return self.family.split_limits(self.config)


def describe_model(policy: Policy) -> ModelSpec:
    """Reads the model's configs, checks that Winnow can train it, and chooses the precision and the context."""
    repository = open_repository(_KEY, policy.model_name, policy.revision)
    settings, whole_config = _load_config(repository, policy.hf_config_overrides)
    config = whole_config.get_text_config()
    config.tie_word_embeddings = config.tie_word_embeddings or whole_config.tie_word_embeddings
    sees_images = _sees_images(policy, whole_config, repository.folder)
    problems = chain(
        _unsupported_features(whole_config),
        _idle_settings(policy, whole_config),
        _vision_problems(policy, whole_config, sees_images=sees_images),
    )
    if problem := next(problems, None):
        raise BadInput(f"{_KEY}: {policy.model_name} {problem}.")
    if policy.megatron_cfg.peft.enabled:  # This refuses a target that the model does not have.
        parts_by_layer(families()[whole_config.model_type], config, policy.megatron_cfg.peft)
    if policy.generates_in_fp8:
        _check_fp8(policy, whole_config)
    limit = config.max_position_embeddings
    context = policy.max_total_sequence_length or min(limit, DEFAULT_CONTEXT)
    if context > limit:
        raise BadInput(
            f"policy.max_total_sequence_length is above the {limit} positions of {policy.model_name}. "
            "policy.hf_config_overrides can extend them."
        )
    return ModelSpec(
        name=repository.name,
        commit=repository.commit,
        repository=repository,
        settings=settings,
        whole_config=whole_config,
        generation_config=_load_generation_config(repository, config),
        precision=_choose_precision(policy),
        context=context,
        generates_in_fp8=policy.generates_in_fp8,
        float32_logits=policy.float32_logits,
        sees_images=sees_images,
    )


@cache
def _family_for_run(model_type: str, sees_images: bool) -> Family:
    return families()[model_type].for_run(sees_images=sees_images)


def find_quantisation(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the `quantization_config` in the contents of a config.json."""
    nested = settings.get("text_config") or {}
    quantisation: dict[str, Any] | None = settings.get(_QUANTISATION) or nested.get(_QUANTISATION)
    return quantisation


def read_settings(file: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files. transformers would pass over some of them if they are broken."""
    try:
        settings = json.loads(file.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise BadInput(f"{file} is not valid JSON in UTF-8: {error}. Mend the file, or download it again.") from None
    if not isinstance(settings, dict):
        raise BadInput(f"{file} should hold a JSON object, and holds {settings!r:.60}.")
    return settings


def _load_config(repository: Repository, overrides: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Returns the settings that the engines must see, and the transformers config that they make."""
    file = repository.folder / "config.json"
    if not file.exists():
        is_adapter = (repository.folder / "adapter_config.json").exists()
        advice = "Merge the adapter into its base model first." if is_adapter else "Name a Hugging Face model."
        raise BadInput(f"{_KEY}: {repository.name} has no config.json. {advice}")
    original = read_settings(file)
    model_type = original.get("model_type")
    if not isinstance(model_type, str) or model_type not in families():
        found = f"has the architecture {model_type}" if model_type else "has no model_type in its config.json"
        raise BadInput(f"{_KEY}: {repository.name} {found}; Winnow trains {', '.join(families())}.")
    with explaining_load_errors(_KEY, str(file)):
        config = AutoConfig.from_pretrained(repository.folder, trust_remote_code=False)
    if not (overrides or find_quantisation(original)):
        return original, config
    settings = apply_overrides(_without_quantisation(original, repository), config, overrides)
    with tempfile.TemporaryDirectory() as folder, explaining_load_errors(OVERRIDES_KEY, "the changed config"):
        Path(folder, "config.json").write_text(json.dumps(settings))
        return settings, AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_quantisation(settings: dict[str, Any], repository: Repository) -> dict[str, Any]:
    quantisation = find_quantisation(settings)
    method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
    if quantisation and method not in METHODS:
        raise BadInput(
            f"{_KEY}: {repository.name} has a {_QUANTISATION} with the method {method}; Winnow loads "
            f"{' and '.join(METHODS)}. Name the model from which it was made."
        )
    plain = {key: value for key, value in settings.items() if key != _QUANTISATION}
    if plain.get("text_config"):
        plain["text_config"] = _without_quantisation(plain["text_config"], repository)
    return plain


def _load_generation_config(repository: Repository, config: Any) -> Any:
    file = repository.folder / "generation_config.json"
    if not file.exists():
        return GenerationConfig.from_model_config(config)
    settings = read_settings(file)
    with explaining_load_errors(_KEY, str(file)):
        return GenerationConfig.from_dict(settings)


def _unsupported_features(whole_config: Any) -> Iterator[str]:
    family = families()[whole_config.model_type]
    config = whole_config.get_text_config()
    if key_heads(config) < 1 or config.num_attention_heads % key_heads(config):
        yield "has a num_key_value_heads in its config.json that does not divide its num_attention_heads"
    for parameters in _rope_parameters(config) if family.rotary else []:
        rope = parameters.get("rope_type", "default")
        if rope not in _STATIC_ROPE:
            yield f"uses {rope} RoPE scaling; Winnow supports {', '.join(_STATIC_ROPE)}"
    for entry, supported in family.required.items():
        value = getattr(config, entry, supported)
        if (list(value) if isinstance(value, tuple) else value) != supported:
            yield f"sets {entry} to {value}; Winnow supports {supported}"
    for feature in family.unsupported:
        if getattr(config, feature, None) or getattr(whole_config, feature, None):
            yield f"sets {feature}, which Winnow does not support"
    if problem := family.problem(config):
        yield problem


def _rope_parameters(config: Any) -> list[dict[str, Any]]:
    """Returns the model's RoPE settings. Some families have one set for each type of layer."""
    by_type = [value for value in config.rope_parameters.values() if isinstance(value, dict)]
    return by_type or [config.rope_parameters]


def _idle_settings(policy: Policy, whole_config: Any) -> Iterator[str]:
    """Yields a message for each setting that asks for something of routers that this model does not have."""
    experts = families()[whole_config.model_type].experts(whole_config.get_text_config())
    megatron = policy.megatron_cfg
    needs_experts = {
        "router_replay.enabled": policy.router_replay.enabled,
        "megatron_cfg.moe_router_load_balancing_type": megatron.aux_loss_coefficient,
    }
    for key, is_set in needs_experts.items():
        if is_set and not experts:
            yield f"has no experts, so policy.{key} would have no effect"
    if megatron.moe_router_bias_update_rate and not (experts and experts.score == "sigmoid"):
        yield "has no router with a bias, so policy.megatron_cfg.moe_router_bias_update_rate would have no effect"


def _sees_images(policy: Policy, whole_config: Any, folder: Path) -> bool:
    vision = families()[whole_config.model_type].vision
    if vision is None or policy.language_model_only:
        return False
    return not vision.is_optional or any(folder.glob("*processor_config.json"))


def _vision_problems(policy: Policy, whole_config: Any, *, sees_images: bool) -> Iterator[str]:
    """Yields a message for each setting about images that cannot work with this model."""
    vision = families()[whole_config.model_type].vision
    megatron = policy.megatron_cfg
    if vision and not vision.is_optional and policy.language_model_only:
        yield "is always loaded with its vision tower, so policy.language_model_only cannot be true"
    if not (vision and sees_images):
        needs_tower = {
            "processor_kwargs": policy.processor_kwargs,
            "megatron_cfg.freeze_vision_tower": not megatron.freeze_vision_tower,
        }
        for key, is_set in needs_tower.items():
            if is_set:
                yield f"is loaded without a vision tower and its processor, so policy.{key} would have no effect"
        return
    if megatron.peft.enabled and not megatron.freeze_vision_tower:
        yield "gets LoRA's adapters in its language model only, so policy.megatron_cfg.freeze_vision_tower must be true"
    levels = vision.deepstack(whole_config)
    first_stage, *_ = megatron.parallelism.layers_per_stage(whole_config.get_text_config().num_hidden_layers)
    if first_stage < levels:
        yield (
            f"adds image features to its first {levels} layers, and the first pipeline stage has {first_stage}. "
            "Raise policy.megatron_cfg.num_layers_in_first_pipeline_stage"
        )


def _check_fp8(policy: Policy, whole_config: Any) -> None:
    server = policy.generation.vllm_cfg
    family = families()[whole_config.model_type]
    whole_experts = server.expert_parallel_size > 1
    config = whole_config.get_text_config()
    if problem := fp8_problem(family, config, server.tensor_parallel_size, whole_experts=whole_experts):
        raise BadInput(f"policy.generation.vllm_cfg.precision is fp8, and {problem}")


def _choose_precision(policy: Policy) -> Precision:
    if policy.precision != "auto":
        return policy.precision
    return "bfloat16" if policy.generates_in_fp8 or policy.caches_in_fp8 else _fastest_precision()


def _fastest_precision() -> Precision:
    if torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    features = torch.cpu.get_capabilities()
    return "bfloat16" if features.get("avx512_bf16") or features.get("amx_bf16") else "float32"
