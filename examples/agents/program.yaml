# A program runs each rollout: winnow train examples/agents/program.yaml
defaults: smoke
data:
  _override_: true
  train: {data_path: codes.csv}
env:
  dictation:
    agent:
      command: [python, program.py]
    function: reward.py:right_digits
grpo: {num_prompts_per_step: 2, num_generations_per_prompt: 4, max_num_steps: 2}
