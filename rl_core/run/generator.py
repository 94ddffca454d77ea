"""Starts a run's generator. It needs no trainer: until the first weight sync, it serves the model's own weights.

The plan's model must have come from `fetch_weights`.
"""

import logging
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.config.policy import Policy
from rl_core.errors import RunFailed
from rl_core.generator.protocol import Generator, Stops
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.generator.vllm.completions import TextFormat
from rl_core.generator.vllm.pool import ServerPool
from rl_core.generator.vllm.servers import AttachedServer, ServerProcess, start_servers
from rl_core.run.plan import Plan

type Warn = Callable[[str], None]

_LOG = logging.getLogger(__name__)


def launch_servers(policy: Policy, plan: Plan, jobs: Jobs) -> list[ServerProcess]:
    """Returns the vLLM servers, and does not wait for them. The embedded generator has none."""
    if plan.layout.servers:
        return start_servers(policy, plan.model, plan.layout, jobs)
    return list(map(AttachedServer, policy.generation.vllm_cfg.urls)) if plan.layout.backend == "vllm" else []


def open_generator(
    policy: Policy, plan: Plan, servers: list[ServerProcess], loop: EventLoop, warn: Warn | None = None
) -> Generator:
    """Waits for the servers, or loads the embedded generator if there are none. It closes with the event loop.

    `warn` hears, on the loop's thread, of each server that is left out or rejoins.
    """
    stops = Stops(plan.chat.stop_ids, tuple(policy.generation.stop_strings or ()))

    async def open_vllm() -> VllmGenerator:
        pool = ServerPool(servers, policy.generation.vllm_cfg, warn or _LOG.warning)
        completions = TextFormat(plan.model, stops, returns_routes=plan.replays_routes)
        return VllmGenerator(pool, completions, takes_turns=plan.layout.takes_turns, images=plan.chat.images)

    for server in servers:
        server.await_ready(loop.monitor)
    if not servers:
        return loop.enter(aclosing(_open_embedded(plan, stops)))
    generator = loop.enter(aclosing(loop.run(open_vllm)))
    try:
        loop.run(generator.survey)
    except RunFailed:
        loop.run(generator.aclose)  # It would restart the servers that a fallback is about to stop.
        raise
    return generator


def _open_embedded(plan: Plan, stops: Stops) -> Generator:
    from rl_core.generator.embedded.engine import EmbeddedGenerator  # It loads transformers' modelling code.

    detokenise = partial(plan.chat.tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    processor = plan.chat.images.processor if plan.chat.images else None
    return EmbeddedGenerator(plan.model, stops, detokenise, returns_routes=plan.replays_routes, processor=processor)
