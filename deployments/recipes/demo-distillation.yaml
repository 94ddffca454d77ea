# Teaches a 135M model to answer sums from a teacher's logprobs, with no reward. The teacher is the latest run, so
# run `winnow train demo-sft` first.
defaults: demo

distillation:
  teacher: latest

grpo:
  max_num_steps: 15
