"""Starts a run's generator. It needs no trainer: until the first weight sync, it serves the model's own weights.

The plan's model must have come from `fetch_weights`.
"""

from contextlib import aclosing
from functools import partial

from rl_core.cluster.jobs import Jobs
from rl_core.config.policy import Policy
from rl_core.generator.protocol import Generator, Stops
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.generator.vllm.servers import await_servers, start_servers
from rl_core.run.event_loop import EventLoop
from rl_core.run.plan import Plan


def launch_servers(policy: Policy, plan: Plan, jobs: Jobs) -> list[str]:
    """Returns the addresses of the vLLM servers, and does not wait for them. The embedded generator has none."""
    if plan.layout.servers:
        return start_servers(policy, plan.model, plan.layout, jobs)
    return policy.generation.vllm_cfg.urls if plan.layout.backend == "vllm" else []


def open_generator(policy: Policy, plan: Plan, urls: list[str], jobs: Jobs, loop: EventLoop) -> Generator:
    """Waits for the servers, or loads the embedded generator if there are none. It closes with the event loop."""
    generation = policy.generation
    stops = Stops(plan.chat.stop_ids, tuple(generation.stop_strings or ()))
    generator: Generator
    if urls:
        await_servers(urls, generation, jobs)
        generator = VllmGenerator(
            urls,
            plan.model,
            stops,
            generation.vllm_cfg,
            jobs.monitor.check,
            returns_routes=policy.router_replay.enabled,
        )
    else:
        from rl_core.generator.embedded.engine import EmbeddedGenerator  # It loads transformers' modelling code.

        detokenise = partial(plan.chat.tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        generator = EmbeddedGenerator(plan.model, stops, detokenise, returns_routes=plan.replays_routes)
    return loop.enter(aclosing(generator))
