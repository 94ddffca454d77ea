# Supervised fine-tuning in seconds, with no network: a tiny model learns to repeat a digit.
policy:
  model_name: builtin:tiny
  precision: float32
  train_global_batch_size: 32
  megatron_cfg:
    optimizer: {lr: 5.0e-4}

data:
  train: {data_path: data/digits-train.csv}
  validation: {data_path: data/digits-validation.csv}

sft:
  max_num_steps: 15
