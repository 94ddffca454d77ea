# A reward function that calls the sandbox.
env:
  expressions: {function: reward.py:reward}

policy:
  model_name: builtin:tiny
  precision: float32
  megatron_cfg:
    optimizer: {lr: 5.0e-4}
  generation: {max_new_tokens: 8}

data:
  train: {data_path: rows.jsonl}

grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 3

loss_fn:
  reference_policy_kl_penalty: 0.0
