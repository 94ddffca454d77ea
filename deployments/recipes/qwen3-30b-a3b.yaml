# Qwen3-30B-A3B, a mixture of experts, on DeepScaleR's problems. Two nodes of eight 80 GB GPUs take turns.
# Set cluster.address to the first node's address, and change cluster.launcher unless this runs in a Slurm allocation.
defaults: qwen3-8b.yaml

cluster:
  num_nodes: 2
  launcher: [srun, --nodes=1, --ntasks=1, "--relative={node}"]

policy:
  model_name: Qwen/Qwen3-30B-A3B
  router_replay: {enabled: true}
  megatron_cfg:
    tensor_model_parallel_size: 1
    expert_model_parallel_size: 8
  generation:
    vllm_cfg: {tensor_parallel_size: 4}
