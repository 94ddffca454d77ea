"""Checks what the user's reward and gate functions return, and converts it into JSON. This runs in a worker."""

import json
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from rl_core.errors import BadInput

_MISSPELT_MASK = re.compile(r"mask(ed)?([ _-]?samples?)?", re.IGNORECASE)


def read_reward(result: Any, form: str = "winnow", *, may_be_none: bool = False) -> dict[str, Any]:
    """Returns the fields of a `Score`. With `may_be_none`, a reward of None means that the function does not apply.

    As in their own trainers, verl's functions are trained on `score`, and TRL's mean None by NaN.
    """
    fields = {str(key): _plain(value) for key, value in result.items()} if isinstance(result, Mapping) else None
    if fields is None:
        fields = {"reward": _plain(result)}
    keys = ("score", "reward") if form.startswith("verl") else ("reward", "score")
    reward = fields.pop(keys[0] if keys[0] in fields else keys[1], "missing")
    if form == "trl" and isinstance(reward, float) and math.isnan(reward):
        reward = None
    mask_sample = fields.pop("mask_sample", None)
    has_reward = isinstance(reward, numbers.Number) or (reward is None and may_be_none)
    if not has_reward or not isinstance(mask_sample, bool | None) or any(map(_MISSPELT_MASK.fullmatch, fields)):
        raise BadInput(f'expected a number or {{"reward": number, "mask_sample": bool}}, but got {result!r:.200}')
    correct = fields.get("correct", fields.get("acc"))
    if not isinstance(correct, int | float | None):
        raise BadInput(f"`correct` or `acc` should be true, false or a number, not {correct!r:.80}")
    return {
        "reward": None if reward is None else float(reward),
        "flagged": bool(mask_sample),
        "correct": None if correct is None else correct == 1,
        "info": as_json(fields),
    }


def read_batch(result: Any, size: int, form: str) -> list[dict[str, Any]]:
    """Reads the list that a function for whole groups returns."""
    rewards = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(rewards, list | tuple) or len(rewards) != size:
        raise BadInput(f"expected a list with a reward for each of the {size} completions, but got {result!r:.200}")
    return [read_reward(reward, form, may_be_none=True) for reward in rewards]


def read_measure(result: Any) -> float | bool:
    """Reads what a gate's function returns."""
    value = _plain(result)
    if isinstance(value, bool):
        return value
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise BadInput(f"expected a number or a bool, but got {result!r:.200}")
    return float(value)


def as_json(value: Any) -> Any:
    """Returns a value in JSON's types. What has no such form becomes its text."""
    return json.loads(json.dumps(value, default=json_form, skipkeys=True))


def json_form(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _plain(value: Any) -> Any:
    """Converts a single number of NumPy or torch into Python's own. Any other value stays as it is."""
    is_one_number = hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1
    return value.item() if is_one_number else value
