# The whole pipeline in seconds, with no network: a tiny model learns to repeat a digit.
policy:
  model_name: builtin:tiny
  precision: float32
  megatron_cfg:
    optimizer: {lr: 5.0e-4}
  generation:
    max_new_tokens: 5  # short enough to cut some replies off, so that the overlong gate fires

data:
  train: {data_path: data/digits-train.csv}
  validation: {data_path: data/digits-validation.csv}

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 15

loss_fn:
  reference_policy_kl_penalty: 0.0
