"""Says whether a recipe fits a named GPU, and which settings would make it fit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput
from rl_core.model.source import ModelSpec
from rl_core.run.cards import card_gib
from rl_core.run.memory.fit_changes import Settings, cluster_changes, generator_changes, trainer_changes
from rl_core.run.memory.footprint import Footprint, Parts, estimate_footprint, with_settings


@dataclass(frozen=True)
class Fit:
    """All sizes are estimates in GiB. Host memory does not decide `fits`, because a card does not say how much."""

    card: str
    card_gib: int
    fits: bool
    training_gib: Parts
    """The fullest of the trainer's GPUs, by part."""
    generation_gib: Parts
    """One of vLLM's GPUs while it generates, by part. It is empty if Winnow starts no server."""
    vllm_gib: Parts
    """The least that vLLM must hold inside `vllm_share`, by part."""
    host_gib: Parts
    """The host memory of the first node, by part."""
    problems: list[str]
    """A sentence for each limit that the recipe exceeds."""
    overrides: list[str]
    """The overrides with which it is estimated to fit. There are none if it fits already, or if none were found."""
    advice: str | None
    """A sentence that says what to change, unless the recipe fits."""


def check_fit(recipe: Recipe, model: ModelSpec, card_name: str) -> Fit:
    """Estimates the recipe on its own cluster of these cards. This machine needs neither a GPU nor vLLM."""
    size = card_gib(card_name)
    footprint = estimate_footprint(recipe, model, size)
    problems = list(_problems(footprint, size))
    settings = _settings_that_fit(recipe, model, size) if problems else {}
    overrides = [f"{key}={str(value).lower()}" for key, value in settings.items()]
    return Fit(
        card=card_name.lower(),
        card_gib=size,
        fits=not problems,
        training_gib=footprint.training,
        generation_gib=footprint.generation,
        vllm_gib=footprint.vllm,
        host_gib=footprint.host,
        problems=problems,
        overrides=overrides,
        advice=_advice(overrides) if problems else None,
    )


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


def _settings_that_fit(recipe: Recipe, model: ModelSpec, size: int) -> Settings:
    """Returns the first changes under which a new estimate finds no problem. A larger cluster is the last resort."""
    for for_cluster in cluster_changes(recipe):
        resized = with_settings(recipe, for_cluster)
        estimates = _estimates(resized, model, size, trainer_changes(resized, model))
        for_trainer = next((change for change, found in estimates if sum(found.training.values()) <= size), None)
        if for_trainer is None:
            continue
        trainable = with_settings(resized, for_trainer)
        for for_generator, footprint in _estimates(trainable, model, size, generator_changes(trainable)):
            if not any(_problems(footprint, size)):
                return for_cluster | for_trainer | for_generator
    return {}


def _estimates(
    recipe: Recipe, model: ModelSpec, size: int, changes: Iterable[Settings]
) -> Iterator[tuple[Settings, Footprint]]:
    """Yields each change with its estimate, unless the model or the cluster cannot be divided in that way."""
    for change in changes:
        try:
            footprint = estimate_footprint(with_settings(recipe, change), model, size)
        except BadInput:
            continue
        yield change, footprint


def _advice(overrides: list[str]) -> str:
    if overrides:
        return f"It is estimated to fit with {' '.join(overrides)}"
    return (
        "No change of parallelism, packing or cluster size makes it fit. "
        "Lower policy.max_total_sequence_length, or use a larger card."
    )
