"""Checks that a trainer goes on unchanged after an offload, and after a save and a load.

A GPU's backward pass adds in no fixed order. The steps here therefore use seeded gradients, and must agree exactly.
"""

import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu_bundle.agreement import LIMITS
from benchmarks.gpu_bundle.distances import Pass, pass_errors, relative_errors
from benchmarks.gpu_bundle.result import Result
from benchmarks.gpu_bundle.speed import seconds_of
from benchmarks.gpu_bundle.trainers import Tensors, open_trainer, weights_of
from benchmarks.gpu_bundle.workloads import GPU, Workload
from rl_core.config.policy import Optimizer
from rl_core.trainer.megatron import MegatronTrainer

_BYTES_PER_PARAMETER = 18
"""A bfloat16 weight, and in float32 its master copy, its gradient and Adam's two moments."""


@dataclass(frozen=True)
class _Sequel:
    """What a trainer computes next: a pass, and the weights after one more step."""

    training: Pass
    weights: Tensors


def check_offload(workload: Workload, result: Result, *, distributed: bool) -> None:
    with _open(workload, distributed) as trainer:
        _seeded_step(trainer, seed=1)
        expected = _sequel(trainer, workload, result)
    with _open(workload, distributed) as trainer:
        trainer.forward_backward(workload.update)
        _seeded_step(trainer, seed=1)
        state_bytes = _BYTES_PER_PARAMETER * sum(tensor.numel() for tensor in expected.weights.values())
        for turn in ("first", "second"):  # Only the first has to pin host memory.
            before = torch.cuda.memory_allocated()
            result.measured[f"{turn} offload: seconds"] = seconds_of(trainer.offload)
            freed = before - torch.cuda.memory_allocated()
            result.measured[f"{turn} offload: GiB freed"] = freed / 2**30
            result.require(freed >= state_bytes, f"The {turn} offload freed {freed} bytes, and not {state_bytes}.")
            result.measured[f"{turn} restore: seconds"] = seconds_of(trainer.restore)
        _compare(_sequel(trainer, workload, result), expected, result)


def check_checkpoint(workload: Workload, result: Result, *, distributed: bool) -> None:
    with tempfile.TemporaryDirectory(dir=workload.folder.parent) as name:
        folder = Path(name)
        with _open(workload, distributed) as trainer:
            _seeded_step(trainer, seed=1)
            result.measured["save: seconds"] = seconds_of(lambda: trainer.save(folder))
            expected = _sequel(trainer, workload, result)
        result.measured["GiB on disk"] = sum(file.stat().st_size for file in folder.iterdir()) / 2**30
        with _open(workload, distributed) as resumed:
            result.measured["load: seconds"] = seconds_of(lambda: resumed.load(folder))
            _compare(_sequel(resumed, workload, result), expected, result)


def _open(workload: Workload, distributed: bool) -> closing[MegatronTrainer]:
    """The learning rate is large enough for each step to show in bfloat16 weights."""
    return open_trainer(workload, optimizer=Optimizer(lr=1e-3, use_distributed_optimizer=distributed))


def _seeded_step(trainer: MegatronTrainer, seed: int) -> None:
    generator = torch.Generator(GPU)
    generator.manual_seed(seed)
    for buffer in trainer.ddp.buffers:
        buffer.grad_data.normal_(generator=generator)
    trainer.step()


def _sequel(trainer: MegatronTrainer, workload: Workload, result: Result) -> _Sequel:
    training = Pass.of(trainer, workload.update)
    before = weights_of(trainer)
    _seeded_step(trainer, seed=2)
    after = weights_of(trainer)
    change, _ = relative_errors(after, before)
    result.require(change > 0, "A step did not change the weights.")
    return _Sequel(training, after)


def _compare(actual: _Sequel, expected: _Sequel, result: Result) -> None:
    limits = LIMITS["bfloat16"] | {"worst logprob": 0.0}
    for name, error in pass_errors(actual.training, expected.training).items():
        result.at_most(name, error, limits[name])
    _, worst = relative_errors(actual.weights, expected.weights)
    result.at_most("worst tensor after the next step", worst, 0.0)
