# Nemotron Nano 9B v2, a Mamba hybrid, learns NeMo Gym's workplace assistant on eight GPUs. The data is NVIDIA's.
# Set GYM_PYTHON to the interpreter of an environment that has nemo-gym 0.7.0.
defaults: qwen3-8b.yaml

policy:
  model_name: nvidia/NVIDIA-Nemotron-Nano-9B-v2
  max_total_sequence_length: 16384
  megatron_cfg: {activation_checkpointing: true}
  generation: {max_new_tokens: 2048}

data:
  _override_: true
  default: {env_name: nemo_gym, agent: workplace_assistant_simple_agent}
  train: {dataset_name: nvidia/Nemotron-RL-agent-workplace_assistant, split_validation_size: 128}

env:
  _override_: true
  nemo_gym:
    python: ${oc.env:GYM_PYTHON,python3.13}
    config_paths: [resources_servers/workplace_assistant/configs/workplace_assistant.yaml]

grpo: {max_num_steps: 100, max_concurrent_rollouts: 256}
