"""Starts a generator on a run's weights. It needs neither the run's data, nor its reward code, nor its cluster."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl_core.algorithm.truncation import Truncation
from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.config.loading import load_recipe
from rl_core.config.recipe import Recipe
from rl_core.envs.conversation import SamplingContext
from rl_core.errors import BadInput
from rl_core.run.evaluation import Candidate, with_model
from rl_core.store.folder import RunFolder
from rl_core.system.machine import home

_TRAINERS_KEYS = ("megatron_cfg", "router_replay", "sequence_packing", "train_global_batch_size")
_REFERENCE_KEYS = ("reference_model_name", "reference_revision")
_SYNC_KEYS = ("weight_transport", "weights_dir", "colocated")
_KEPT_VLLM_KEYS = ("command", "tensor_parallel_size", "enforce_eager")
_OVERRIDABLE = ("policy.generation.", "policy.tokenizer.", "policy.precision", "policy.max_total_sequence_length")
_ROOM_FOR_MESSAGES = 4096
"""The tokens that a context has before a reply, if the recipe does not set its size."""


@dataclass(frozen=True)
class Served:
    sampler: SamplingContext
    """It samples as the run's validation does."""
    loop: EventLoop
    step: int | None


def serving_recipe(run: RunFolder, overrides: Sequence[str]) -> Recipe:
    """Returns a recipe that has only the run's settings for generating. The weights bring the run's chat template."""
    for override in overrides:
        if not override.lstrip("+~").startswith(_OVERRIDABLE):
            keys = ", ".join(key.rstrip(".") for key in _OVERRIDABLE)
            raise BadInput(f"{override.partition('=')[0]} has no effect on a chat. These have: {keys}.")
    policy = _without(run.settings["policy"], _TRAINERS_KEYS + _REFERENCE_KEYS)
    policy["tokenizer"] = {"chat_template_kwargs": policy["tokenizer"]["chat_template_kwargs"]}
    generation = policy["generation"] = _without(policy["generation"], _SYNC_KEYS)
    generation["vllm_cfg"] = {key: value for key, value in generation["vllm_cfg"].items() if key in _KEPT_VLLM_KEYS}
    settings = {"policy": policy, "data": {"train": str(run.path)}}  # A recipe must name data. None is read.
    vllm = load_recipe(settings, overrides).policy.generation.vllm_cfg
    if vllm.urls:
        raise BadInput("A chat starts its own generator, because servers at vllm_cfg.urls may hold any weights.")
    return load_recipe(settings, [*overrides, f"cluster.gpus_per_node={vllm.tensor_parallel_size}"])


@contextmanager
def serve(recipe: Recipe, candidate: Candidate) -> Iterator[Served]:
    """Loads the candidate's weights. A checkpoint is first exported to a temporary folder."""
    from rl_core.model.checkpoint import fetch_weights  # These load torch.
    from rl_core.run.generator import launch_servers, open_generator
    from rl_core.run.plan import plan_run

    with tempfile.TemporaryDirectory(prefix="chat-", dir=home()) as scratch, closing(EventLoop()) as loop:
        recipe, step = with_model(recipe, candidate, Path(scratch, "weights"))
        plan = plan_run(recipe).fitted_to(recipe, _ROOM_FOR_MESSAGES)
        plan = replace(plan, model=fetch_weights(plan.model), layout=replace(plan.layout, takes_turns=False))
        jobs = Jobs(Path(scratch, "exchange"), home() / "logs", recipe.cluster, loop.monitor, None)
        generation = recipe.policy.generation
        sampler = SamplingContext(
            open_generator(recipe.policy, plan, launch_servers(recipe.policy, plan, jobs), loop),
            plan.chat,
            plan.model.context,
            generation.max_new_tokens or plan.model.context,
            generation.temperature if generation.val_temperature is None else generation.val_temperature,
            Truncation.for_validation(generation),
            is_for_training=False,
        )
        yield Served(sampler, loop, step)


def _without(section: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in keys}
