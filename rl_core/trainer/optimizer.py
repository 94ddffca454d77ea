"""Wraps Megatron's optimizer and learning-rate schedule, and skips any update whose gradient is not finite."""

import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from rl_core.trainer.protocol import OptimizerStep, TrainerSpec

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, ddp: Any, spec: TrainerSpec, dtype: torch.dtype) -> None:
        self.spec = spec
        self.device = next(ddp.parameters()).device
        settings = spec.policy.megatron_cfg.optimizer
        config = OptimizerConfig(**settings.model_dump(), bf16=dtype == torch.bfloat16, params_dtype=dtype)
        self.megatron = get_megatron_optimizer(config, [ddp])
        self.parts = [part for part in self.megatron.chained_optimizers if part.optimizer is not None]
        """Megatron's optimizers. Experts that are divided among ranks have one of their own."""
        self.adams = [part.optimizer for part in self.parts]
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
            parameters = self.megatron.get_parameters()
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            torch._foreach_mul_(gradients, limit / (norm + 1e-6))
        self.megatron.step_with_ready_grads()
        self.schedule.step(1)
        return result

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
        """Moves Adam and the schedule to where they are after this many updates."""
        for adam in self.adams:
            if isinstance(adam, torch.optim.AdamW):
                for parameter, moments in adam.state.items():
                    moments["step"] = torch.tensor(float(updates), device=parameter.device)
            else:
                for group in adam.param_groups:  # The FusedAdam of Transformer Engine or Apex counts by group.
                    group["step"] = updates
        self._configure(updates)

    def _configure(self, updates: int) -> None:
        """Applies the recipe's settings, and starts the schedule after `updates` updates."""
        config = self.spec.policy.megatron_cfg
        settings = config.optimizer
        schedule = config.scheduler
        for adam in self.adams:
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
