import math

import numpy as np
import pytest
from scipy import stats

from rl_core import BadInput
from rl_core.config.loading import load_recipe
from rl_core.experiments.ab.paired import largest_fall, paired_difference
from rl_core.experiments.nightly.checks import parse_check, run_check
from rl_core.experiments.nightly.regression import against_baseline, baseline_key
from rl_core.experiments.nightly.suite import BaselineComparison, load_suite
from tests.builders import smoke

SERIES = {"x": {1: 1.0, 2: 2.0, 3: 3.0, 4: 10.0}, "bad": {1: 1.0, 2: math.nan, 3: 1.0}}


@pytest.mark.parametrize("accuracy_of", [None, 128, 16])
def test_with_no_true_effect_about_5_percent_of_experiments_name_a_winner(accuracy_of):
    random, winners = np.random.default_rng(0), 0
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


def test_a_collapse_is_a_fall_from_the_runs_own_best_and_not_one_bad_step():
    assert largest_fall(dict(enumerate([0.2] * 5 + [0.9] * 5 + [0.3] * 5))) == pytest.approx(0.6)
    assert largest_fall(dict(enumerate([0.8] * 7 + [0.3] + [0.8] * 7))) == pytest.approx(0.1)


@pytest.mark.parametrize(
    "check",
    [
        'median(data["x"]) == 2.5',
        'mean(data["x"], -3, -1) == 2.5',
        'mean(data["x"], 2) == 5',
        'mean(data["x"], ignore_top_p=0.25) == 2',
        'ratio_above(data["x"], 3) == 0.5',
        '1 <= min(data["x"]) < data["x"]["4"] - 1 and not max(data["x"]) < 10',
    ],
)
def test_checks_follow_their_syntax(check):
    assert run_check(check, SERIES).passed and not run_check(f"not ({check})", SERIES).passed


@pytest.mark.parametrize(
    ("check", "why"),
    [
        ('max(data["bad"]) < 2', "bad is nan at step 2"),
        ('max(data["x"]) > 0 or max(data["bad"]) < 2', "nan"),
        ('max(data["y"]) < 2', "no metric y"),
        ('data["x"]["9"] > 0', "no step 9"),
        ('mean(data["x"], 7) > 0', "no value from step 7"),
        ('data["x"] != 0', "TypeError"),
    ],
)
def test_a_nan_or_something_missing_fails(check, why):
    assert not (outcome := run_check(check, SERIES)).passed and why in outcome.detail


@pytest.mark.parametrize(
    "check",
    ['__import__("os") == data', "data.keys() == 1", "[x for x in data] == 1", "1 < 2", 'max(data["x"])', "1 <"],
)
def test_anything_else_is_refused_and_never_executed(check):
    with pytest.raises(BadInput):
        parse_check(check)


def test_a_night_is_compared_one_sidedly_with_a_prediction_interval_and_a_tolerance():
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


@pytest.mark.parametrize("name", ["smoke", "gpu"])
def test_bundled_suites_name_recipes_that_load(name):
    entries = load_suite(name)
    assert len(entries) == 4
    assert all(entry.checks and not list(load_recipe(entry.recipe, entry.overrides).warnings()) for entry in entries)
