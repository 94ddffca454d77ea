# A verifiers environment runs each rollout: winnow train examples/agents/verifiers.yaml
# `make .cache/verifiers/.installed` installs verifiers.
defaults: smoke
data:
  _override_: true
  train: {data_path: tasks.jsonl, split_validation_size: 8}
env:
  digits:
    verifiers:
      python: ../../.cache/verifiers/bin/python
      taskset: digit_tasks
      tasks_file: tasks.jsonl
grpo: {max_num_steps: 15}
