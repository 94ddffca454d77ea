# Ten demonstrations teach the form of an answer. GRPO then goes on from those weights, on prompts that have none.
policy:
  model_name: builtin:tiny
  megatron_cfg:
    optimizer: {lr: 5.0e-4}

stages:
  sft:
    policy: {train_global_batch_size: 10}
    data:
      train: {data_path: demonstrations.jsonl}
    sft: {max_num_epochs: 5}

  grpo:
    policy:
      generation: {max_new_tokens: 5}
    data:
      train: {data_path: problems.csv, split_validation_size: 8}
    grpo: {num_prompts_per_step: 8, num_generations_per_prompt: 8, max_num_steps: 10}
