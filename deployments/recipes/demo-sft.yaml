# Teaches a 135M model to answer sums, from 256 examples. It takes a few minutes on two CPU cores.
# `winnow eval demo --model latest` then measures its accuracy on other sums.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: 16
  megatron_cfg:
    optimizer: {lr: 2.0e-5}

data:
  train: {data_path: data/arithmetic-solved.csv, split_validation_size: 32}

sft:
  max_num_epochs: 1

checkpointing:
  enabled: false
