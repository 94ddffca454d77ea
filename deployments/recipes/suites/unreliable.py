"""Rewards for the `smoke` task. The first fails on purpose in several ways, so that the gates fire."""

import math
from collections.abc import Mapping
from typing import Any


def reward(completion: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """Scores a reply, but raises for the answer 0, returns NaN for 1, and flags the sample for 2.

    These faults hit only replies that were not cut off, so each masked sample has just one reason.
    """
    answer = row["answer"]
    reply = completion.replace("um ", "")
    is_complete = completion.count("um ") < 3 and len(reply) == 1
    if is_complete and answer == "0":
        raise ConnectionError("the grader is down")
    score = float(reply == answer)
    if is_complete and answer == "1":
        score = math.nan
    return {"reward": score, "mask_sample": is_complete and answer == "2"}


def brevity(completion: str, row: Mapping[str, Any]) -> float:
    return 1 / (1 + completion.count("um "))
