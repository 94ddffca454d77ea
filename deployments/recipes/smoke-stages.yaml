# SFT and then GRPO, in seconds and with no network. The second stage begins from the weights of the first.
stages:
  sft: {defaults: smoke-sft}
  grpo: {defaults: smoke}
