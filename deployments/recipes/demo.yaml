# Teaches a 135M model to answer sums. It takes a few minutes on two CPU cores.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  sequence_packing: {train_mb_tokens: 1024}  # larger packs cost memory, and these prompts are too short to gain from them
  megatron_cfg:
    optimizer: {lr: 2.0e-5}
  generation:
    max_new_tokens: 24

data:
  train: {data_path: data/arithmetic-train.jsonl}
  validation: {data_path: data/arithmetic-validation.jsonl}

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 20

loss_fn:
  reference_policy_kl_penalty: 0.0

checkpointing:
  enabled: false
