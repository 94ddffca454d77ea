# Preference optimisation in seconds, with no network: a tiny model learns to prefer the digit that it was asked for.
policy:
  model_name: builtin:tiny
  precision: float32
  train_global_batch_size: 32
  megatron_cfg:
    optimizer: {lr: 5.0e-4}

data:
  train: {data_path: data/digits-pairs.csv, split_validation_size: 40}

dpo:
  max_num_steps: 15
  reference_policy_kl_penalty: 0.5
