"""Wraps Megatron's optimizer and learning-rate schedule, and skips any update whose gradient is not finite."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from rl_core.config.policy import trainer as sections
from rl_core.trainer.protocol import OptimizerStep, TrainerSpec

MOMENTS = ("exp_avg", "exp_avg_sq")
_ON_HOST = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0, "use_precision_aware_optimizer": True}


def is_offloaded(settings: sections.Optimizer, device: torch.device) -> bool:
    """Without a GPU the state is in host memory anyway."""
    return settings.optimizer_cpu_offload and device.type == "cuda"


def is_sharded(settings: sections.Optimizer, device: torch.device) -> bool:
    """Only Megatron's distributed optimizer keeps no master weights on the GPU when it offloads."""
    return settings.use_distributed_optimizer or is_offloaded(settings, device)


class Optimizer:
    def __init__(self, ddp: Any, spec: TrainerSpec, dtype: torch.dtype) -> None:
        self.spec = spec
        self.device = next(ddp.parameters()).device
        settings = spec.policy.megatron_cfg.optimizer
        self.is_on_host = is_offloaded(settings, self.device)
        options = settings.model_dump(exclude={"optimizer_cpu_offload"}) | (_ON_HOST if self.is_on_host else {})
        options["use_distributed_optimizer"] = is_sharded(settings, self.device)
        config = OptimizerConfig(**options, bf16=dtype == torch.bfloat16, params_dtype=dtype)
        self.megatron = get_megatron_optimizer(config, [ddp])
        self.parts = [part for part in self.megatron.chained_optimizers if part.optimizer is not None]
        """Megatron's optimizers. Experts that are divided among ranks have one of their own."""
        self.adams = [adam for part in self.parts for adam in self._adams_of(part)]
        self._configure(updates=0)

    @property
    def updates(self) -> int:
        """The number of updates applied so far."""
        return int(self.schedule.num_steps)

    def step(self) -> OptimizerStep:
        """Clips the gradient and applies it.

        If its norm is not finite, the weights and the schedule stay as they are.
        """
        self.megatron.prepare_grads()
        norm = self._gradient_norm()
        result = OptimizerStep(norm, float(self.megatron.param_groups[0]["lr"]))
        if not math.isfinite(norm):
            return result
        limit = self.spec.policy.max_grad_norm
        if limit and norm > limit:
            torch._foreach_mul_(list(self._gradients()), limit / (norm + 1e-6))
        self.megatron.step_with_ready_grads()
        self.schedule.step(1)
        return result

    def state_of(self, weight: Any) -> tuple[int, dict[str, Tensor]]:
        """Returns the first element of `weight` that this rank updates, and its state by the checkpoint's names.

        The names do not depend on where the state is, so a run may be resumed with the optimizer elsewhere.
        """
        for part in self.parts if weight.requires_grad else []:
            start, master = self._master_of(weight, part)
            for adam in self._adams_of(part):
                if master in adam.state:
                    moments = {name: adam.state[master][name] for name in MOMENTS}
                    if self.spec.policy.megatron_cfg.optimizer.use_distributed_optimizer:
                        return start, {"param": master} | moments
                    return start, moments if weight.dtype == torch.float32 else {"fp32_param": master} | moments
        return 0, {}

    def tensors_on_device(self) -> Iterator[Tensor]:
        """Yields the master weights and Adam's state, unless the host has them."""
        if self.is_on_host:
            return
        yield from self.megatron.get_parameters()
        for adam in self.adams:
            for moments in adam.state.values():
                yield from filter(torch.is_tensor, moments.values())

    def _adams_of(self, part: Any) -> list[Any]:
        return list(part.optimizer.sub_optimizers) if self.is_on_host else [part.optimizer]

    def _master_of(self, weight: Any, part: Any) -> tuple[int, Any]:
        """Returns where the tensor that Adam would update starts in `weight`, and that tensor if the part has one."""
        if not isinstance(part, DistributedOptimizer):
            return 0, weight if weight.dtype == torch.float32 else weight.main_param
        if weight not in part.model_param_group_index_map:
            return 0, None
        group, position = part.model_param_group_index_map[weight]
        shard = part.optimizer.param_groups[group]["params"][position]
        master = part.optimizer.param_to_inner_param[shard] if self.is_on_host else shard
        return part._get_model_param_range_map(weight)["param"].start, master

    def _gradients(self) -> Iterator[Tensor]:
        """An offloaded optimizer's parameters may be bfloat16, so Megatron keeps their float32 gradients apart."""
        for parameter in self.megatron.get_parameters():
            gradient = getattr(parameter, "decoupled_grad", parameter.grad)
            if gradient is not None:
                yield gradient

    def _gradient_norm(self) -> float:
        """Returns the norm over all ranks, and waits for the GPU once. Megatron's own waits once for each tensor."""
        total = torch.zeros(1, device=self.device)
        for part in self.megatron.chained_optimizers:
            square = torch.zeros_like(total)
            gradients = part.get_grads_for_grad_norm() if part in self.parts else []
            if gradients:
                square += torch.stack(torch._foreach_norm(gradients)).norm().square()
            dist.all_reduce(square, group=part.get_grad_stats_parallel_group())
            total += square
        return math.sqrt(total.item())

    def create_missing_moments(self) -> None:
        """Gives each parameter the state that Adam would create at its first update."""
        for adam in self.adams:
            for group in adam.param_groups:
                for parameter in group["params"]:
                    state = adam.state[parameter]
                    if not state:
                        state.update({name: torch.zeros_like(parameter) for name in MOMENTS})
                        if isinstance(adam, torch.optim.AdamW):
                            state["step"] = torch.zeros((), device=parameter.device)

    def set_updates(self, updates: int) -> None:
        """Moves Adam and the schedule to where they are after this many updates, once a checkpoint is loaded."""
        for adam in self.adams:
            if isinstance(adam, torch.optim.AdamW):
                for parameter, moments in adam.state.items():
                    moments["step"] = torch.tensor(float(updates), device=parameter.device)
            else:
                for group in adam.param_groups:  # The FusedAdam of Transformer Engine or Apex counts by group.
                    group["step"] = updates
        self._configure(updates)
        if self.is_on_host:
            self._copy_float32_weights_to_host()

    @torch.no_grad()
    def _copy_float32_weights_to_host(self) -> None:
        """A float32 weight is its own master, so a checkpoint may hold no other."""
        for part in self.parts:
            for shard, master in part.optimizer.param_to_inner_param.items():
                if shard.dtype == torch.float32:
                    master.copy_(shard)

    def _configure(self, updates: int) -> None:
        """Applies the recipe's settings, and starts the schedule after `updates` updates."""
        config = self.spec.policy.megatron_cfg
        settings = config.optimizer
        schedule = config.scheduler
        for adam in (part.optimizer for part in self.parts):  # One that offloads passes its groups on at each step.
            for group in adam.param_groups:
                group.update(max_lr=settings.lr, min_lr=settings.min_lr, eps=settings.adam_eps)
                group.update(betas=(settings.adam_beta1, settings.adam_beta2))
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True
        decay_steps = schedule.lr_decay_iters or self.spec.total_updates
        self.schedule = OptimizerParamScheduler(
            self.megatron,
            init_lr=schedule.lr_warmup_init,
            max_lr=settings.lr,
            min_lr=settings.min_lr,
            lr_warmup_steps=schedule.lr_warmup_iters,
            lr_decay_steps=max(decay_steps, schedule.lr_warmup_iters + 1),
            lr_decay_style=schedule.lr_decay_style,
            start_wd=settings.weight_decay,
            end_wd=settings.weight_decay,
            wd_incr_steps=1,
            wd_incr_style="constant",
        )
        self.schedule.step(updates)
