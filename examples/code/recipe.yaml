# Programs are graded by their tests, in the sandbox. The tiny model writes none: set policy.model_name to learn.
env:
  programs: {function: code}

policy:
  model_name: builtin:tiny
  precision: float32
  megatron_cfg:
    optimizer: {lr: 5.0e-4}
  generation: {max_new_tokens: 16}

data:
  train: {data_path: rows.jsonl}

grpo:
  num_prompts_per_step: 3
  num_generations_per_prompt: 8
  max_num_steps: 2

loss_fn:
  reference_policy_kl_penalty: 0.0
