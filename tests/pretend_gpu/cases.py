"""One case of the trainer on the pretend GPU: what every rank does, and what transformers says should come of it."""

from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from rl_core.algorithm.loss import PolicyLoss
from rl_core.algorithm.updates import Update
from rl_core.model.files import TensorFolder
from rl_core.trainer.kernels.choice import FAST_PATHS
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import TrainerInfo, TrainerSpec
from tests.builders import hf_logprobs, random_samples, trainer_spec
from tests.pretend_gpu.device import pretend_gpu
from tests.random_models import MIXTURES, hf_model
from tests.routes import Choices, routes_of
from tests.trainer.families import backward_in_transformers, with_stored_names
from tests.trainer.gradients import config_for, distance

LR = 1e-2
ADAM_EPS = 1e-2  # With a tiny one, Adam's first step is the sign of the gradient, which rounding can flip.
SETTINGS = (
    f"policy.megatron_cfg.optimizer={{lr: {LR}, adam_eps: {ADAM_EPS}, weight_decay: 0.0}}",
    "policy.max_grad_norm=0.5",
    "policy.generation.temperature=0.7",
    "policy.sequence_packing.train_mb_tokens=40",
    "loss_fn.reference_policy_kl_penalty=0.1",
    # Under `group`, most of the gradient comes from a sample in which bfloat16 flips gpt-oss's clamp.
    "grpo.adv_estimator.std_of=others",
)
SAMPLES = random_samples(groups=2, size=2)
OPTIONS = {
    "float32": "policy.precision=float32",
    "bfloat16": "policy.precision=bfloat16",
    "plain": "policy.kernels=plain",
    "sharded": "policy.megatron_cfg.optimizer.use_distributed_optimizer=true",
    "LoRA": "policy.megatron_cfg.peft.enabled=true",
    "recompute": "policy.megatron_cfg.activation_checkpointing=true",
    "TP": "policy.megatron_cfg.tensor_model_parallel_size=2",
    "SP": "policy.megatron_cfg.sequence_parallel=true",
    "PP": "policy.megatron_cfg.pipeline_model_parallel_size=2",
    "EP": "policy.megatron_cfg.expert_model_parallel_size=2",
    "CP": "policy.megatron_cfg.context_parallel_size=2",
}
KERNELS = {
    "logprobs": {"triton::logprobs_forward", "triton::logprobs_backward"},
    "rope": {"triton::rope_forward", "triton::rope_backward"},
    "swiglu": {"triton::_fwd_kernel_mr", "triton::_bwd_kernel_mr"},
    "attention": {"aten::_flash_attention_backward"},
    "flash4": {"flash4::forward", "flash4::backward"},
    "norm": {"quack::forward", "quack::backward"},
    "experts": {"aten::_grouped_mm"},
    "expert_gradients": {"triton::add_expert_gradients"},
    "rows": {"triton::gather_and_sum"},
    "convolution": {"triton::convolution_forward", "triton::convolution_backward", "triton::convolution_transposed"},
    "scan": {"fla::forward", "fla::backward"},
}


@dataclass(frozen=True)
class Case:
    architecture: str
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
    unreplayed_logprobs: dict
    """With router replay, the first policy's logprobs on the routes that it chooses itself."""
    waits: dict
    """The host's waits for the GPU in the first forward and backward passes, by line."""
    metrics: dict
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


def case_for(name, folder):
    """A case's name is an architecture, and then some of `OPTIONS`.

    In bfloat16 a router may flip a near tie, so a mixture then replays the routes that transformers took.
    """
    architecture, *options = name.split()
    settings = [OPTIONS[option] for option in options]
    if architecture in MIXTURES and "bfloat16" in options:
        settings.append("policy.router_replay.enabled=true")
    config = config_for(*SETTINGS, *settings, architecture=architecture, size=len(SAMPLES))
    return Case(architecture, trainer_spec(config), expected_for(architecture).update, folder)


