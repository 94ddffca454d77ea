"""Wraps Megatron's optimizer and learning-rate schedule, and skips any update whose gradient is not finite."""

import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from rl_core.trainer.protocol import OptimizerStep, TrainerSpec


class Optimizer:
    def __init__(self, ddp: Any, spec: TrainerSpec, dtype: torch.dtype) -> None:
        self.spec = spec
        self.device = next(ddp.parameters()).device
        settings = spec.policy.megatron_cfg.optimizer
        config = OptimizerConfig(**settings.model_dump(), bf16=dtype == torch.bfloat16, params_dtype=dtype)
        self.megatron = get_megatron_optimizer(config, [ddp])
        self.adam = self.megatron.optimizer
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
        result = OptimizerStep(norm, float(self.adam.param_groups[0]["lr"]))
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
        (optimizer,) = self.megatron.chained_optimizers
        square = torch.zeros(1, device=self.device)
        if gradients := optimizer.get_grads_for_grad_norm():
            square += torch.stack(torch._foreach_norm(gradients)).norm().square()
        dist.all_reduce(square, group=optimizer.get_grad_stats_parallel_group())
        return math.sqrt(square.item())

    def sharded_state(self, model_state: dict[str, Any], metadata: dict[str, Any], *, loading: bool) -> Any:
        """Returns the optimizer's part of a distributed checkpoint, to be saved or loaded into."""
        if isinstance(self.adam, torch.optim.AdamW):
            self._create_missing_state()
        return self.megatron.sharded_state_dict(model_state, is_loading=loading, metadata=metadata)

    def _create_missing_state(self) -> None:
        """Gives each parameter its Adam state. Torch creates it lazily, and Megatron fails on an empty one."""
        for group in self.adam.param_groups:
            for parameter in group["params"]:
                if not self.adam.state.get(parameter):
                    self.adam.state[parameter] = {
                        "step": torch.zeros((), device=parameter.device),
                        "exp_avg": torch.zeros_like(parameter),
                        "exp_avg_sq": torch.zeros_like(parameter),
                    }

    def load_state(self, state: Any, updates: int) -> None:
        # Megatron finds each group's saved state by its learning rates, among other things, and these may have changed.
        saved = state.get("optimizer", state)["param_groups"][0]
        for group in self.adam.param_groups:
            group.update(max_lr=saved["max_lr"], min_lr=saved["min_lr"])
        self.megatron.load_state_dict(state)
        if isinstance(self.adam, torch.optim.AdamW):
            # Megatron gives all parameters one `step` tensor, which Adam would increment once for each of them.
            for parameter, moments in self.adam.state.items():
                moments["step"] = torch.tensor(float(updates), device=parameter.device)
        self._configure(updates)

    def _configure(self, updates: int) -> None:
        """Applies the recipe's settings, and starts the schedule after `updates` updates.

        The recipe's values replace those that a checkpoint was saved with.
        """
        config = self.spec.policy.megatron_cfg
        settings = config.optimizer
        schedule = config.scheduler
        for group in self.adam.param_groups:
            group.update(max_lr=settings.lr, min_lr=settings.min_lr, eps=settings.adam_eps)
            group.update(betas=(settings.adam_beta1, settings.adam_beta2))
            if isinstance(self.adam, torch.optim.AdamW):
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
