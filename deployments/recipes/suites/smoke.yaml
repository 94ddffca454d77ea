# A few minutes on a CPU: every gate and estimator, synchronous and asynchronous training, a mixture and a hybrid.
timeout_s: 900

checks:
  - mean(data["train/reward"], -5) > mean(data["train/reward"], 1, 4) + 0.1
  - data["validation/accuracy"]["15"] > data["validation/accuracy"]["0"] + 0.1
  # The loss averages over exactly the samples that are counted as trained.
  - mean(data["train/num_valid_samples"]) == mean(data["train/samples/trained"])
  - max(data["train/skipped_non_finite_updates"]) == 0

compare:
  - {metric: validation/accuracy, statistic: last, tolerance: 0.25}
  - {metric: timing/train/total_step_time, statistic: median, higher_is_better: false, relative_tolerance: 2.0}

recipes:
  - name: grpo
    recipe: smoke
    checks:
      - max(data["train/token_mult_prob_error"]) < 1.001
      - max(data["train/gen_kl_error"]) < 0.0001
      - max(data["train/gates/overlong/fired"]) > 0
      - max(data["train/samples/masked"]) == 0

  - name: reinforce-plus-plus
    recipe: smoke
    overrides: [grpo.adv_estimator.name=reinforce_plus_plus, loss_fn.reference_policy_kl_penalty=0.01]
    checks:
      - max(data["train/token_mult_prob_error"]) < 1.001
      - max(data["train/kl_penalty"]) > 0

  - name: gdpo
    recipe: smoke
    overrides:
      - grpo.adv_estimator.name=gdpo
      - "env.parts.rewards={answer: {function: math}, brevity: {function: 'unreliable.py:brevity'}}"
    checks:
      - mean(data["train/reward/brevity"], -5) > mean(data["train/reward/brevity"], 1, 4)

  - name: gates
    recipe: smoke
    overrides:
      - env.unreliable.function=unreliable.py:reward
      - grpo.overlong_filtering=true
      - data.validation.env_name=math  # A validation with an outage would have no accuracy.
    checks:
      - 0 < mean(data["train/gates/rollout_failed/fired"]) == mean(data["train/gates/rollout_failed/masked"])
      - 0 < mean(data["train/gates/non_finite/fired"]) == mean(data["train/gates/non_finite/masked"])
      - 0 < mean(data["train/gates/overlong/fired"]) == mean(data["train/gates/overlong/masked"])
      - 0 < mean(data["train/gates/env_flag/fired"]) == mean(data["train/gates/env_flag/masked"])

  - name: async
    recipe: smoke
    overrides:
      - grpo.async_grpo.enabled=true
      - loss_fn.use_importance_sampling_correction=true
      - grpo.seq_logprob_error_threshold=1.1
    checks:
      - 0 < max(data["train/avg_trajectory_age"]) <= 1
      - max(data["train/seq_mult_prob_error_by_age/0"]) < 1.001
      - 0 < mean(data["train/gates/seq_logprob_error/fired"]) == mean(data["train/gates/seq_logprob_error/masked"])
      - max(data["train/max_seq_mult_prob_error_after_mask"]) <= 1.1

  - name: moe
    recipe: smoke-moe
    checks:
      - max(data["train/token_mult_prob_error"]) < 1.001
      # In float32 the engines choose other experts only where two scores nearly tie.
      - max(data["train/moe/rerouted_share"]) < 0.01

  - name: hybrid
    recipe: smoke-hybrid
    checks:
      - max(data["train/token_mult_prob_error"]) < 1.001
      - max(data["train/moe/idle_experts"]) < 0.5
