"""Checks that a trainer goes on unchanged after an offload, and after a save and a load.

A GPU's backward pass adds in no fixed order. The steps here therefore use seeded gradients, and must agree exactly.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, partialmethod

import pytest
import torch

from rl_core.config.policy.trainer import Optimizer
from rl_core.trainer.megatron import MegatronTrainer
from tests.gpu.cases import Tensors, open_trainer, small_case, timed_case, weights_of
from tests.gpu.distances import LIMITS, Pass, assert_close, relative_errors

BYTES_PER_PARAMETER = 18
"""A bfloat16 weight, and in float32 its master copy, its gradient and Adam's two moments."""
KINDS = ["the timed model", "the distributed optimizer"]


@dataclass(frozen=True)
class Sequel:
    """What a trainer computes next: a pass, and the weights after one more step."""

    training: Pass
    weights: Tensors


@pytest.mark.parametrize("kind", KINDS)
def test_an_offload_frees_the_state_and_changes_nothing(device, tiny, kind):
    case, start_trainer = prepare(kind, tiny)
    with start_trainer() as trainer:
        seeded_step(trainer, seed=1)
        expected = sequel(trainer, case)
    with start_trainer() as trainer:
        trainer.forward_backward(case.update)
        seeded_step(trainer, seed=1)
        state_bytes = BYTES_PER_PARAMETER * sum(tensor.numel() for tensor in expected.weights.values())
        for _ in range(2):  # Only the first has to pin host memory.
            before = torch.cuda.memory_allocated()
            trainer.offload()
            assert before - torch.cuda.memory_allocated() >= state_bytes, "The offload freed too little."
            trainer.restore()
        assert_same(sequel(trainer, case), expected)


@pytest.mark.parametrize("in_background", [False, True], ids=["foreground", "background"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_trainer_goes_on_from_a_checkpoint(device, tiny, kind, in_background, tmp_path):
    case, start_trainer = prepare(kind, tiny)
    with start_trainer() as trainer, ThreadPoolExecutor() as threads:
        seeded_step(trainer, seed=1)
        if in_background:
            assert trainer.snapshot() is None
            writing = threads.submit(trainer.save_snapshot, tmp_path)
            trainer.offload()
            trainer.restore()
        else:
            trainer.save(tmp_path)
        expected = sequel(trainer, case)
        if in_background:
            writing.result()
    with start_trainer() as resumed:
        resumed.load(tmp_path)
        assert_same(sequel(resumed, case), expected)
    shutil.rmtree(tmp_path)  # The timed model's checkpoint has 8 GB.


def test_state_that_stays_on_the_card_is_found(device, tiny, monkeypatch):
    monkeypatch.setattr(MegatronTrainer, "_state_tensors", lambda self: self.network.parameters())
    with pytest.raises(AssertionError, match="freed too little"):
        test_an_offload_frees_the_state_and_changes_nothing(device, tiny, "the distributed optimizer")


def test_a_lost_optimizer_is_found(device, tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(MegatronTrainer, "load", partialmethod(MegatronTrainer.load, weights_only=True))
    with pytest.raises(AssertionError, match="after the next step"):
        test_a_new_trainer_goes_on_from_a_checkpoint(device, tiny, "the distributed optimizer", False, tmp_path)


def prepare(kind, tiny):
    """The learning rate is large enough for each step to show in bfloat16 weights."""
    distributed = kind == "the distributed optimizer"
    case = small_case() if distributed else timed_case(tiny)
    return case, partial(open_trainer, case, optimizer=Optimizer(lr=1e-3, use_distributed_optimizer=distributed))


def seeded_step(trainer, seed):
    generator = torch.Generator(trainer.device)
    generator.manual_seed(seed)
    for buffer in trainer.ddp.buffers:
        buffer.grad_data.normal_(generator=generator)
    trainer.step()


def sequel(trainer, case):
    training = Pass.of(trainer, case.update)
    before = weights_of(trainer)
    seeded_step(trainer, seed=2)
    after = weights_of(trainer)
    change, _ = relative_errors(after, before)
    assert change > 0, "A step did not change the weights."
    return Sequel(training, after)


def assert_same(actual, expected):
    assert_close("the next pass", actual.training, expected.training, LIMITS["bfloat16"] | {"worst logprob": 0.0})
    _, worst = relative_errors(actual.weights, expected.weights)
    assert worst == 0, "The weights differ after the next step."
