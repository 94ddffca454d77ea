"""Applies `policy.hf_config_overrides` to the contents of a model's config.json."""

from collections.abc import Mapping
from typing import Any

from rl_core.errors import BadInput, nearest

OVERRIDES_KEY = "policy.hf_config_overrides"
_OLD_ROPE_OVERRIDES_KEYS = ("rope_scaling", "rope_theta")
_FIXED = ("model_type", "architectures", "quantization_config", "dtype", "torch_dtype")


def apply_overrides(settings: Mapping[str, Any], config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the changed settings. `config` is what transformers made of the unchanged ones.

    In a config that nests a language model, that model's keys may be given with or without `text_config`.
    """
    text_config = config.get_text_config()
    if text_config is config:
        return _apply(settings, config, overrides)
    inner = overrides.get("text_config", {})
    if not isinstance(inner, Mapping):
        raise BadInput(f"{OVERRIDES_KEY}.text_config should be a mapping, and is {inner!r:.60}.")
    outer = {key: value for key, value in overrides.items() if key != "text_config"}
    inner = {key: value for key, value in outer.items() if key in _known_keys(text_config)} | dict(inner)
    outer = {key: value for key, value in outer.items() if key not in inner or key in settings}
    changed_text = _apply(settings.get("text_config", {}), text_config, inner)
    return _apply(settings, config, outer) | {"text_config": changed_text}


def _apply(settings: Mapping[str, Any], config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    known = _known_keys(config) | set(settings)
    for key in overrides:
        if key in _FIXED:
            raise BadInput(f"{OVERRIDES_KEY} cannot change {key}.")
        if key not in known:
            raise BadInput(f"{OVERRIDES_KEY}: the model's config has no key {key}.{nearest(key, sorted(known))}")
    changed = dict(settings) | dict(overrides)
    if overrides.keys().isdisjoint({"rope_parameters", *_OLD_ROPE_OVERRIDES_KEYS}):
        return changed
    # Versions of transformers and vLLM differ in which spelling wins, so only one is kept.
    changed = {key: value for key, value in changed.items() if key not in _OLD_ROPE_OVERRIDES_KEYS}
    changed["rope_parameters"] = _rope_parameters(config.rope_parameters, overrides)
    if "max_position_embeddings" not in overrides:
        changed["max_position_embeddings"] = max(config.max_position_embeddings, _yarn_reach(changed))
    return changed


def _known_keys(config: Any) -> set[str]:
    keys = set(config.to_dict())
    return keys | set(_OLD_ROPE_OVERRIDES_KEYS) if "rope_parameters" in keys else keys


def _rope_parameters(present: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the model's RoPE settings with those of the overrides, in any of their spellings, on top."""
    changes: dict[str, Any] = {}
    for key in ("rope_scaling", "rope_parameters"):
        value = overrides.get(key, {})
        if not isinstance(value, Mapping | None):
            raise BadInput(f"{OVERRIDES_KEY}.{key} should be a mapping or null, and is {value!r:.60}.")
        changes |= {"rope_type": "default"} if value is None else value
    if "type" in changes:
        changes["rope_type"] = changes.pop("type")
    if "rope_theta" in overrides:
        changes["rope_theta"] = overrides["rope_theta"]
    kept = {key: value for key, value in present.items() if key != "type"}
    if "full_attention" not in present:
        return kept | changes
    by_layer_type = changes if changes.keys() <= present.keys() else {"full_attention": changes}
    return {kind: parameters | by_layer_type.get(kind, {}) for kind, parameters in kept.items()}


def _yarn_reach(settings: Mapping[str, Any]) -> int:
    """Returns the positions that YaRN covers. vLLM serves no more than `max_position_embeddings`, whatever that is."""
    rope = settings["rope_parameters"].get("full_attention", settings["rope_parameters"])
    if rope.get("rope_type") != "yarn":
        return 0
    for key in ("factor", "original_max_position_embeddings"):
        if not isinstance(rope.get(key), int | float):
            raise BadInput(f"{OVERRIDES_KEY}: YaRN needs a number for {key}.")
    return int(rope["factor"] * rope["original_max_position_embeddings"])
