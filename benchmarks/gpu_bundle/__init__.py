"""A folder that checks and times the trainer on a GPU with one command. docs/gpu-bundle.md describes it."""
