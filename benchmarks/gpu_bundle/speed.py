"""Times whole training steps: forward, backward, clipping and AdamW. Each side runs at several micro-batch sizes."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from statistics import median
from typing import Any

import torch

from benchmarks.gpu_bundle import padded
from benchmarks.gpu_bundle.operations import step_operations
from benchmarks.gpu_bundle.result import Result
from benchmarks.gpu_bundle.trainers import open_trainer, require_kernels
from benchmarks.gpu_bundle.workloads import Workload
from rl_core.config.policy import Optimizer

WARM_UP_STEPS = 2
"""The first step compiles kernels and makes Adam's state. The second is the first to run with that state in memory."""

type Step = Callable[[], float]
"""Trains one step, and returns the gradient's norm."""
type Side = Callable[[int], AbstractContextManager[Step]]
"""Sets training up at a micro-batch size."""


def time_trainer(workload: Workload, kernels: str, peak_tflops: float, result: Result) -> None:
    @contextmanager
    def side(pack_size: int) -> Iterator[Step]:
        def step() -> float:
            trainer.forward_backward(workload.update)
            return trainer.step().grad_norm

        with open_trainer(workload, kernels=kernels, pack_size=pack_size) as trainer:
            require_kernels(trainer, result)
            yield step

    seconds_at_peak = step_operations(workload, shares_prompts=True) / (peak_tflops * 1e12)
    _time_sizes(side, "train_mb_tokens", workload.pack_sizes, workload, seconds_at_peak, result)


def time_transformers(workload: Workload, peak_tflops: float, result: Result) -> None:
    """The weights, gradients and moments are all bfloat16, which is less work than the trainer's float32 state."""

    @contextmanager
    def side(micro_batch_size: int) -> Iterator[Step]:
        def step() -> float:
            padded.forward_backward(model, workload, micro_batch_size)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
            return float(norm)

        model = padded.load_model(workload, torch.bfloat16)
        adam = torch.optim.AdamW(model.parameters(), Optimizer().lr, fused=True)
        yield step

    seconds_at_peak = step_operations(workload, shares_prompts=False) / (peak_tflops * 1e12)
    _time_sizes(side, "micro_batch_size", workload.micro_batch_sizes, workload, seconds_at_peak, result)


def seconds_of(work: Callable[[], object]) -> float:
    """Waits for the GPU before and after the work."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _time_sizes(
    side: Side, size_name: str, sizes: Sequence[int], workload: Workload, seconds_at_peak: float, result: Result
) -> None:
    """Records a trial for each size until one runs out of memory, and the best of them."""
    tokens = sum(len(row.tokens.ids) for row in workload.update.rows.values())
    trials: list[dict[str, Any]] = []
    result.measured |= {"tokens_per_step": tokens, "trials": trials}
    for size in sizes:
        try:
            seconds, peak_bytes = _time_steps(side(size), workload.timed_steps, result)
        except torch.OutOfMemoryError:
            result.measured["out_of_memory_at"] = size
            break
        trials.append(
            {
                size_name: size,
                "tokens_per_second": tokens / median(seconds),
                "share_of_peak": seconds_at_peak / median(seconds),
                "peak_gib": peak_bytes / 2**30,
                "step_seconds": seconds,
            }
        )
        result.measured["best"] = max(trials, key=lambda trial: trial["tokens_per_second"])
    result.require(bool(trials), "Even the smallest micro-batch ran out of memory.")


def _time_steps(training: AbstractContextManager[Step], steps: int, result: Result) -> tuple[list[float], int]:
    """Returns each timed step's seconds, and the most bytes that this training's tensors took during them."""
    gc.collect()
    torch.cuda.empty_cache()
    held_by_others = torch.cuda.memory_allocated()
    with training as step:
        norms = [step() for _ in range(WARM_UP_STEPS)]
        torch.cuda.reset_peak_memory_stats()
        seconds = [seconds_of(lambda: norms.append(step())) for _ in range(steps)]
        peak_bytes = torch.cuda.max_memory_allocated() - held_by_others
    result.require(all(0 < norm < math.inf for norm in norms), f"The gradient's norms were {norms}.")
    return seconds, peak_bytes
