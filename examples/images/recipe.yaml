# Every row has the same text, and names its picture as verl's rows do. Only the picture says which digit is right.
env:
  colours:
    function: reward.py:one_for_red

policy:
  model_name: builtin:tiny-vision
  precision: float32
  megatron_cfg:
    optimizer: {lr: 5.0e-4}
  generation: {max_new_tokens: 8}

data:
  train: {data_path: rows.jsonl, repeat: 30}

grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 16
  max_num_steps: 30

loss_fn:
  reference_policy_kl_penalty: 0.0
