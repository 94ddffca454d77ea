import math

import numpy as np
from scipy import stats

from rl_core.experiments.nightly.regression import against_baseline, baseline_key
from rl_core.experiments.nightly.suite import BaselineComparison
from tests.builders import smoke


def test_a_nightly_run_is_compared_one_sidedly_with_a_prediction_interval_and_a_tolerance():
    nights = [0.70, 0.72, 0.68, 0.71, 0.69]
    limit = 0.7 - stats.t.ppf(0.99, 4) * np.std(nights, ddof=1) * math.sqrt(1.2)

    def passes(value, history=nights, **settings):
        return against_baseline(
            BaselineComparison(metric="m", **settings), {"m": {1: value}}, [{1: n} for n in history]
        ).passed

    assert passes(limit + 1e-6) and not passes(limit - 1e-6) and passes(9.0) and not passes(math.nan)
    assert passes(0.0, higher_is_better=False) and not passes(9.0, higher_is_better=False)
    assert passes(0.51, tolerance=0.2) and passes(0.69, [0.7] * 5) and passes(0.0, nights[:4])
    assert not passes(0.5, [0.7], pinned_run="r") and not passes(0.7, [], pinned_run="r")


def test_a_baseline_outlasts_a_new_seed_but_not_a_new_recipe():
    assert baseline_key(smoke()) == baseline_key(smoke("grpo.seed=1", "logger.mlflow.run_name=x"))
    assert baseline_key(smoke()) != baseline_key(smoke("grpo.overlong_filtering=true"))
