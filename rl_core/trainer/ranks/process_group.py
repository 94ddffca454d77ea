"""Joins this process to the trainer's other ranks, and leaves them again."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

from rl_core.config.cluster import LONGEST_HANG_TIMEOUT
from rl_core.config.policy import Precision
from rl_core.trainer.protocol import TrainerSpec

COLLECTIVE_TIMEOUT = 2 * LONGEST_HANG_TIMEOUT
"""A rank may wait for as long as another makes progress. The flow decides what is a hang, and names the rank."""


def join_ranks(spec: TrainerSpec, *, torchrun: bool) -> torch.device:
    """Starts the process group and Megatron's groups, and returns this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if torchrun else 0)
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if torchrun:
        dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    parallel_state.initialize_model_parallel(
        **spec.policy.megatron_cfg.parallelism.settings,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=COLLECTIVE_TIMEOUT // timedelta(minutes=1),
    )
    return device


def common_precision(own: Precision, device: torch.device) -> Precision:
    """Returns bfloat16 only if every rank chose it. Nodes with different hardware may resolve `auto` differently."""
    all_bfloat16 = torch.tensor(int(own == "bfloat16"), device=device)
    dist.all_reduce(all_bfloat16, dist.ReduceOp.MIN)
    return "bfloat16" if all_bfloat16.item() else "float32"


def leave_ranks() -> None:
    MoEAuxLossAutoScaler.main_loss_backward_scale = None  # Megatron keeps it on the device of its first trainer.
    if dist.is_initialized():
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
