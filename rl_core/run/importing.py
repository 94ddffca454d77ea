"""Checks a converted NeMo-RL recipe against its model's config, where that can be had."""

from pydantic import ValidationError

from rl_core.config.nemo.conversion import MANDATORY, Conversion
from rl_core.config.nemo.rules import OTHER_ARCHITECTURES
from rl_core.config.nemo.trainer import NEAREST_LAYOUT
from rl_core.config.recipe import Recipe
from rl_core.config.yaml_text import parse_yaml
from rl_core.errors import BadInput
from rl_core.model.hub import open_repository

_KEY = "policy.model_name"
_BIAS_RATE = "policy.megatron_cfg.moe_router_bias_update_rate"
_USUAL_CARD = "h100-80gb"


def check_against_model(conversion: Conversion) -> None:
    """Lists an architecture or a layout that cannot work as unsupported. Without a config, it goes by the name."""
    name = conversion.recipe.get("policy", {}).get("model_name", MANDATORY)
    try:
        open_repository(_KEY, name)
    except BadInput:
        conversion.notes.append(f"The config of {name} cannot be had here, so its layout is not checked.")
        if OTHER_ARCHITECTURES.search(name):
            conversion.refuse(_KEY, name, "by its name, not of a model family that Winnow supports")
        return
    try:
        recipe = Recipe.model_validate(conversion.recipe)
    except ValidationError:  # Its errors are listed already, or a number comes from a variable.
        conversion.notes.append("The layout is not checked, because the recipe is not complete here.")
    else:
        _check_model_and_layout(conversion, recipe)


def _check_model_and_layout(conversion: Conversion, recipe: Recipe) -> None:
    from rl_core.model.source import describe_model  # These load torch and transformers.
    from rl_core.run.memory.fit import check_fit
    from rl_core.run.memory.footprint import layout_on_gpus, with_settings

    key = _KEY
    try:
        plain = with_settings(recipe, {_BIAS_RATE: 0.0})
        if recipe != plain and not describe_model(plain.policy).experts:
            conversion.put(_BIAS_RATE, 0.0)
            conversion.dropped[_BIAS_RATE] = "the model has no router"
            recipe = plain
        model = describe_model(recipe.policy)
        key = "policy.megatron_cfg"
        layout_on_gpus(recipe, model)
    except BadInput as error:
        conversion.unsupported[key] = f"{recipe.policy.model_name!r}: {error}"
        return
    if NEAREST_LAYOUT not in conversion.notes:
        return
    overrides = check_fit(recipe, model, _USUAL_CARD).overrides
    if overrides and not any(override.startswith("cluster.") for override in overrides):
        conversion.notes.append(f"To fit an {_USUAL_CARD} by the estimate, that layout has {' '.join(overrides)}.")
        for override in overrides:
            changed_key, _, value = override.partition("=")
            conversion.put(changed_key, parse_yaml(f"value: {value}", override)["value"])
