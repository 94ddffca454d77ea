"""Says whether a recipe fits a named GPU, and which settings would make it fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rl_core.cluster.transport import Transport
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput
from rl_core.model.source import ModelSpec
from rl_core.run.cards import card_gib
from rl_core.run.memory.budget import Budget, divide_card, pack_sizes
from rl_core.run.memory.fit_changes import Settings, cluster_changes, generator_changes, trainer_changes
from rl_core.run.memory.footprint import (
    Footprint,
    Parts,
    estimate_footprint,
    layout_on_gpus,
    trainer_parts,
    with_pack_tokens,
    with_settings,
)


@dataclass(frozen=True)
class Fit:
    """All sizes are estimates in GiB. Host memory does not decide `fits`, because a card does not say how much."""

    card: str
    card_gib: int
    fits: bool
    pack_tokens: int
    takes_turns: bool
    """The engines share GPUs on which they do not fit together."""
    weight_transport: Transport
    budget: str
    """How the card is divided, in words."""
    training_gib: Parts
    """The fullest of the trainer's GPUs, by part."""
    generation_gib: Parts
    """One of vLLM's GPUs while it generates, by part. It is empty if Winnow starts no server."""
    vllm_gib: Parts
    """The least that vLLM must hold inside `vllm_share`, by part."""
    sync_gib: Parts
    """A shared GPU while weights pass by IPC between engines that take turns. It is otherwise empty."""
    host_gib: Parts
    """The host memory of the first node, by part."""
    problems: list[str]
    """A sentence for each limit that the recipe exceeds."""
    overrides: list[str]
    """The overrides with which it is estimated to fit. There are none if it fits already, or if none were found."""
    advice: str | None
    """A sentence that says what to change, unless the recipe fits."""


def check_fit(recipe: Recipe, model: ModelSpec, card_name: str) -> Fit:
    """Estimates the recipe on its own cluster of these cards.

    It resolves `auto` settings as a GPU host with vLLM would. This machine needs neither.
    """
    size = card_gib(card_name)
    if recipe.policy.precision == "auto":
        model = replace(model, precision="bfloat16")
    budget, footprint = _estimate(recipe, model, size)
    problems = list(_problems(footprint, size))
    settings = _settings_that_fit(recipe, model, size) if problems else {}
    overrides = [f"{key}={str(value).lower()}" for key, value in settings.items()]
    return Fit(
        card=card_name.lower(),
        card_gib=size,
        fits=not problems,
        pack_tokens=budget.pack_tokens,
        takes_turns=budget.layout.takes_turns,
        weight_transport=budget.layout.weight_transport,
        budget=str(budget),
        training_gib=footprint.training,
        generation_gib=footprint.generation,
        vllm_gib=footprint.vllm,
        sync_gib=footprint.sync,
        host_gib=footprint.host,
        problems=problems,
        overrides=overrides,
        advice=_advice(overrides) if problems else None,
    )


def _estimate(recipe: Recipe, model: ModelSpec, size: int) -> tuple[Budget, Footprint]:
    budget = divide_card(recipe, model, layout_on_gpus(recipe, model), size)
    return budget, estimate_footprint(with_pack_tokens(recipe, budget.pack_tokens), model, budget.layout, size)


def _problems(footprint: Footprint, size: int) -> Iterator[str]:
    training = sum(footprint.training.values())
    if training > size:
        yield f"Training needs about {training:.1f} GiB on a GPU, and this card has {size}."
    if not footprint.generation:
        return
    share = footprint.generation["vllm_share"]
    needed = sum(footprint.vllm.values())
    if needed > share:
        yield f"vLLM needs about {needed:.1f} GiB to hold one full context, and its share of the card is {share:.1f}."
    generation = sum(footprint.generation.values())
    if generation > size:
        yield f"vLLM's share and what lies outside it take about {generation:.1f} GiB, and this card has {size}."
    sync = sum(footprint.sync.values())
    if sync > size:
        yield f"A sync by IPC needs about {sync:.1f} GiB for both engines' weights, and this card has {size}."


def _settings_that_fit(recipe: Recipe, model: ModelSpec, size: int) -> Settings:
    """Returns the first changes under which a new estimate finds no problem. A larger cluster is the last resort."""
    for for_cluster in cluster_changes(recipe):
        resized = with_settings(recipe, for_cluster)
        changes = trainer_changes(resized, model)
        for_trainer = next((change for change in changes if _trains(with_settings(resized, change), model, size)), None)
        if for_trainer is None:
            continue
        trainable = with_settings(resized, for_trainer)
        for for_generator in generator_changes(trainable):
            if _fits(with_settings(trainable, for_generator), model, size):
                return for_cluster | for_trainer | for_generator
    return {}


def _trains(recipe: Recipe, model: ModelSpec, size: int) -> bool:
    """Tells whether the trainer can be divided in this way, and then fits with its smallest pack."""
    try:
        layout = layout_on_gpus(recipe, model)
    except BadInput:
        return False
    smallest = with_pack_tokens(recipe, pack_sizes(recipe, model)[0])
    return sum(trainer_parts(smallest, model, layout).values()) <= size


def _fits(recipe: Recipe, model: ModelSpec, size: int) -> bool:
    try:
        _, footprint = _estimate(recipe, model, size)
    except BadInput:
        return False
    return not any(_problems(footprint, size))


def _advice(overrides: list[str]) -> str:
    if overrides:
        return f"It is estimated to fit with {' '.join(overrides)}"
    return (
        "No change of parallelism, packing or cluster size makes it fit. "
        "Lower policy.max_total_sequence_length, or use a larger card."
    )
