"""Times the forward and backward passes, clipping and AdamW: in Winnow's trainer, and with transformers."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.profiler import profile
from transformers import AutoModelForCausalLM

from benchmarks.gpu import padded
from benchmarks.gpu.batches import Group, random_update
from benchmarks.gpu.models import config_of
from benchmarks.gpu.tuning import fastest_micro_batch, wait_for_gpu
from benchmarks.gpu.workloads import Training
from rl_core.algorithm.updates import Update
from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.config.loading import load_recipe
from rl_core.config.policy.trainer import Optimizer
from rl_core.run.plan import plan_run
from rl_core.run.starting import open_engines

_WARM_UP_STEPS = 2
"""The first step compiles kernels and makes Adam's state. The second is the first to run with that state in memory."""
_PROFILED_KERNELS = 25

type Step = Callable[[], float]
"""Trains one step, and returns the gradient's norm."""


def time_winnow(work: Training, model: Path, scratch: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Starts the trainer as a run does, so that it has a run's pack size and kernels. A miss gets a profile."""
    settings = [
        f"policy={{model_name: {model}, precision: bfloat16, generation: {{backend: transformers}}}}",
        f"policy.max_total_sequence_length={work.prompt_tokens + work.reply_tokens}",
        f"grpo={{num_prompts_per_step: {work.prompts}, num_generations_per_prompt: {work.group_size}}}",
    ]
    recipe = load_recipe("smoke", [*settings, f"policy.megatron_cfg.optimizer.lr={Optimizer().lr}", *overrides])
    update = _update_of(work)
    loop = EventLoop()
    jobs = Jobs(scratch / "exchange", scratch / "logs", recipe.cluster, loop.monitor)
    with open_engines(recipe, plan_run(recipe), loop, jobs, total_updates=100) as engines:
        trainer: Any = engines.for_training()

        def step() -> float:
            trainer.forward_backward(update)
            return trainer.step().grad_norm

        info = trainer.info()
        (packs,) = trainer._plan({number: row.tokens for number, row in update.rows.items()})
        result = {
            "tokens_per_second": _tokens_of(update) / _median_seconds(step, work.timed_steps),
            "pack_tokens": max(len(pack.ids) for pack in packs),
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
            "hardware": info.hardware,
            "kernels": info.kernels,
            "fallbacks": {**info.kernel_fallbacks, **engines.plan.fallbacks},
        }
        if result["tokens_per_second"] < work.target.least:
            result["profile"] = _profile(step)
    return result


def time_transformers(work: Training, model: Path) -> dict[str, Any]:
    """The weights, gradients and moments are all bfloat16, which is less work than the trainer's float32 state."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).train()
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    adam = torch.optim.AdamW(network.parameters(), Optimizer().lr, fused=True)
    update = _update_of(work)

    def seconds_at(size: int) -> float:
        def step() -> float:
            padded.forward_backward(network, update, size)
            norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            adam.step()
            return float(norm)

        return _median_seconds(step, work.timed_steps)

    tuned = fastest_micro_batch(seconds_at, work.smallest_micro_batch, len(update.rows))
    return {"tokens_per_second": _tokens_of(update) / tuned["seconds"][tuned["size"]], "micro_batch": tuned}


def _update_of(work: Training) -> Update:
    groups = [Group(work.prompt_tokens, [work.reply_tokens] * work.group_size)] * work.prompts
    return random_update(groups, config_of(work.model).vocab_size)


def _tokens_of(update: Update) -> int:
    """Counts each sample's prompt, although Winnow computes it once for a group."""
    return sum(len(row.tokens.ids) for row in update.rows.values())


def _median_seconds(step: Step, timed_steps: int) -> float:
    seconds = [_seconds_of(step) for _ in range(_WARM_UP_STEPS + timed_steps)]
    return median(seconds[_WARM_UP_STEPS:])


def _seconds_of(step: Step) -> float:
    wait_for_gpu()
    start = time.perf_counter()
    norm = step()
    wait_for_gpu()
    if not 0 < norm < math.inf:
        raise ValueError(f"The gradient's norm is {norm}, so this step did not train.")
    return time.perf_counter() - start


def _profile(step: Step) -> list[str]:
    """Lists the kernels that take most of one step. On a CPU, it lists torch's operators."""
    on_gpu = torch.cuda.is_available()
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        seconds = _seconds_of(step)
    kernels = []
    for event in profiler.key_averages():
        if microseconds := event.self_device_time_total if on_gpu else event.self_cpu_time_total:
            kernels.append((microseconds / 1e3, event.count, event.key))
    busy = sum(milliseconds for milliseconds, _, _ in kernels)
    launches = sum(count for _, count, _ in kernels)
    longest = sorted(kernels, reverse=True)[:_PROFILED_KERNELS]
    lines = [f"{milliseconds:8.1f} ms {count:6} × {name[:110]}" for milliseconds, count, name in longest]
    return [f"A profiled step takes {1e3 * seconds:.0f} ms, of which {busy:.0f} are in {launches} kernels.", *lines]
