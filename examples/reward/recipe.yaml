# Your own reward in two parts, and your own gate. The part called `accuracy` says which replies are correct.
env:
  digits:
    rewards:
      accuracy: {function: rewards.py:accuracy}
      brevity: {function: rewards.py:brevity, weight: 0.2}

policy:
  model_name: builtin:tiny
  megatron_cfg:
    optimizer: {lr: 5.0e-4}
  generation: {max_new_tokens: 5}

data:
  train: {data_path: rows.csv, split_validation_size: 8}

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 15
  gates:
    empty: {function: rewards.py:is_empty}
