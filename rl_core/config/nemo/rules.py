"""What becomes of the NeMo-RL keys that Winnow does not have under the same name."""

import re
from typing import Any

_MEGATRON = r"policy\.megatron_cfg\."
_GENERATION = r"policy\.generation\."

# At any value, these keys change how a run is carried out or recorded, and not what it learns.
# Their patterns are grouped by the reason that the user is given.
_NO_EFFECT = {
    "Winnow logs to MLflow, and keeps its files in the run folder": [
        r"logger\..*|checkpointing\.(checkpoint_dir|checkpoint_must_save_by|model_save_format|save_\w+)",
        r"env\.should_log_nemo_gym_responses",
    ],
    "a batch size or a layout that leaves the gradient as it is": [
        r"grpo\.val_batch_size|data\.num_workers|policy\.(\w+_batch_size|logprob_chunk_size|make_sequence_length_\w+)",
        r"policy\.(dynamic_batching|sequence_packing|dtensor_cfg)\..*",
        _MEGATRON + r"distributed_data_parallel_config\..*",
        _GENERATION + r"vllm_cfg\.pipeline_parallel_size",
    ],
    "a switch for a kernel, for memory or for transport": [
        r"policy\.(offload_\w+|refit_\w+|tokenizer\.use_fastokens)|cluster\.\w+|.*port_range_(low|high)",
        _MEGATRON + r"(checkpoint\..*|env_vars.*|\w*(fus|cuda_graph|offload|recompute|gloo|memory|reconvert)\w*)",
        _MEGATRON + r"(pipeline_dtype|defer_fp32_logits|train_iters|scheduler\.override_opt_param_scheduler)",
        _MEGATRON
        + r"optimizer\.(bf16|params_dtype|sgd_momentum|use_precision_aware_optimizer|\w*(offload|overlap)\w*)",
        r"policy\.optimizer\.kwargs\.(foreach|fused)|grpo\.async_grpo\.recompute_kv_cache_after_weight_updates",
        _GENERATION + r"(backend|refit_.*|real_quant_export\w*|(mcore_generation_config|sglang_cfg)\..*)",
        _GENERATION
        + r"vllm_cfg\.(async_engine|use_\w+|\w*(metrics|http|zmq|cache_after|tokenizer_init).*|logprobs_mode)",
    ],
    "it chooses a kernel or a transport for experts, and Winnow routes in float32": [
        _MEGATRON + r"moe_(router_dtype|\w*(deepep|hybridep|dispatcher|overlap|gemm|logging)\w*)"
    ],
    "it follows from other keys in Winnow": [
        r"grpo\.(normalize_rewards|use_leave_one_out_baseline|skip_reference_policy_logprobs_calculation)",
        r"env\.should_use_nemo_gym|policy\.megatron_cfg\.enabled",
    ],
    "it applies to tool classes only": [r"grpo\.max_rollout_turns"],
}

# At these values, a key describes what Winnow does anyway.
_AS_IN_WINNOW: dict[str, tuple[Any, ...]] = {
    r"grpo\.val_start_at": (-1,),
    _MEGATRON + r"expert_tensor_parallel_size": (1,),
    _MEGATRON + r"optimizer\.optimizer": ("adam",),
    _MEGATRON + r"scheduler\.weight_decay_incr_style": ("constant",),
    r"policy\.optimizer\.name": ("torch.optim.AdamW", "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam"),
    _GENERATION + r"vllm_cfg\.(precision|kv_cache_dtype)": ("auto", "bfloat16", "float32"),
    r"env\.math\.math_verify_impl": ("hf_math_verify",),
    r"data\..*\.dataset_name": ("ResponseDataset", "NemoGymDataset"),
    r"data\..*\.processor": ("math_hf_data_processor", "math_data_processor", "nemo_gym_data_processor"),
}

# The reason why a key is unsupported. The first pattern that matches counts.
_UNSUPPORTED = {
    r".*(lora|peft).*": "Winnow's LoRA has only policy.megatron_cfg.peft.{enabled,dim,alpha,target_modules}",
    r".*(fp8|quant|precision|kv_cache_dtype).*": "Winnow has FP8 only as vllm_cfg.precision: fp8",
    r".*expert_tensor_parallel_size": "Winnow does not split an expert: raise expert_model_parallel_size instead",
    r"data\..*\.dataset_name": "a dataset built into NeMo-RL: export it to a file, and set data_path",
    r"data\.(use_multiple_dataloader|custom_dataloader|num_prompts_per_dataloader)": "give each dataset a `weight`",
    r"env\..*|data\..*\.(env_name|processor)": "Winnow lacks this environment or verifier: give a reward function",
}

OTHER_ARCHITECTURES = re.compile(
    r"gemma-?(2|3n|4)|mixtral|deepseek-v(2|3\.2|4)|phi-?\d|gpt-?2|glm-?(4\.7-flash|5)|qwen3-next|llama-4",
    re.I,
)
"""Matches the names of models whose architecture Winnow does not support."""

UNSUPPORTED_SECTIONS = re.compile(r".*\.(lora_cfg|fp8_cfg|draft)|data_plane")
"""Sections that are unsupported as a whole when they are enabled."""


def why_dropped(key: str, value: Any) -> str | None:
    """Returns why a key can be left out without changing what the run learns, or None if it cannot."""
    for reason, patterns in _NO_EFFECT.items():
        if any(re.fullmatch(pattern, key) for pattern in patterns):
            return reason
    for pattern, values in _AS_IN_WINNOW.items():
        if re.fullmatch(pattern, key) and value in values:
            return "it describes what Winnow does anyway"
    return None if value else "it is off"


def why_unsupported(key: str) -> str:
    for pattern, reason in _UNSUPPORTED.items():
        if re.fullmatch(pattern, key):
            return reason
    return "Winnow has no such setting"
