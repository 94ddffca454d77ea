# Qwen3-0.6B on GSM8K (OpenAI, MIT licence). vLLM and the trainer share one GPU.
# Needs the `vllm` and `hub-datasets` extras.
policy:
  model_name: Qwen/Qwen3-0.6B
  precision: bfloat16
  max_total_sequence_length: 1024
  tokenizer:
    chat_template_kwargs: {enable_thinking: false}
  megatron_cfg:
    optimizer: {lr: 2.0e-6}
    scheduler: {lr_warmup_iters: 10, lr_warmup_init: 2.0e-7}
  generation: {backend: vllm, max_new_tokens: 768}

data:
  train: {dataset_name: openai/gsm8k, subset: main, split: train, prompt_file: prompts/boxed.txt}
  validation: {dataset_name: openai/gsm8k, subset: main, split: test, prompt_file: prompts/boxed.txt}

env:
  math: {num_workers: 8}

grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16, max_num_steps: 200, val_period: 20, max_val_samples: 512}
loss_fn: {reference_policy_kl_penalty: 0.0}
checkpointing: {save_period: 20}
