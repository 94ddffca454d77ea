"""What becomes of the NeMo-RL keys that Winnow does not have under the same name."""

import re
from typing import Any

_MEGATRON = r"policy\.megatron_cfg\."
_GENERATION = r"policy\.generation\."
_DTENSOR = r"policy\.dtensor_cfg\."
_VLLM = _GENERATION + r"vllm_cfg\."
_LORA = r"policy\.(megatron_cfg\.peft|dtensor_cfg\.lora_cfg)\."
_GYM = r"env\.nemo_gym\."

# At any value, these keys change neither what a run learns nor whether it fits in Winnow.
# Their patterns are grouped by the reason that the user is given.
_NO_EFFECT = {
    "Winnow logs its journal to the trackers that are on, and keeps its files in the run folder": [
        r"logger\..*|env\.should_log_nemo_gym_responses",
        r"checkpointing\.(checkpoint_dir|model_save_format|save_consolidated|save_optimizer)",
        _MEGATRON + r"(checkpoint\..*|moe_per_layer_logging|track_moe_metrics)",
        _VLLM + r"(enable_vllm_metrics_logger|vllm_metrics_logger_interval|use_tqdm)",
    ],
    "Winnow sizes its batches by the tokens of a pack": [
        r"grpo\.val_batch_size|(sft|dpo)\.val_micro_batch_size|data\.num_workers",
        r"policy\.((train_micro|logprob|generation)_batch_size|logprob_chunk_size|make_sequence_length_divisible_by)",
        r"policy\.(dynamic_batching|sequence_packing)\.(enabled|(train|logprob)_mb_tokens|sequence_length_round)",
        r"policy\.sequence_packing\.(algorithm|fuse_loss|microbatch_order)",
    ],
    "Winnow chooses its own kernels, and never holds a pack's logits": [
        r"policy\.tokenizer\.use_fastokens|grpo\.calculate_advantages_on_gpu",
        _MEGATRON + r"(apply_rope|bias_activation|gradient_accumulation|moe_permute)_fusion",
        _MEGATRON + r"(use_fused_\w+|fused_linear_logprobs_chunk_size|defer_fp32_logits|cuda_graph_\w+)",
        _MEGATRON + r"(attention_backend|pipeline_dtype|env_vars(\..*)?|empty_unused_memory_level)",
        _MEGATRON + r"(recompute_granularity|recompute_modules|distributed_data_parallel_config\..*)",
        _MEGATRON + r"optimizer\.(bf16|params_dtype|sgd_momentum|use_precision_aware_optimizer)",
        _MEGATRON + r"optimizer\.overlap_cpu_optimizer_d2h_h2d",
        _DTENSOR + r"(_v2|env_vars(\..*)?|clear_cache_every_n_steps|moe_parallelizer\.ignore_router_for_ac)",
        _DTENSOR + r"automodel_kwargs\.(force_hf|use_liger_kernel|backend\.(?!fake_balanced_gate).*)",
        _LORA + r"(use_triton|a2a_experimental)|policy\.optimizer\.kwargs\.(foreach|fused|master_weights)",
        _VLLM + r"(use_deep_gemm|enable_prefix_caching|env_vars(\..*)?)",
    ],
    "Winnow keeps all of the optimizer on the host, or none of it": [
        _MEGATRON + r"optimizer\.optimizer_offload_fraction"
    ],
    "it chooses a kernel or a transport for experts, and Winnow routes in float32": [
        _MEGATRON + r"moe_(router_dtype|enable_deepep|hybridep_num_sms|shared_expert_overlap|grouped_gemm)",
        _MEGATRON + r"moe_(token_dispatcher_type|flex_dispatcher_backend)",
    ],
    "Winnow moves batches and weights in its own way": [
        r"data_plane(\..*)?|cluster\.segment_size|.*port_range_(low|high)",
        r"policy\.(offload_optimizer_for_logprob|refit_buffer_size_gb)",
        _MEGATRON + r"(use_gloo_process_groups|force_reconvert_from_hf|converter_type)",
        _GENERATION + r"(refit_cfg\..*|refit_transport|real_quant_export_cpu_offload)",
        _VLLM + r"(async_engine|expose_http_server|(http|zmq)_refit_\w+|skip_tokenizer_init|logprobs_mode)",
        _VLLM + r"reset_encoder_cache_after_weight_update",
    ],
    "Winnow queues, streams and repeats rollouts by itself": [
        r"async_rl\.(max_buffered_rollouts|max_inflight_prompts|min_groups_for_streaming_train)",
        r"grpo\.async_grpo\.(recompute_kv_cache_after_weight_updates|max_generation_failures)",
    ],
    "it belongs to an engine other than vLLM": [
        _GENERATION + r"(mcore_generation_config|sglang_cfg|trtllm_cfg|trtllm_kwargs|dynamo_cfg)\..*"
    ],
    "Winnow reads calls and reasoning in the chat template's format": [
        _VLLM + r"http_server_serving_chat_kwargs\.(enable_auto_tools|tool_parser|reasoning_parser)",
        _VLLM + r"reasoning_parser_plugin",
        _GYM + r"policy_model\.responses_api_models\.vllm_model\.uses_reasoning_parser",
    ],
    "Winnow starts Gym's servers itself, from one interpreter": [
        _GYM + r"(skip_venv_if_present|uv_venv_dir|use_absolute_ip|rollout_max_attempts_to_avoid_lp_nan)"
    ],
    "Winnow takes no audio": [_DTENSOR + r"automodel_kwargs\.freeze_config\.freeze_audio_tower"],
    "Winnow reads each row's tools as they are": [r"data\..*\.use_preserving_dataset"],
    "it follows from other keys in Winnow": [
        r"grpo\.(normalize_rewards|use_leave_one_out_baseline|skip_reference_policy_logprobs_calculation)",
        r"env\.should_use_nemo_gym|policy\.(megatron|dtensor)_cfg\.enabled",
        _MEGATRON + r"(train_iters|scheduler\.override_opt_param_scheduler)",
        _LORA + r"(dropout_position|match_all_linear)",
    ],
    "it applies to tool classes only": [r"grpo\.max_rollout_turns"],
}

