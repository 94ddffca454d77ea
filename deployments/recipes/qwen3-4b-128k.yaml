# Qwen3-4B-Instruct-2507 with samples of up to 131,072 tokens, on one node of eight 80 GB GPUs.
# Context parallelism divides each pack among four pairs of GPUs. DeepScaleR's prompts are short, so the room goes to
# the replies. For long prompts, give your own data and lower max_new_tokens.
defaults: qwen3-8b.yaml

policy:
  model_name: Qwen/Qwen3-4B-Instruct-2507
  max_total_sequence_length: 131072
  tokenizer: {chat_template_kwargs: null}
  megatron_cfg:
    context_parallel_size: 4
    sequence_parallel: true
    activation_checkpointing: true
  generation:
    max_new_tokens: 126976
    vllm_cfg: {request_timeout_s: 7200}

grpo: {num_prompts_per_step: 16, num_generations_per_prompt: 8}
