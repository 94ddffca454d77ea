import math

import pytest

from rl_core import BadInput
from rl_core.experiments.nightly.checks import parse_check, run_check

SERIES = {"x": {1: 1.0, 2: 2.0, 3: 3.0, 4: 10.0}, "bad": {1: 1.0, 2: math.nan, 3: 1.0}}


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
    outcome = run_check(check, SERIES)
    assert not outcome.passed and why in outcome.detail


@pytest.mark.parametrize(
    "check",
    ['__import__("os") == data', "data.keys() == 1", "[x for x in data] == 1", "1 < 2", 'max(data["x"])', "1 <"],
)
def test_anything_else_is_refused_and_never_executed(check):
    with pytest.raises(BadInput):
        parse_check(check)
