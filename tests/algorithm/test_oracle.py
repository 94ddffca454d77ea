"""Whole steps, against the values that NeMo-RL (commit 7ea279abf) computes for them."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

from rl_core import replay_samples
from rl_core.config.base import flatten
from rl_core.config.recipe import Algorithm

ORACLE = json.loads((Path(__file__).parents[1] / "data_files/oracle.json").read_text())


def assert_close(actual, expected, name):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("case", ORACLE["cases"], ids=lambda case: case["input"]["name"])
def test_case_matches(case):
    config = deepcopy(case["input"]["config"])
    config.setdefault("grpo", {}).setdefault("adv_estimator", {})["std_of"] = "others"
    result = replay_samples(case["input"]["samples"], config)
    expected = case["expected"]
    assert result.sample_mask == expected["sample_mask"]
    assert [not reasons for reasons in result.reasons] == [bool(kept) for kept in expected["sample_mask"]]
    assert_close(result.loss, expected["loss"], "loss")
    for name in ("advantages", "grad"):
        for actual, wanted in zip(getattr(result, name), expected[name], strict=True):
            assert_close(actual, wanted, name)
    for name, wanted in expected["metrics"].items():
        assert_close(result.metrics[name], wanted, name)


def test_defaults_are_the_oracles():
    assert len(ORACLE["cases"]) == 63
    assert flatten(ORACLE["defaults"]).items() <= flatten(Algorithm().model_dump()).items()
