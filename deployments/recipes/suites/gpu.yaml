# The GPU recipes for one node, for 20 steps each. The largest need eight GPUs, and the last needs GYM_PYTHON.
# These limits have not been tried on a GPU. Tighten them once your own nightly runs have a history.
timeout_s: 14400

checks:
  - median(data["train/token_mult_prob_error"]) < 1.1
  - max(data["train/gen_kl_error"]) < 0.02
  - mean(data["train/masked_fraction"]) < 0.5
  - mean(data["train/num_valid_samples"]) == mean(data["train/samples/trained"])
  - max(data["train/skipped_non_finite_updates"]) == 0

compare:
  - {metric: validation/accuracy, statistic: last, tolerance: 0.03}
  - {metric: timing/train/total_step_time, statistic: median, higher_is_better: false, relative_tolerance: 0.15}

recipes:
  - {recipe: qwen3-0.6b, overrides: &short [grpo.max_num_steps=20]}
  - {recipe: qwen3-0.6b-async, overrides: *short, checks: ['max(data["train/avg_trajectory_age"]) <= 1']}
  - {recipe: qwen3-8b, overrides: *short}
  - {recipe: qwen3-4b-128k, overrides: *short}
  - {recipe: workplace-assistant, overrides: *short, checks: ['mean(data["train/gates/rollout_failed/fired"]) < 10']}
