"""Converts the settings of NeMo-RL's two trainers: their layout, optimizer, schedule, packing and LoRA."""

from rl_core.config.algorithm import Grpo
from rl_core.config.nemo.conversion import Conversion

_MEGATRON = "policy.megatron_cfg"
_DTENSOR = "policy.dtensor_cfg"
_OPTIMIZER = f"{_MEGATRON}.optimizer"
_SCHEDULER = f"{_MEGATRON}.scheduler"
_DTENSOR_LAYOUT = {
    "tensor_parallel_size": "tensor_model_parallel_size",
    "context_parallel_size": "context_parallel_size",
    "expert_parallel_size": "expert_model_parallel_size",
    "sequence_parallel": "sequence_parallel",
    "activation_checkpointing": "activation_checkpointing",
}
_SMALLER_ADAM_STATE = ("exp_avg_dtype", "exp_avg_sq_dtype", "store_param_remainders")

NEAREST_LAYOUT = (
    "The DTensor trainer shards weights among all ranks, and may offload them or keep Adam's state in bfloat16. This "
    "is the nearest Megatron layout, which does none of that. `winnow check --gpu CARD` says whether it fits."
)


def convert_trainer(conversion: Conversion) -> None:
    """Converts the keys of the trainer that is enabled."""
    dtensor_enabled = conversion.peek(f"{_DTENSOR}.enabled")
    if conversion.peek(f"{_MEGATRON}.enabled", default=not dtensor_enabled):
        _convert_megatron_trainer(conversion)
        _convert_lora(conversion, f"{_MEGATRON}.peft", init_key="lora_A_init_method")
        _drop_idle_megatron_keys(conversion)
    else:
        _convert_dtensor_trainer(conversion)
        _convert_lora(conversion, f"{_DTENSOR}.lora_cfg", init_key="lora_A_init")
    _convert_pack_size(conversion)


