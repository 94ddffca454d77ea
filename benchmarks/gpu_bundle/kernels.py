"""Checks each fused kernel alone against its plain twin."""

from dataclasses import replace
from pkgutil import resolve_name

import torch

from benchmarks.gpu_bundle.distances import relative_errors
from benchmarks.gpu_bundle.result import Result
from benchmarks.gpu_bundle.trainers import gradient_of, open_trainer, weights_of
from benchmarks.gpu_bundle.workloads import GPU, Workload
from rl_core.config.policy import Optimizer
from rl_core.trainer.kernels.choice import FAST_PATHS
from rl_core.trainer.kernels.proofs import TOLERANCES, Differs, ScanShape, Shape

_ADAM = Optimizer(lr=1e-2, adam_eps=1e-2, weight_decay=0.0)  # With a tiny epsilon, Adam would hide a wrong clipping.
_EXPERT_SHAPE = (768, 2048)  # This is Qwen3-30B-A3B's.
_SCANS = (ScanShape(128, 128, has_delta_rule=True), ScanShape(128, 80, has_delta_rule=False))  # Qwen3.5 and Nemotron.


def check_fast_path(workload: Workload, name: str, dtype: torch.dtype, result: Result) -> None:
    """Runs the proof that a trainer runs at its start, with the sizes of the workload's model."""
    config = workload.config
    shape = Shape(
        groups=config.num_key_value_heads,
        queries_per_group=config.num_attention_heads // config.num_key_value_heads,
        head_size=config.head_dim,
        mlp_width=config.intermediate_size,
        has_head_norms=True,
        dtype=dtype,
        device=GPU,
        expert_shape=_EXPERT_SHAPE,
    )
    path = FAST_PATHS[name]
    try:
        for scan in _SCANS if name == "scan" else [None]:
            path.prove(resolve_name(path.function), replace(shape, scan=scan))
    except Differs as difference:
        result.require(False, f"The fused {name} failed its proof: {difference}.")


def check_adam(workload: Workload, result: Result) -> None:
    """Gives the trainer's gradients to torch's plain clipping and AdamW, and compares two steps."""
    limit = TOLERANCES[torch.float32]
    with open_trainer(workload, kernels="plain", precision="float32", optimizer=_ADAM) as trainer:
        start = weights_of(trainer)
        copies = weights_of(trainer)
        adam = torch.optim.AdamW(copies.values(), _ADAM.lr, eps=_ADAM.adam_eps, weight_decay=0, foreach=False)
        for step in (1, 2):
            trainer.forward_backward(workload.update)
            for name, gradient in gradient_of(trainer).items():
                copies[name].grad = gradient
            largest_norm = trainer.spec.policy.max_grad_norm or float("inf")
            norm = float(torch.nn.utils.clip_grad_norm_(copies.values(), largest_norm, foreach=False))
            adam.step()
            result.at_most(f"step {step}: gradient norm", abs(trainer.step().grad_norm / norm - 1), limit)
        change = {name: tensor - start[name] for name, tensor in trainer.named_weights()}
    whole, _ = relative_errors(change, {name: tensor - start[name] for name, tensor in copies.items()})
    result.at_most("change of the weights", whole, limit)