def run_case(case, *, torchrun=False):
    """Trains a step and saves it. Then it trains the next step twice: after an offload, and after a load."""
    sequences = {number: replace(row.tokens, arrays={}) for number, row in case.update.rows.items()}
    with (
        patch("rl_core.trainer.kernels.choice.NARROWEST_NORM", 0),
        pretend_gpu(has_fla=True) as gpu,
        closing(MegatronTrainer(case.spec, torchrun=torchrun)) as trainer,
    ):
        assert trainer.device.type == "cuda"
        gpu.kernels.clear()  # The kernels' checks at the start do not count as their use.
        unreplayed = deepcopy(trainer.score(sequences)) if case.spec.policy.router_replay.enabled else {}
        gpu.syncs.clear()
        logprobs = deepcopy(trainer.forward_backward(case.update))  # A download that is not done must show.
        waits = dict(gpu.syncs)
        trainer.publish(case.folder / "gradient", gradient=True)
        step = trainer.step()
        trainer.publish(case.folder / "first")
        assert trainer.snapshot() is None

        bytes_before_offload = gpu.live
        trainer.offload()
        bytes_after_offload = gpu.live
        trainer.save_snapshot(case.folder / "checkpoint")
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
            unreplayed,
            waits,
            step.metrics,
            step.grad_norm,
            bytes_before_offload,
            bytes_after_offload,
        )


def _train_one_row(trainer, update, folder):
    """A single row leaves a second data-parallel rank idle."""
    trainer.forward_backward(replace(update, rows={0: update.rows[0]}))
    trainer.step()
    trainer.publish(folder)


@cache
def expected_for(architecture):
    config = config_for(*SETTINGS, architecture=architecture, size=len(SAMPLES))
    model = hf_model(config.policy.model_name)
    samples = SAMPLES
    if architecture in MIXTURES:
        samples = [replace(sample, arrays=routes_of(model, sample.token_ids)) for sample in SAMPLES]
    update, result = backward_in_transformers(model, samples, config)
    rows = {number: replace(row, reference=row.previous) for number, row in update.rows.items()}
    gradient = deepcopy(result.gradient)
    weights = _trained_weights(model)
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.policy.max_grad_norm).item()
    torch.optim.AdamW(model.parameters(), lr=LR, eps=ADAM_EPS, weight_decay=0).step()
    change = {name: tensor - weights[name] for name, tensor in _trained_weights(model).items()}
    return Expected(replace(update, rows=rows), dict(enumerate(result.logprobs)), gradient, grad_norm, weights, change)


@cache
def bfloat16_limit(architecture):
    """Returns the largest relative error of a gradient in bfloat16.

    It is 0.03, unless transformers' own is near that or above it, as with tiny delta layers. transformers gets what
    the trainer gets: the same routes, and the update with its previous logprobs from float32.
    """
    config = config_for(*SETTINGS, architecture=architecture, size=len(SAMPLES))
    exact_model, rounding_model = (hf_model(config.policy.model_name, dtype=dtype) for dtype in ("float32", "bfloat16"))
    expected = expected_for(architecture)
    rows = list(expected.update.rows.values())

    def logprobs(model):
        temperature = config.policy.generation.temperature
        return torch.cat([hf_logprobs(model, row.tokens.ids, row.tokens.positions, temperature) for row in rows])

    with Choices() as choices:
        logprobs(exact_model)
    with Choices(follow=choices):
        PolicyLoss(logprobs(rounding_model), rows, expected.update.denominators, config.loss_fn).value.backward()
    gradient = {name: tensor.grad for name, tensor in rounding_model.named_parameters() if tensor.grad is not None}
    return max(0.03, 1.5 * distance(with_stored_names(rounding_model, gradient), expected.gradient))


def _trained_weights(model):
    trained = {name: tensor.detach().clone() for name, tensor in model.named_parameters() if tensor.grad is not None}
    return with_stored_names(model, trained)


