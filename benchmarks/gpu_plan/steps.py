"""Predicts the trainer's tokens a second on an H100, for the steps that have been timed on one."""

import sys
from collections import Counter
from typing import Any

import numpy as np

from benchmarks.gpu_plan.rates import Kernel, elapsed_s
from benchmarks.gpu_plan.shapes import shape_of
from benchmarks.gpu_plan.trace import Trace, Work, trace_step


def _ragged_groups() -> list[tuple[int, list[int]]]:
    random = np.random.default_rng(0)
    return [(int(random.integers(60, 300)), [int(n) for n in random.lognormal(5.8, 0.7, 8) + 8]) for _ in range(16)]


_SMALL = shape_of("Qwen/Qwen3-0.6B")
_HYBRID = shape_of("Qwen/Qwen3.5-0.8B")
_EVEN = [(512, [512] * 16)] * 4
# A model that is cut to its first layers has its vocabulary cut about in proportion.
STEPS = {
    "0.6b": Work(_SMALL, _EVEN, 17408),
    "0.6b-long": Work(_SMALL, [(200, [8000] * 4)] * 2, 16384),
    "8b": Work(shape_of("Qwen/Qwen3-8B", 8) | {"vocab_size": 32768}, _EVEN, 8704),
    "30b-a3b": Work(shape_of("Qwen/Qwen3-30B-A3B", 3) | {"vocab_size": 12288}, _EVEN, 8704),
    "3.5-0.8b": Work(_HYBRID, _EVEN, 17408),
    "3.5-0.8b-4096": Work(_HYBRID, _EVEN, 4096),
    "3.5-0.8b-plain-scan": Work(_HYBRID, _EVEN, 17408, without=["scan"]),
    "3.5-0.8b-plain-scan-4096": Work(_HYBRID, _EVEN, 4096, without=["scan"]),
    "0.6b-8192": Work(_SMALL, _EVEN, 8192),
    "0.6b-8704": Work(_SMALL, _EVEN, 8704),
    "0.6b-ragged-4096": Work(_SMALL, _ragged_groups(), 4096),
    "0.6b-ragged-16384": Work(_SMALL, _ragged_groups(), 16384),
    "0.6b-ragged-32768": Work(_SMALL, _ragged_groups(), 32768),
}


def predict(work: Work, trace: Trace) -> dict[str, Any]:
    kernels = trace.kernels
    seconds = elapsed_s(trace.stretches)
    return {
        "tokens_per_s": round(work.tokens / seconds),
        "step_ms": round(1e3 * seconds),
        "device_ms": round(1e3 * sum(kernel.device_s for kernel in kernels)),
        "host_ms": round(1e3 * sum(kernel.host_s for kernel in kernels)),
        "launches": len(kernels),
        "slowest_ms": {name: round(ms) for name, ms in milliseconds_by_name(kernels).most_common(12)},
    }


def milliseconds_by_name(kernels: list[Kernel]) -> Counter[str]:
    milliseconds: Counter[str] = Counter()
    for kernel in kernels:
        milliseconds[kernel.name] += 1e3 * kernel.device_s
    return milliseconds


if __name__ == "__main__":
    for step in sys.argv[1:] or STEPS:
        print(step, predict(STEPS[step], trace_step(STEPS[step])), flush=True)
