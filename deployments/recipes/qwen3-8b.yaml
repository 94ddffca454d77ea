# Qwen3-8B on DeepScaleR's problems (Agentica, MIT licence), on one node of eight 80 GB GPUs that take turns.
# Needs the `vllm` and `hub-datasets` extras.
cluster: {gpus_per_node: 8}

policy:
  model_name: Qwen/Qwen3-8B
  precision: bfloat16
  max_total_sequence_length: 8192
  tokenizer:
    chat_template_kwargs: {enable_thinking: false}
  megatron_cfg:
    tensor_model_parallel_size: 2
    optimizer: {lr: 1.0e-6, use_distributed_optimizer: true}
    scheduler: {lr_warmup_iters: 10, lr_warmup_init: 1.0e-7}
  generation: {backend: vllm, max_new_tokens: 6144}

data:
  train:
    dataset_name: agentica-org/DeepScaleR-Preview-Dataset
    prompt_file: prompts/boxed.txt
    split_validation_size: 512

env:
  math: {num_workers: 16}

grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 16
  max_num_steps: 300
  val_period: 20
  overlong_filtering: true
  seq_logprob_error_threshold: 2.0

loss_fn: {reference_policy_kl_penalty: 0.0}
checkpointing: {save_period: 20}