def check_case(case, outcomes):
    """Compares what the ranks did with transformers, and with each other after an offload and a load."""
    expected = expected_for(case.architecture)
    policy = case.spec.policy
    exact = policy.precision == "float32"
    limit = 1e-4 if exact else bfloat16_limit(case.architecture)
    gradient, first, second, resumed = (
        dict(TensorFolder(case.folder / name)) for name in ("gradient", "first", "second", "resumed")
    )
    _check_logprobs(policy, expected, outcomes)
    assert gradient.keys() == first.keys() >= expected.gradient.keys()
    assert not any(gradient.pop(name).any() for name in first.keys() - expected.gradient.keys())  # Routers' biases.
    if exact:
        torch.testing.assert_close(gradient, expected.gradient, rtol=0, atol=1e-5)
    assert distance(gradient, expected.gradient) < limit

    start = {name: tensor.to(first[name].dtype).float() for name, tensor in expected.weights.items()}
    change = {name: first[name].float() - start[name] for name in start}
    rounded = {name: (start[name] + expected.change[name]).to(first[name].dtype) - start[name] for name in start}
    assert distance(change, rounded) < (limit if exact else 5 * limit)
    assert distance(second, first) > 0
    torch.testing.assert_close(resumed, second, rtol=0, atol=0)

    for outcome in outcomes:
        assert outcome.grad_norm == pytest.approx(expected.grad_norm, rel=1e-4 if exact else 0.03)
        assert outcome.bytes_after_offload < 0.01 * outcome.bytes_before_offload
        assert ("moe/rerouted_share" in outcome.metrics) == policy.router_replay.enabled
    _check_kernels(policy, outcomes)
    _check_waits(policy, outcomes)


def check_lora_case(case, outcomes):
    """New adapters change nothing, so the logprobs are transformers'. Training moves the merged weights."""
    first, second, resumed = (dict(TensorFolder(case.folder / name)) for name in ("first", "second", "resumed"))
    _check_logprobs(case.spec.policy, expected_for(case.architecture), outcomes)
    assert distance(second, first) > 0
    torch.testing.assert_close(resumed, second, rtol=0, atol=0)
    assert all(outcome.bytes_after_offload < 0.01 * outcome.bytes_before_offload for outcome in outcomes)
    _check_kernels(case.spec.policy, outcomes)
    _check_waits(case.spec.policy, outcomes)


def _check_logprobs(policy, expected, outcomes):
    def joined(kind):
        return {row: values for outcome in outcomes for row, values in getattr(outcome, kind).items()}

    close = {"rtol": 0, "atol": 1e-4 if policy.precision == "float32" else 0.1}
    torch.testing.assert_close(joined("logprobs"), expected.logprobs, **close)
    if policy.router_replay.enabled:  # The reference policy chooses its own routes.
        torch.testing.assert_close(joined("reference_logprobs"), joined("unreplayed_logprobs"), rtol=0, atol=0)
    else:
        torch.testing.assert_close(joined("reference_logprobs"), expected.logprobs, **close)


def _check_kernels(policy, outcomes):
    """No rank fell back, and the kernels that they report did run."""
    for outcome in outcomes:
        assert outcome.info.kernel_fallbacks == {}
        for name, choice in outcome.info.kernels.items():
            path = FAST_PATHS[name]
            can_run = getattr(torch, policy.precision) in path.gpu_dtypes and (
                name == "scan" or bool(find_spec(path.package))
            )
            assert (choice == "fused") == (can_run and policy.kernels != "plain"), name
    ran = set().union(*(outcome.kernels for outcome in outcomes))
    fused = {name for name, choice in outcomes[0].info.kernels.items() if choice == "fused"}
    if "flash4" in fused:  # It takes the place of the other.
        fused.discard("attention")
    for name, kernels in KERNELS.items():
        assert kernels & ran == (kernels if name in fused else set())
    assert "aten::_fused_adamw_" in ran


def _check_waits(policy, outcomes):
    """The host waits once, for all logprobs, unless it must learn sizes from other ranks or loop over experts."""
    parallelism = policy.megatron_cfg.parallelism
    for outcome in outcomes:
        if parallelism.expert == parallelism.pipeline == 1 and outcome.info.kernels.get("experts") != "plain":
            assert sum(outcome.waits.values()) <= 1, outcome.waits
