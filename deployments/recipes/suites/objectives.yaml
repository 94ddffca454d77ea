# A few minutes on a CPU: SFT, DPO, distillation, and SFT followed by GRPO.
timeout_s: 900

checks:
  - max(data["train/skipped_non_finite_updates"]) == 0

compare:
  - {metric: timing/train/total_step_time, statistic: median, higher_is_better: false, relative_tolerance: 2.0}

recipes:
  - name: sft
    recipe: smoke-sft
    compare: &loss [{metric: validation/loss, statistic: last, higher_is_better: false, tolerance: 0.1}]
    checks:
      - data["validation/loss"]["15"] < data["validation/loss"]["0"] / 2
      - &counts_agree mean(data["train/num_valid_samples"]) == mean(data["train/samples/trained"])

  - name: dpo
    recipe: smoke-dpo
    compare: *loss
    checks:
      - 0.6931 < data["train/loss"]["1"] < 0.6932  # The policy begins as its reference, which gives ln 2.
      - data["validation/loss"]["15"] < 0.6
      - data["validation/accuracy"]["15"] > 0.8

  - name: distillation
    recipe: smoke-student
    checks:
      - data["validation/accuracy"]["15"] > data["validation/accuracy"]["0"] + 0.2  # It sees no reward.
      - max(data["train/token_mult_prob_error"]) < 1.001
      - >-
        mean(data["train/on_policy_distillation/teacher_student_logprob_gap_mean"], -5)
        > mean(data["train/on_policy_distillation/teacher_student_logprob_gap_mean"], 1, 4) + 0.2
      - *counts_agree

  - name: stages
    recipe: smoke-stages
    compare: [{metric: validation/accuracy, statistic: last, tolerance: 0.25}]
    checks:
      - data["validation/accuracy"]["0"] > 0.5  # These are the last stage's metrics, and it begins from SFT's weights.
      - data["validation/accuracy"]["15"] > 0.7
      - *counts_agree