# These switch on something that Winnow lacks. They can be left out while they are false, 0, null or empty.
_HARMLESS_WHEN_OFF = [
    r"on_policy_distillation|async_rl|reward_penalties\.\w+|grpo\.stop_at_validation_(metric|threshold)",
    r"loss_fn\.positive_example_nll_weight|data\.(use_multiple_dataloader|custom_dataloader)",
    r"data\..*\.(system_key|system_prompt)",
    r"policy\.(activation_checkpointing_enabled|quant_cfg|optimizer|scheduler|draft)",
    _MEGATRON + r"(mtp_num_layers|fine_grained_activation_offloading|offload_modules)",
    _MEGATRON + r"optimizer\.fp16",
    _DTENSOR + r"(custom_parallel_plan|automodel_kwargs\.(backend\.fake_balanced_gate|freeze_config\.freeze_\w+))",
    _LORA + r"(dropout|lora_dtype)",
    _GENERATION + r"(quant_cfg|real_quant)",
    _VLLM + r"(num_(first|last)_layers_in_bf16|is_mx|enforce_monotonicity|http_server_serving_chat_kwargs)",
    _GYM + r"(is_trajectory_collection|num_gpu_nodes|policy_model\..*\.extra_body)",
]

# At these values, a key describes what Winnow does anyway.
_AS_IN_WINNOW: dict[str, tuple[Any, ...]] = {
    r"grpo\.val_start_at": (-1,),
    r"grpo\.penalize_(invalid_tool_call|malformed_thinking)": (True,),
    _MEGATRON + r"expert_tensor_parallel_size": (1,),
    _MEGATRON + r"moe_router_enable_expert_bias": (True,),
    _MEGATRON + r"optimizer\.optimizer": ("adam",),
    _MEGATRON + r"scheduler\.weight_decay_incr_style": ("constant",),
    _LORA + r"lora_dtype": ("None",),
    r"grpo\.val_period": (-1,),
    _LORA + r"lora_B_init_method": ("zero",),
    r"policy\.optimizer\.name": ("torch.optim.AdamW", "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam"),
    _VLLM + r"(precision|kv_cache_dtype)": ("auto", "bfloat16", "float32"),
    _VLLM + r"pipeline_parallel_size": (1,),
    _GYM + r"thinking_tags": (["<think>", "</think>"],),
    _GYM + r"invalid_tool_call_patterns": (["<tool_call>", "</tool_call>", "<function_call>", "</function_call>"],),
    r"data\..*\.dataset_name": ("ResponseDataset", "NemoGymDataset", "BinaryPreferenceDataset", "openai_format", None),
    r"data\..*\.processor": (
        "math_hf_data_processor",
        "math_data_processor",
        "nemo_gym_data_processor",
        "vlm_hf_data_processor",
        "sft_processor",
        "preference_preprocessor",
        None,
    ),
    r"data\..*\.chosen_key": ("chosen",),
    r"data\..*\.rejected_key": ("rejected",),
    r"data\..*\.tool_key": ("tools",),
}

