# A class with reset and step.
env:
  echo: {stepped: echo.py:Echo}

policy:
  model_name: builtin:tiny
  precision: float32
  megatron_cfg:
    optimizer: {lr: 5.0e-4}
  generation: {max_new_tokens: 8}

data:
  train: {data_path: rows.jsonl}

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 15

loss_fn:
  reference_policy_kl_penalty: 0.0
