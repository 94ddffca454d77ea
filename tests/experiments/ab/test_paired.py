import numpy as np
import pytest
from scipy import stats

from rl_core.experiments.ab.paired import paired_difference


@pytest.mark.parametrize("accuracy_of", [None, 128, 16])
def test_with_no_true_effect_about_5_percent_of_experiments_name_a_winner(accuracy_of):
    random = np.random.default_rng(0)
    winners = 0
    for number in range(10_000):  # a single thousand lands anywhere from 3.5% to 7%
        level = random.uniform(0.3, 0.7, 3 + number % 3)  # what the two arms of a seed share
        a, b = (
            random.binomial(accuracy_of, level) / accuracy_of if accuracy_of else random.normal(level, 0.05)
            for _ in "ab"
        )
        winners += paired_difference((b - a).tolist()).sign != 0
    assert 400 < winners < 550


def test_the_interval_is_students_and_the_estimate_of_seeds_is_enough():
    differences = [0.1, -0.04, 0.06]
    result = paired_difference(differences)
    assert result.interval == pytest.approx(tuple(stats.ttest_1samp(differences, 0).confidence_interval()))
    again = np.random.default_rng(0).normal(result.mean, np.std(differences, ddof=1), (400, result.seeds_needed))
    assert 0.7 < np.mean([paired_difference(draw.tolist()).sign == 1 for draw in again]) < 0.9
