"""Works out what a recipe means on this machine: the model, its chat format, the layout and the memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from rl_core.chat.template import Chat
from rl_core.chat.tokenizer import check_same_vocabulary, tokenizer_repository
from rl_core.cluster.layout import Layout, plan_layout
from rl_core.config.recipe import Recipe
from rl_core.generator.vllm.images import check_tile_size
from rl_core.model.checkpoint import check_weights
from rl_core.model.files import weight_files
from rl_core.model.frozen.checks import check_frozen, check_frozen_see_images
from rl_core.model.frozen.spec import describe_frozen, describe_models
from rl_core.model.hub import Repository
from rl_core.model.source import ModelSpec
from rl_core.run.memory.budget import Budget, divide_card, plain_budget
from rl_core.run.memory.estimate import Estimate, estimate_needs
from rl_core.run.memory.footprint import with_pack_tokens
from rl_core.system.hardware import describe_hardware

_LEAST_REPLY_TOKENS = 1024
"""The room for a reply after the longest prompt, if the recipe does not limit replies."""


@dataclass(frozen=True)
class Plan:
    model: ModelSpec
    tokenizer_source: Repository
    chat: Chat
    layout: Layout
    pack_tokens: int
    """The most tokens in one of the trainer's packs, with `auto` resolved."""
    estimate: Estimate
    hardware: str
    gpu_gib: float | None
    """The memory of each GPU, if this machine has any."""
    replays_routes: bool
    """The generator must return the experts that it chose."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """For each automatic choice that failed its proof at the start, the reason."""

    @property
    def budget(self) -> Budget:
        return Budget(self.pack_tokens, self.layout)

    def fitted_to(self, recipe: Recipe, longest_prompt: int) -> "Plan":
        return replace(self, model=fit_context(self.model, recipe, longest_prompt)).budgeted(recipe)

    def without_idle_tower(self, recipe: Recipe, *, data_has_images: bool) -> "Plan":
        """Leaves out a vision tower that the model can do without, if nothing asks for it."""
        policy = recipe.policy
        if data_has_images:
            check_frozen_see_images(self.model)
        has_settings = bool(policy.processor_kwargs) or not policy.megatron_cfg.freeze_vision_tower
        is_wanted = data_has_images or has_settings or policy.language_model_only is False
        if is_wanted or not (self.model.vision and self.model.vision.is_optional):
            return self
        model = replace(self.model, sees_images=False)
        model = replace(model, frozen=tuple(describe_frozen(policy, recipe.distillation, model)))
        return replace(self, model=model, chat=Chat(policy, model))

    def budgeted(self, recipe: Recipe) -> "Plan":
        """Divides this machine's GPUs, if it has any."""
        if self.gpu_gib is None:
            return self.plain(recipe)
        return self.with_budget(recipe, divide_card(recipe, self.model, self.layout, self.gpu_gib))

    def plain(self, recipe: Recipe) -> "Plan":
        return self.with_budget(recipe, plain_budget(recipe, self.model, self.layout, self.gpu_gib))

    def with_budget(self, recipe: Recipe, budget: Budget) -> "Plan":
        estimate = estimate_needs(with_pack_tokens(recipe, budget.pack_tokens), self.model, budget.layout)
        return replace(self, layout=budget.layout, pack_tokens=budget.pack_tokens, estimate=estimate)


def fit_context(model: ModelSpec, recipe: Recipe, longest_prompt: int) -> ModelSpec:
    """Gives a model the context that the longest prompt and a whole reply need, as far as it has the positions."""
    if not _context_may_grow(recipe):
        return model
    reply_tokens = recipe.policy.generation.max_new_tokens or _LEAST_REPLY_TOKENS
    needed = longest_prompt + (reply_tokens if recipe.generates else 0)  # A stored sample is measured whole.
    return replace(model, context=max(model.context, min(needed, _positions(model))))


def largest_context(model: ModelSpec, recipe: Recipe) -> int:
    return _positions(model) if _context_may_grow(recipe) else model.context


def _positions(model: ModelSpec) -> int:
    """Returns the most tokens that the policy and each frozen model can read."""
    models = [model, *(frozen.model for frozen in model.frozen)]
    return min(int(each.config.max_position_embeddings) for each in models)


def _context_may_grow(recipe: Recipe) -> bool:
    return recipe.policy.max_total_sequence_length is None and recipe.data.rules_version > 1


def plan_run(recipe: Recipe, *, needs_weights: bool = True) -> Plan:
    """Without `needs_weights`, the model may be a folder that has only its configs and its tokenizer."""
    model = describe_models(recipe)
    if needs_weights or weight_files(model.folder):
        check_weights(model)
    for frozen in model.frozen:
        if needs_weights or weight_files(frozen.model.folder):
            frozen.check_weights()
    gpus = torch.cuda.device_count()
    layout = plan_layout(recipe, model.split_limits, gpus)
    if layout.backend == "vllm":
        check_tile_size(recipe.policy, model)
    chose_patches = layout.weight_transport == "patches" and recipe.policy.generation.weight_transport == "auto"
    if chose_patches and model.whole_config.dtype not in (None, torch.bfloat16):  # A patch changes the checkpoint.
        layout = replace(layout, weight_transport="folder")
    plan = Plan(
        model=model,
        tokenizer_source=tokenizer_repository(recipe.policy.tokenizer, model),
        chat=Chat(recipe.policy, model),
        layout=layout,
        pack_tokens=recipe.policy.sequence_packing.tokens,
        estimate=estimate_needs(recipe, model, layout),
        hardware=describe_hardware(),
        gpu_gib=torch.cuda.get_device_properties(0).total_memory / 2**30 if gpus else None,
        replays_routes=recipe.policy.router_replay.enabled,
    )
    check_same_vocabulary(plan.chat.tokenizer, model)
    check_frozen(model, layout.ranks)
    return plan.budgeted(recipe)
