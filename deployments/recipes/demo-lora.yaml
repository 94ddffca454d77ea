# The demo with LoRA, which trains adapters beside frozen weights and so needs less memory.
defaults: demo.yaml

policy:
  megatron_cfg:
    peft: {enabled: true, dim: 8, alpha: 32}
    optimizer: {lr: 3.0e-4}  # adapters need about ten times the rate of whole weights
