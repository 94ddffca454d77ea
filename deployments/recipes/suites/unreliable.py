"""A reward for the `smoke` task that behaves like a bad day in production, so that the gates have work."""

import math
from collections.abc import Mapping
from typing import Any


def reward(completion: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """It misbehaves only on replies that were not cut off, so each masked sample has just one reason."""
    hesitations, said = completion.count("um "), completion.replace("um ", "")
    trouble = row["answer"] if hesitations < 3 and len(said) == 1 else None
    if trouble == "0":
        raise ConnectionError("the grader is down")
    return {"reward": math.nan if trouble == "1" else float(said == row["answer"]), "mask_sample": trouble == "2"}
