# The tiny model learns a task of three turns through an agent: winnow train examples/agents/function.yaml
defaults: smoke
policy:
  megatron_cfg:
    optimizer: {lr: 1.0e-3}
  generation: {max_new_tokens: 8}
data:
  _override_: true
  train: {data_path: codes.csv, split_validation_size: 32}
env:
  dictation:
    agent: {function: function.py:dictate}
    function: reward.py:right_digits
grpo: {max_num_steps: 40}
