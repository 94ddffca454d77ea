"""One case of the trainer on the pretend GPU: what every rank does, and what transformers says should come of it."""

from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import Update, plan_updates
from rl_core.model.files import TensorFolder
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import TrainerInfo, TrainerSpec
from tests.builders import hf_logprobs, random_samples, trainer_spec
from tests.pretend_gpu.device import pretend_gpu
from tests.trainer.gradients import config_for, distance, plain_backward

LR = 1e-2
ADAM_EPS = 1e-2  # With a tiny one, Adam's first step is the sign of the gradient, which rounding can flip.
SETTINGS = (
    f"policy.megatron_cfg.optimizer={{lr: {LR}, adam_eps: {ADAM_EPS}, weight_decay: 0.0}}",
    "policy.max_grad_norm=0.5",
    "policy.generation.temperature=0.7",
    "policy.sequence_packing.train_mb_tokens=40",
    "loss_fn.reference_policy_kl_penalty=0.1",
)
SAMPLES = random_samples(groups=2, size=2)


@dataclass(frozen=True)
class Case:
    spec: TrainerSpec
    update: Update
    folder: Path


@dataclass(frozen=True)
class Outcome:
    """What one rank saw. The tensors that it published are in the case's folder."""

    info: TrainerInfo
    kernels: set[str]
    logprobs: dict
    reference_logprobs: dict
    grad_norm: float
    bytes_before_offload: int
    bytes_after_offload: int


@dataclass(frozen=True)
class Expected:
    update: Update
    logprobs: dict
    gradient: dict
    grad_norm: float
    weights: dict
    change: dict


def case_for(family, folder, *overrides):
    config = config_for(*SETTINGS, *overrides, architecture=family, size=len(SAMPLES))
    return Case(trainer_spec(config), expected_for(family).update, folder)


def run_case(case, *, torchrun=False):
    """Trains a step and saves it. Then it trains the next step twice: after an offload, and after a load."""
    sequences = {number: row.tokens for number, row in case.update.rows.items()}
    with pretend_gpu() as gpu, closing(MegatronTrainer(case.spec, torchrun=torchrun)) as trainer:
        assert trainer.device.type == "cuda"
        gpu.kernels.clear()  # The kernels' checks at the start do not count as their use.
        logprobs = deepcopy(trainer.forward_backward(case.update))  # A download that is not done must show.
        trainer.publish(case.folder / "gradient", gradient=True)
        grad_norm = trainer.step().grad_norm
        trainer.publish(case.folder / "first")
        trainer.save(case.folder / "checkpoint")

        bytes_before_offload = gpu.live
        trainer.offload()
        bytes_after_offload = gpu.live
        trainer.restore()
        reference_logprobs = deepcopy(trainer.score(sequences, reference=True))
        _train_one_row(trainer, case.update, case.folder / "second")

        trainer.load(case.folder / "checkpoint")
        _train_one_row(trainer, case.update, case.folder / "resumed")
        dist.barrier()
        return Outcome(
            trainer.info(),
            set(gpu.kernels),
            logprobs,
            reference_logprobs,
            grad_norm,
            bytes_before_offload,
            bytes_after_offload,
        )


def _train_one_row(trainer, update, folder):
    """A single row leaves a second data-parallel rank idle."""
    trainer.forward_backward(replace(update, rows={0: update.rows[0]}))
    trainer.step()
    trainer.publish(folder)


@cache
def expected_for(family):
    config = config_for(*SETTINGS, architecture=family, size=len(SAMPLES))
    model = AutoModelForCausalLM.from_pretrained(config.policy.model_name, dtype=torch.float32)
    logprobs = [hf_logprobs(model, one.token_ids, one.positions, 0.7).detach().numpy() for one in SAMPLES]
    scored = [
        replace(sample, policy_logprobs=values, reference_logprobs=values)
        for sample, values in zip(SAMPLES, logprobs, strict=True)
    ]
    (update,) = plan_updates(mask_batch(scored, config), len(SAMPLES))
    weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    gradient = {name: tensor.clone() for name, tensor in plain_backward(model, SAMPLES, config).gradient.items()}
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.policy.max_grad_norm).item()
    torch.optim.AdamW(model.parameters(), lr=LR, eps=ADAM_EPS, weight_decay=0).step()
    change = {name: parameter.detach() - weights[name] for name, parameter in model.named_parameters()}
    return Expected(update, dict(enumerate(logprobs)), gradient, grad_norm, weights, change)


def check_case(family, case, outcomes):
    """Compares what the ranks did with transformers, and with each other after an offload and a load."""
    expected = expected_for(family)
    exact = case.spec.policy.precision == "float32"
    gradient, first, second, resumed = (
        dict(TensorFolder(case.folder / name)) for name in ("gradient", "first", "second", "resumed")
    )
    for kind in ("logprobs", "reference_logprobs"):
        logprobs = {row: values for outcome in outcomes for row, values in getattr(outcome, kind).items()}
        for row, values in expected.logprobs.items():
            np.testing.assert_allclose(logprobs[row], values, rtol=0, atol=1e-4 if exact else 0.1)
    assert gradient.keys() == first.keys() == expected.gradient.keys()
    if exact:
        torch.testing.assert_close(gradient, expected.gradient, rtol=0, atol=1e-5)
    assert distance(gradient, expected.gradient) < 0.03

    dtype = getattr(torch, case.spec.policy.precision)
    start = {name: tensor.to(dtype).float() for name, tensor in expected.weights.items()}
    change = {name: first[name].float() - start[name] for name in start}
    rounded = {name: (start[name] + expected.change[name]).to(dtype).float() - start[name] for name in start}
    assert distance(change, rounded) < (1e-4 if exact else 0.15)
    assert distance(second, first) > 0
    torch.testing.assert_close(resumed, second, rtol=0, atol=0)

    for outcome in outcomes:
        assert outcome.grad_norm == pytest.approx(expected.grad_norm, rel=1e-4 if exact else 0.03)
        assert outcome.bytes_after_offload < 0.01 * outcome.bytes_before_offload
    _check_kernels(case.spec.policy, outcomes)


def _check_kernels(policy, outcomes):
    """No rank fell back, and the kernels that they report did run."""
    is_fused = policy.kernels != "plain"
    has_flash = is_fused and policy.precision == "bfloat16"
    for outcome in outcomes:
        assert outcome.info.kernel_fallbacks == {}
        for path, choice in outcome.info.kernels.items():
            assert (choice == "fused") == (has_flash if path == "attention" else is_fused), path
    ran = set().union(*(outcome.kernels for outcome in outcomes))
    for path in ("logprobs", "rope", "swiglu"):
        assert (f"triton::{path}_forward" in ran) == (f"triton::{path}_backward" in ran) == is_fused
    assert ("aten::_flash_attention_backward" in ran) == has_flash
    assert "aten::_fused_adamw_" in ran
