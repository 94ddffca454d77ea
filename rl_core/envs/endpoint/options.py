"""Reads the options of a chat request, and refuses those that the endpoint would not serve."""

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from rl_core.envs.endpoint.protocol import Json
from rl_core.errors import BadInput

_SET_BY_RECIPE = {
    "frequency_penalty",
    "min_p",
    "model",
    "presence_penalty",
    "repetition_penalty",
    "seed",
    "temperature",
    "top_k",
    "top_p",
}
"""The trainer scores a sample under the recipe's sampling, so a request cannot change it."""
_WITHOUT_EFFECT = {
    "cache_control",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
}


@dataclass(frozen=True)
class Options:
    """The options that one API takes, besides those that all do."""

    any_value: Set[str]
    only_values: Mapping[str, Sequence[Any]]
    """The options that are served only with one of these values."""

    def check(self, body: Json) -> None:
        """Raises `BadInput` with the name of each option that would be ignored."""
        unserved = [name for name, value in body.items() if not self._serves(name, value)]
        if unserved:
            raise refusal(body, *unserved)

    def _serves(self, name: str, value: Any) -> bool:
        if name in self.any_value or name in _SET_BY_RECIPE or name in _WITHOUT_EFFECT:
            return True
        return name == "stream" or value in (None, [], {}) or value in self.only_values.get(name, ())


def refusal(body: Json, *names: str) -> BadInput:
    options = ", ".join(f"{name}: {json.dumps(body[name]):.100}" for name in names)
    return BadInput(f"the agent asked for {options}, which Winnow's endpoint does not serve")


def token_limit(body: Json, *names: str) -> int | None:
    """Returns the lowest of the named limits, or None if the request sets none."""
    given = [name for name in names if body.get(name) is not None]
    for name in given:
        if type(body[name]) is not int or body[name] < 1:
            raise refusal(body, name)
    return min((body[name] for name in given), default=None)


def stop_strings(body: Json, name: str) -> list[str]:
    stops = body.get(name) or []
    if isinstance(stops, str):
        return [stops]
    if not isinstance(stops, list) or not all(stop and isinstance(stop, str) for stop in stops):
        raise refusal(body, name)
    return stops


def objects(value: Any, name: str) -> list[Json]:
    """Returns a request's list of objects. Null is an empty one."""
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadInput(f"the agent's `{name}` should be a list of objects, not {value!r:.80}")
    return value
