# Qwen3.5-397B-A17B learns NeMo Gym's workplace assistant, on 40 nodes of eight 80 GB GPUs.
# 32 nodes train while four vLLM servers, of two nodes each, generate. Weights reach them over NCCL.
# Set GYM_PYTHON. Outside a Slurm job, also set cluster.launcher and cluster.address.
defaults: workplace-assistant.yaml

cluster:
  num_nodes: 40
  launcher: slurm

policy:
  model_name: Qwen/Qwen3.5-397B-A17B
  max_total_sequence_length: 32768
  router_replay: {enabled: true}
  megatron_cfg:
    tensor_model_parallel_size: 8
    pipeline_model_parallel_size: 8
    num_layers_in_last_pipeline_stage: 4
    expert_model_parallel_size: 32
    freeze_moe_router: true
  generation:
    max_new_tokens: 4096
    weight_transport: nccl
    vllm_cfg: {tensor_parallel_size: 16, expert_parallel_size: 16, startup_timeout_s: 3600}
    colocated: {enabled: false, resources: {num_nodes: 8}}

env:
  should_mask_flagged_samples: true

grpo:
  async_grpo: {enabled: true, in_flight_weight_updates: true}

loss_fn:
  use_importance_sampling_correction: true
  truncated_importance_sampling_type: tis
  truncated_importance_sampling_ratio: 2.0
