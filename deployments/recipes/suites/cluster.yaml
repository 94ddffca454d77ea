# The GPU recipes that need several nodes, with the checks of the suite `gpu`. Give it your cluster.launcher and
# cluster.address, or work pools for the engines, as overrides. The second needs 320 GPUs and GYM_PYTHON.
defaults: gpu

recipes:
  - {recipe: qwen3-30b-a3b, overrides: &short [grpo.max_num_steps=20]}
  - {recipe: qwen3.5-397b, overrides: *short}