def count_schedule_in_updates(conversion: Conversion) -> None:
    """NeMo-RL moves its schedule once a step, and Winnow once an update. Call it when all keys are converted."""
    converted = Conversion(source=conversion.recipe)
    defaults = Grpo()
    prompts = converted.peek("grpo.num_prompts_per_step", defaults.num_prompts_per_step)
    generations = converted.peek("grpo.num_generations_per_prompt", defaults.num_generations_per_prompt)
    samples_per_update = converted.peek("policy.train_global_batch_size")
    if not all(isinstance(size, int) for size in (prompts, generations, samples_per_update)):
        return
    updates_per_step = max(1, prompts * generations // samples_per_update)
    for key in (f"{_SCHEDULER}.lr_warmup_iters", f"{_SCHEDULER}.lr_decay_iters"):
        steps = converted.peek(key)
        if isinstance(steps, int):
            conversion.put(key, steps * updates_per_step)


def _convert_megatron_trainer(conversion: Conversion) -> None:
    for key in ("policy.optimizer", "policy.scheduler"):
        conversion.drop(key, "it belongs to the DTensor trainer, which is off")
    clip_grad = conversion.take(f"{_OPTIMIZER}.clip_grad")
    if clip_grad is not None:
        conversion.source["policy"]["max_grad_norm"] = clip_grad or None  # In Megatron, 0 means no clipping.
    start_decay = conversion.peek(f"{_SCHEDULER}.start_weight_decay")
    end_decay = conversion.peek(f"{_SCHEDULER}.end_weight_decay")
    if start_decay is not None and start_decay == end_decay:
        conversion.drop(f"{_OPTIMIZER}.weight_decay", "the scheduler's weight decay replaces it")
        conversion.move(f"{_SCHEDULER}.start_weight_decay", f"{_OPTIMIZER}.weight_decay")
        conversion.move(f"{_SCHEDULER}.end_weight_decay", f"{_OPTIMIZER}.weight_decay")


def _drop_idle_megatron_keys(conversion: Conversion) -> None:
    if not conversion.peek(f"{_DTENSOR}.enabled"):
        conversion.drop(_DTENSOR, "it belongs to the DTensor trainer, which is off")
    if conversion.peek(f"{_SCHEDULER}.lr_decay_style", "constant") == "constant":
        for key in (f"{_OPTIMIZER}.min_lr", f"{_SCHEDULER}.lr_decay_iters"):
            conversion.drop(key, "the rate is constant")
    if not conversion.peek(f"{_SCHEDULER}.lr_warmup_iters"):
        conversion.drop(f"{_SCHEDULER}.lr_warmup_init", "there is no warm-up")
    if conversion.peek(f"{_MEGATRON}.moe_router_load_balancing_type", "none") == "none":
        conversion.drop(f"{_MEGATRON}.moe_aux_loss_coeff", "there is no auxiliary loss")
    if not conversion.peek(f"{_MEGATRON}.mtp_num_layers"):
        for name in ("loss_scaling_factor", "detach_heads", "use_repeated_layer"):
            conversion.drop(f"{_MEGATRON}.mtp_{name}", "no multi-token head is trained")


def _convert_dtensor_trainer(conversion: Conversion) -> None:
    conversion.drop(_MEGATRON, "it belongs to the Megatron trainer, which is off")
    conversion.notes.append(NEAREST_LAYOUT)
    for name, megatron_name in _DTENSOR_LAYOUT.items():
        conversion.move(f"{_DTENSOR}.{name}", f"{_MEGATRON}.{megatron_name}")
    if conversion.take(f"{_DTENSOR}.cpu_offload"):  # The recipe is short of memory.
        conversion.put(f"{_MEGATRON}.activation_checkpointing", True)
    for name in _SMALLER_ADAM_STATE:
        conversion.take(f"policy.optimizer.kwargs.{name}")
    conversion.put(f"{_OPTIMIZER}.use_distributed_optimizer", True)
    learning_rate = conversion.peek("policy.optimizer.kwargs.lr", 0)
    conversion.move("policy.optimizer.kwargs.lr", f"{_OPTIMIZER}.lr")
    conversion.move("policy.optimizer.kwargs.weight_decay", f"{_OPTIMIZER}.weight_decay")
    conversion.move("policy.optimizer.kwargs.eps", f"{_OPTIMIZER}.adam_eps")
    for number, beta in enumerate(conversion.take("policy.optimizer.kwargs.betas", []), start=1):
        conversion.put(f"{_OPTIMIZER}.adam_beta{number}", beta)
    _convert_torch_schedule(conversion, learning_rate)


def _convert_torch_schedule(conversion: Conversion, learning_rate: float) -> None:
    """Converts a list of PyTorch schedulers into a linear warm-up and one decay, and refuses any other phase."""
    phases = conversion.take("policy.scheduler", [])
    if not isinstance(phases, list):
        phases = [phases]
    warmup_iters = 0
    for index, phase in enumerate(phases):
        class_name = phase.get("name", "").rpartition(".")[2]
        options = phase.get("kwargs") or {}
        if class_name == "LinearLR" and index == 0 and options.get("end_factor", 1) == 1:
            warmup_iters = options.get("total_iters", 5)  # The fallbacks are PyTorch's defaults.
            initial_rate = learning_rate * options.get("start_factor", 1 / 3)
            conversion.put(f"{_SCHEDULER}.lr_warmup_iters", warmup_iters)
            conversion.put(f"{_SCHEDULER}.lr_warmup_init", float(f"{initial_rate:.12g}"))  # Drops rounding noise.
        elif class_name == "CosineAnnealingLR":
            conversion.put(f"{_SCHEDULER}.lr_decay_style", "cosine")
            conversion.put(f"{_SCHEDULER}.lr_decay_iters", warmup_iters + options["T_max"])
            conversion.put(f"{_OPTIMIZER}.min_lr", options.get("eta_min", 0.0))
        else:
            factor = options.get("factor")
            keeps_rate = class_name == "ConstantLR" and factor == 1
            only_ends_warmup = phase.get("milestones") in ([], [warmup_iters])
            if not (keeps_rate or only_ends_warmup):
                conversion.refuse(f"policy.scheduler.{index}", phase, "Winnow has a linear warm-up, then one decay")


def _convert_lora(conversion: Conversion, section: str, init_key: str) -> None:
    if not conversion.peek(f"{section}.enabled"):
        return
    peft = f"{_MEGATRON}.peft"
    for name in ("enabled", "dim", "alpha"):
        conversion.move(f"{section}.{name}", f"{peft}.{name}")
    conversion.move(f"{section}.{init_key}", f"{peft}.lora_A_init_method")
    targets = conversion.take(f"{section}.target_modules")
    if targets and not conversion.peek(f"{section}.match_all_linear"):
        conversion.put(f"{peft}.target_modules", targets)
    if excluded := conversion.take(f"{section}.exclude_modules"):
        conversion.put(f"{peft}.exclude_modules", excluded)


def _convert_pack_size(conversion: Conversion) -> None:
    """Winnow always packs. A pack gets as many tokens as a micro-batch could have, which decides whether it fits."""
    target = "policy.sequence_packing.train_mb_tokens"
    for section in ("policy.sequence_packing", "policy.dynamic_batching"):
        if conversion.peek(f"{section}.enabled") and conversion.peek(f"{section}.train_mb_tokens"):
            conversion.move(f"{section}.train_mb_tokens", target)
            return
    if context := conversion.peek("policy.max_total_sequence_length"):
        conversion.put(target, context * conversion.take("policy.train_micro_batch_size", 1))
