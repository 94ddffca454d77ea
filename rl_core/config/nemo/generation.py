"""Converts the model, its chat template and its generator, whichever of NeMo-RL's engines that is."""

from rl_core.config.nemo.conversion import MANDATORY, Conversion

_GENERATION = "policy.generation"
_VLLM = f"{_GENERATION}.vllm_cfg"
# For each other engine: its section, and its names for vLLM's tensor_parallel_size and gpu_memory_utilization.
_OTHER_ENGINES = {
    "sglang": ("sglang_cfg", "tp_size", "mem_fraction_static"),
    "trtllm": ("trtllm_cfg", "tensor_parallel_size", "gpu_memory_utilization"),
    "megatron": ("mcore_generation_config", "tensor_model_parallel_size", None),
    "dynamo": ("dynamo_cfg", None, None),
}
# Each key on the left is left out when it equals the key on the right.
_REDUNDANT_IF_EQUAL = {
    "policy.tokenizer.name": "policy.model_name",
    f"{_GENERATION}.val_temperature": f"{_GENERATION}.temperature",
    f"{_GENERATION}.val_top_p": f"{_GENERATION}.top_p",
    f"{_GENERATION}.val_top_k": f"{_GENERATION}.top_k",
    f"{_VLLM}.precision": "policy.precision",
}
_WIDE_SERVER = 8
"""A server with this many GPUs is not widened further, because a model may have too few heads for that."""
_NO_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def convert_model(conversion: Conversion) -> None:
    for key, other_key in _REDUNDANT_IF_EQUAL.items():
        if conversion.peek(key) == conversion.peek(other_key):
            conversion.drop(key, f"it equals {other_key}")
    if conversion.has(f"{_GENERATION}.val_top_k"):  # NeMo-RL's null means all tokens, and Winnow's means `top_k`.
        conversion.put(f"{_GENERATION}.val_top_k", conversion.take(f"{_GENERATION}.val_top_k", 0))
    name = conversion.peek("policy.model_name", "")
    if name.startswith("Follow instructions"):  # The guide makes a bfloat16 copy of an FP8 checkpoint.
        conversion.take("policy.model_name")
        conversion.put("policy.model_name", "deepseek-ai/DeepSeek-V3" if "deepseek" in name else MANDATORY)
        conversion.notes.append("policy.model_name refers to a guide. Winnow needs none: it loads FP8 checkpoints.")
    for section in ("policy.hf_config_overrides", "policy.hf_config_overrides.text_config"):
        if conversion.peek(f"{section}.router_aux_loss_coef") == 0:
            conversion.drop(f"{section}.router_aux_loss_coef", "there is no auxiliary loss")
    if conversion.peek("policy.hf_config_overrides.text_config") == {}:
        conversion.take("policy.hf_config_overrides.text_config")
    _convert_template(conversion)


def _convert_template(conversion: Conversion) -> None:
    """In NeMo-RL, a null template means none at all. For Gym, the template and its options are vLLM's."""
    if conversion.has("policy.tokenizer.chat_template"):
        template = conversion.take("policy.tokenizer.chat_template", _NO_TEMPLATE)
        if template.lower() != "default":
            conversion.put("policy.tokenizer.chat_template", template)
    options = conversion.take("policy.tokenizer.chat_template_kwargs", {})
    serving = f"{_VLLM}.http_server_serving_chat_kwargs"
    if conversion.peek("env.nemo_gym.config_paths"):
        conversion.move(f"{serving}.chat_template", "policy.tokenizer.chat_template")
        options |= conversion.take(f"{serving}.default_chat_template_kwargs", {})
        in_gym = "env.nemo_gym.policy_model.responses_api_models.vllm_model"
        options |= conversion.take(f"{in_gym}.chat_template_kwargs", {})
        options |= conversion.take(f"{in_gym}.extra_body.chat_template_kwargs", {})
    else:
        conversion.drop(serving, "only Gym uses vLLM's chat route")
    if options:
        conversion.put("policy.tokenizer.chat_template_kwargs", options)


def convert_generator(conversion: Conversion) -> None:
    backend = conversion.peek(f"{_GENERATION}.backend")
    if backend in _OTHER_ENGINES:
        _replace_engine(conversion, backend)
    context = conversion.peek("policy.max_total_sequence_length", 0)
    if conversion.peek(f"{_VLLM}.max_model_len", context) >= context:
        conversion.drop(f"{_VLLM}.max_model_len", "policy.max_total_sequence_length is the limit")
    if conversion.peek(f"{_GENERATION}.vllm_kwargs.moe_backend"):
        conversion.drop(
            f"{_GENERATION}.vllm_kwargs.moe_backend", "it chooses a kernel, and a weight sync needs Triton's"
        )
    if conversion.peek(f"{_GENERATION}.colocated.enabled"):
        conversion.drop(f"{_GENERATION}.colocated.resources", "the engines share GPUs")
    if str(conversion.peek(f"{_VLLM}.kv_cache_dtype")).startswith("fp8"):
        conversion.notes.append("Winnow does not calibrate the scales of the FP8 cache. They stay at vLLM's 1.")
    _convert_expert_servers(conversion)


def _replace_engine(conversion: Conversion, backend: str) -> None:
    section, size_key, share_key = _OTHER_ENGINES[backend]
    generation = conversion.source["policy"]["generation"]
    generation["backend"] = "vllm"
    for key, target in ((size_key, "tensor_parallel_size"), (share_key, "gpu_memory_utilization")):
        if value := key and conversion.take(f"{_GENERATION}.{section}.{key}"):
            generation["vllm_cfg"] = (generation.get("vllm_cfg") or {}) | {target: value}
    conversion.notes.append(f"vLLM generates in the place of {backend}.")


def _convert_expert_servers(conversion: Conversion) -> None:
    """A Winnow server divides whole experts among all of its GPUs, and has no data parallelism inside it."""
    tensor_size = conversion.peek(f"{_VLLM}.tensor_parallel_size", 1)
    expert_size = conversion.take(f"{_VLLM}.expert_parallel_size", 1)
    if conversion.take(f"{_VLLM}.enable_expert_parallel") or expert_size > 1:
        size = tensor_size if tensor_size >= _WIDE_SERVER else max(tensor_size, expert_size)
        conversion.take(f"{_VLLM}.tensor_parallel_size")
        conversion.put(f"{_VLLM}.tensor_parallel_size", size)
        conversion.put(f"{_VLLM}.expert_parallel_size", size)
        if expert_size > tensor_size:
            conversion.notes.append(
                f"Each vLLM server divides attention and experts among the same {size} GPUs. `winnow check --gpu CARD` "
                "says whether that fits."
            )


def convert_async(conversion: Conversion) -> None:
    """Converts the single controller's `async_rl`. The other way to train asynchronously has Winnow's own keys."""
    if conversion.peek("async_rl.sampler.name") != "windowed":
        return
    conversion.take("async_rl.sampler.name")
    conversion.drop("grpo.async_grpo", "async_rl takes its place")
    if age := conversion.take("async_rl.sampler.max_staleness_versions", 1):
        conversion.put("grpo.async_grpo", {"enabled": True, "max_trajectory_age_steps": age})
