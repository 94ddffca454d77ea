"""Divides a card among the trainer's state, its packs and vLLM's cache. What the recipe sets is left as it is."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import partial

from rl_core.cluster.layout import Layout, Shares
from rl_core.config.recipe import Recipe
from rl_core.model.source import ModelSpec
from rl_core.run.memory.estimate import GIB
from rl_core.run.memory.footprint import (
    outside_share,
    parked_trainer,
    sync_parts,
    trainer_outside_tensors,
    trainer_parts,
    vllm_parts,
    with_pack_tokens,
)
from rl_core.run.memory.server import state_bytes_per_gpu

# Replies tend to be limited to a power of two, so these have room for the prompts on top of one.
FAST_PACK_TOKENS = 16384 + 1024
"""On an H100, smaller packs leave a small model waiting for the host to launch its kernels."""
LARGEST_PACK_TOKENS = 2 * FAST_PACK_TOKENS
"""Packs of about this size were only 6% faster there."""
_PACK_STEP = 1024
SPARE = 0.25
"""An automatic pack leaves this share of its estimate free, for ragged packs and experts with uneven loads."""
_LARGEST_SHARE = 0.9
_LEAST_CACHE_GIB = 1.0
_LARGE_CARD_GIB = 70
"""By default vLLM runs 1,024 sequences at once on a card of this size, and 256 on a smaller one."""
_MOVES = {
    "state": "the trainer's state left in place",
    "weights": "the trainer's weights left in place",
    "nothing": "all of the trainer's state moved to the host",
}


@dataclass(frozen=True)
class Budget:
    pack_tokens: int
    layout: Layout

    def __str__(self) -> str:
        shares = self.layout.shares
        parts = [f"packs of {self.pack_tokens:,} tokens"]
        if shares.vllm:
            parts.append(f"{shares.vllm:.0%} of a GPU for vLLM")
        if self.layout.takes_turns:
            parts.append(f"engines that take turns, with {_MOVES[shares.stays]}")
        elif self.layout.shares_gpus:
            parts.append("both engines on the GPU at once")
        return ", ".join(parts)


def plain_budget(recipe: Recipe, model: ModelSpec, layout: Layout, card_gib: float | None) -> Budget:
    """Returns fixed sizes, with which engines on the same GPUs take turns and everything moves."""
    layout = replace(layout, takes_turns=layout.shares_gpus, shares=Shares())
    if card_gib:
        layout = _Card(recipe, model, layout, card_gib).with_sequence_limit(layout)
    return Budget(recipe.policy.sequence_packing.tokens, layout)


def divide_card(recipe: Recipe, model: ModelSpec, layout: Layout, card_gib: float) -> Budget:
    """Returns the fastest division that the estimate allows. If none fits, it is the one that needs the least."""
    card = _Card(recipe, model, layout, card_gib)
    budget = (card.together() or card.in_turns()) if layout.shares_gpus else card.apart()
    return replace(budget, layout=card.with_sequence_limit(budget.layout))


def pack_sizes(recipe: Recipe, model: ModelSpec) -> list[int]:
    """Lists the sizes to choose from, ascending. A size below the context would save nothing on the longest sample."""
    packing = recipe.policy.sequence_packing
    if packing.train_mb_tokens != "auto" or not packing.enabled:
        return [packing.tokens]
    smallest = max(model.context, _PACK_STEP)
    parallelism = recipe.policy.megatron_cfg.parallelism
    # A pipeline's stages are idle while it fills and drains, and fewer packs make that a larger part of a step.
    largest = (FAST_PACK_TOKENS if parallelism.pipeline > 1 else LARGEST_PACK_TOKENS) * parallelism.context
    if model.precision != "bfloat16" or recipe.policy.kernels == "plain":
        # Plain attention copies a prompt's keys for each reply, which neither the estimate nor the trial pack counts.
        largest = min(largest, packing.tokens)
    return [smallest, *(size for size in range(0, largest + 1, _PACK_STEP) if size > smallest)]


class _Card:
    """One GPU of a run. All sizes are in GiB."""

    def __init__(self, recipe: Recipe, model: ModelSpec, layout: Layout, gib: float) -> None:
        self.recipe = recipe
        self.model = model
        self.layout = replace(layout, takes_turns=False, shares=Shares())
        self.gib = gib
        self.sizes = pack_sizes(recipe, model)
        self.is_vllms = bool(layout.servers) and not recipe.cluster.generator_pool
        """Winnow starts vLLM on a card like this one. A work pool's cards are not known."""
        self.vllm = vllm_parts(recipe, model, layout) if layout.servers else {}
        arguments = {name.replace("-", "_"): value for name, value in recipe.policy.generation.vllm_kwargs.items()}
        cache_bytes = arguments.get("kv_cache_memory_bytes")
        self.chosen_cache = cache_bytes / GIB if isinstance(cache_bytes, int) else None

    def apart(self) -> Budget:
        layout = self.layout
        if self.is_vllms:
            layout = replace(layout, shares=Shares(vllm=self._share(self._room_for_vllm(layout))))
        return Budget(self._largest_pack(layout, self.gib), layout)

    def together(self) -> Budget | None:
        """Keeps both engines on the card, if that leaves a fast pack and enough cache.

        What is left over goes first to the cache, until that holds a whole step, and then to the pack.
        """
        layout = self.layout
        room = self.gib - sum(outside_share(self.model, layout).values())
        context_ranks = self.recipe.policy.megatron_cfg.context_parallel_size
        fast = next((size for size in self.sizes if size >= FAST_PACK_TOKENS * context_ranks), self.sizes[-1])
        if self._trainer_needs(layout, fast) + self._vllm_needs(self._enough_cache()) > room:
            return None
        pack_tokens = max(fast, self._largest_pack(layout, room - self._vllm_needs(self._cache_of_step())))
        left = room - self._trainer_needs(layout, pack_tokens)
        share = self._share(min(left, self._vllm_needs(2 * self._cache_of_step())))  # Validation may run more.
        cache = self._cache_within(share)
        if cache < self.vllm["cache_of_one_context"]:
            return None
        for_tensors = room - share * self.gib - trainer_outside_tensors(layout)
        shares = Shares(vllm=share, cache_bytes=int(cache * GIB), trainer_bytes=int(for_tensors * GIB))
        return Budget(pack_tokens, replace(layout, shares=shares))

    def in_turns(self) -> Budget:
        """Moves as little of the trainer off the card as leaves vLLM enough cache."""
        wanted = min(self._vllm_needs(self._enough_cache()), _LARGEST_SHARE * self.gib)
        layout = self._with_transport_that_fits(replace(self.layout, takes_turns=True))
        for shares in (Shares(stays="state"), Shares(stays="weights"), Shares()):
            layout = replace(layout, shares=shares)
            if self._room_for_vllm(layout) >= wanted:
                break
        layout = replace(layout, shares=replace(layout.shares, vllm=self._share(self._room_for_vllm(layout))))
        return Budget(self._largest_pack(layout, self.gib), layout)

    def with_sequence_limit(self, layout: Layout) -> Layout:
        """vLLM refuses to start a hybrid that may run more sequences than its cache has recurrent states for."""
        states = state_bytes_per_gpu(self.model, layout.server_size) if self.is_vllms else 0
        if not states:
            return layout
        cache = self._cache_within(layout.shares.vllm or self.recipe.policy.generation.vllm_cfg.share)
        default = 1024 if self.gib >= _LARGE_CARD_GIB else 256
        sequences = max(1, min(default, int(cache * GIB / states)))
        return replace(layout, shares=replace(layout.shares, sequences=sequences))

    def _with_transport_that_fits(self, layout: Layout) -> Layout:
        """IPC needs both engines' weights on the card at once, which a large model with LoRA may not allow."""
        is_automatic = self.recipe.policy.generation.weight_transport == "auto"
        if is_automatic and sum(sync_parts(self.recipe, self.model, layout).values()) > self.gib:
            return replace(layout, weight_transport="folder")
        return layout

    def _largest_pack(self, layout: Layout, room: float) -> int:
        fitting = bisect_right(self.sizes, room, key=partial(self._trainer_needs, layout))
        return self.sizes[max(0, fitting - 1)]

    def _trainer_needs(self, layout: Layout, pack_tokens: int) -> float:
        parts = trainer_parts(with_pack_tokens(self.recipe, pack_tokens), self.model, layout)
        return sum(parts.values()) + SPARE * (parts["activations"] + parts["logits"])

    def _vllm_needs(self, cache: float) -> float:
        chosen_share = self.recipe.policy.generation.vllm_cfg.gpu_memory_utilization
        if chosen_share != "auto":
            return chosen_share * self.gib
        return self.vllm["weights"] + self.vllm["workspace"] + (self.chosen_cache or cache)

    def _room_for_vllm(self, layout: Layout) -> float:
        parked = parked_trainer(self.recipe, self.model, layout) if layout.takes_turns else 0
        return self.gib - parked - sum(outside_share(self.model, layout).values())

    def _share(self, room: float) -> float:
        chosen_share = self.recipe.policy.generation.vllm_cfg.gpu_memory_utilization
        if chosen_share != "auto":
            return chosen_share
        thousandths = max(1, math.floor(1000 * room / self.gib))
        return min(_LARGEST_SHARE, thousandths / 1000)

    def _cache_within(self, share: float) -> float:
        return self.chosen_cache or share * self.gib - self.vllm["weights"] - self.vllm["workspace"]

    def _cache_of_step(self) -> float:
        """Returns the cache that holds a server's part of a step, if every sample has the full length."""
        grpo = self.recipe.grpo
        sequences = math.ceil(grpo.prompts_per_draw * grpo.num_generations_per_prompt / len(self.layout.servers))
        return max(_LEAST_CACHE_GIB, sequences * self.vllm["cache_of_one_context"])

    def _enough_cache(self) -> float:
        """Each token that is decoded reads the weights and the cache. More cache gains little once it dominates."""
        dominant = max(self.gib / 3, 4 * self.vllm["weights"], self.vllm["cache_of_one_context"])
        return min(self._cache_of_step(), dominant)
