# Qwen3-0.6B on GSM8K with two GPUs: one generates the next step's rollouts while the other trains.
defaults: qwen3-0.6b.yaml

cluster: {gpus_per_node: 2}

grpo:
  async_grpo: {enabled: true, in_flight_weight_updates: true}

loss_fn:
  use_importance_sampling_correction: true
  truncated_importance_sampling_type: tis
  truncated_importance_sampling_ratio: 2.0