# The reason why a key is unsupported. The first pattern that matches counts.
_UNSUPPORTED = {
    _LORA + r".*": "Winnow's LoRA has no such option",
    r".*(fp8|quant|precision|kv_cache_dtype|is_mx|in_bf16|modelopt).*": (
        "Winnow trains in neither FP8 nor NVFP4, and quantises only by vllm_cfg.precision and kv_cache_dtype"
    ),
    r".*expert_tensor_parallel_size": "Winnow does not split an expert: raise expert_model_parallel_size instead",
    r"policy\.draft|.*\.mtp_.*": "Winnow trains neither a draft model nor a multi-token head",
    r".*offload.*": "while it trains, Winnow can keep only the optimizer on the host, with optimizer_cpu_offload",
    r"data\..*\.dataset_name": "a dataset that Winnow does not have built in: export it to a file, and set data_path",
    r"data\..*\.(chosen|rejected|tool)_key": "Winnow reads the columns chosen, rejected and tools: rename this one",
    r"data\.(use_multiple_dataloader|custom_dataloader|num_prompts_per_dataloader)": "give each dataset a `weight`",
    r"data\..*\.(env_name|processor)": "Winnow lacks this environment or verifier: give a reward function",
}

OTHER_ARCHITECTURES = re.compile(
    r"gemma-?(2|3n|4-12b)|mixtral|deepseek-v(2|3\.2|4)|phi-?\d|gpt-?2|glm-?5|qwen3-next|llama-4",
    re.I,
)
"""Matches the names of models whose architecture Winnow does not support, for when their config is not at hand."""

UNSUPPORTED_SECTIONS = re.compile(r".*\.(lora_cfg|fp8_cfg|draft)")
"""Sections that are unsupported as a whole when they are enabled."""


def why_dropped(key: str, value: Any) -> str | None:
    """Returns why a key can be left out without changing what the run learns, or None if it cannot."""
    for reason, patterns in _NO_EFFECT.items():
        if any(re.fullmatch(pattern, key) for pattern in patterns):
            return reason
    for pattern, values in _AS_IN_WINNOW.items():
        if re.fullmatch(pattern, key) and value in values:
            return "it describes what Winnow does anyway"
    if not value and any(re.fullmatch(pattern, key) for pattern in _HARMLESS_WHEN_OFF):
        return "it is off"
    return None


def why_unsupported(key: str) -> str:
    for pattern, reason in _UNSUPPORTED.items():
        if re.fullmatch(pattern, key):
            return reason
    return "Winnow has no such setting"
