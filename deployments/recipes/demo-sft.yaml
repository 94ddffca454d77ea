# Teaches a 135M model to answer sums from examples. It takes a few minutes on two CPU cores.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: 32
  sequence_packing: {train_mb_tokens: 1024}
  megatron_cfg:
    optimizer: {lr: 5.0e-5}

data:
  train: {data_path: data/arithmetic-train.jsonl}
  validation: {data_path: data/arithmetic-validation.jsonl}

sft:
  max_num_epochs: 1

checkpointing:
  enabled: false
