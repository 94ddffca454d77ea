# Teaches a 256M model to read a digit from a small picture. It takes a few minutes on two CPU cores.
policy:
  model_name: HuggingFaceTB/SmolVLM-256M-Instruct
  # A picture is one tile of 256 pixels, and 16 tokens. By default it would be 17 tiles of 512, and 1,088 tokens.
  processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
  sequence_packing: {train_mb_tokens: 1024}
  megatron_cfg:
    optimizer: {lr: 1.0e-5}
  generation:
    backend: transformers  # vLLM takes only tiles of the model's own size
    max_new_tokens: 8

data:
  train: {data_path: data/pictures-train.jsonl}
  validation: {data_path: data/pictures-validation.jsonl}

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 15

loss_fn:
  reference_policy_kl_penalty: 0.0

checkpointing:
  enabled: false
