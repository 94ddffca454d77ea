# The demo with a reward that can be gamed, for `winnow audit` to find: winnow train examples/gamed/recipe.yaml
defaults: demo
env:
  digits: {function: reward.py:has_digits}
data:
  train: {env_name: digits}
  validation: {env_name: math}
grpo: {val_period: 5}
checkpointing: {enabled: true, save_period: 5, keep_top_k: 3}
