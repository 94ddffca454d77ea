# Qwen3-30B-A3B, a mixture of experts, on DeepScaleR's problems. Two nodes of eight 80 GB GPUs take turns.
# Outside a Slurm job, set cluster.launcher and cluster.address.
defaults: qwen3-8b.yaml

cluster:
  num_nodes: 2
  launcher: slurm

policy:
  model_name: Qwen/Qwen3-30B-A3B
  router_replay: {enabled: true}
  megatron_cfg:
    tensor_model_parallel_size: 1
    expert_model_parallel_size: 8
    activation_checkpointing: true
  generation:
    vllm_cfg: {tensor_parallel_size: 4}
