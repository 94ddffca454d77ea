# `winnow nightly examples/nightly/suite.yaml` runs this once, and `winnow deploy --suite` every night.
timeout_s: 900

checks:
  - median(data["train/token_mult_prob_error"]) < 1.1  # The generator has the trainer's weights.
  - max(data["train/masked_fraction"]) < 0.5

recipes:
  - name: digits
    recipe: ../reward/recipe.yaml
    overrides: [grpo.max_num_steps=10]
    checks:
      - mean(data["train/reward"], -3) > mean(data["train/reward"], 1, 4)
    compare:  # with the earlier nights that passed
      - {metric: validation/accuracy, statistic: last, tolerance: 0.25}
