"""Refuses the options of a chat request that the endpoint would not serve."""

import json
from typing import Any

from rl_core.errors import BadInput

_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_SERVED = {"messages", "tools", "metadata", "parallel_tool_calls", "logprobs"}
_SET_BY_RECIPE = {"model", "temperature", "top_p", "top_k", "seed"}
"""The trainer scores a sample under the recipe's values of these, so a request cannot change them."""
_WITHOUT_EFFECT = {
    "prompt_cache_key",
    "prompt_cache_retention",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_ONLY_VALUE: dict[str, Any] = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "frequency_penalty": 0,
    "min_p": 0,
    "modalities": ["text"],
    "n": 1,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "stream": False,
    "tool_choice": "auto",
    "top_logprobs": 0,
}


def check_options(body: dict[str, Any]) -> None:
    """Raises `BadInput` with the name of each option that would be ignored."""
    unserved = [name for name in body if not _is_served(name, body)]
    if unserved:
        options = ", ".join(f"{name}: {json.dumps(body[name]):.100}" for name in unserved)
        raise BadInput(f"the agent asked for {options}, which Winnow's endpoint does not serve")


def _is_served(name: str, body: dict[str, Any]) -> bool:
    value = body[name]
    if value in (None, [], {}) or name in _SERVED | _SET_BY_RECIPE | _WITHOUT_EFFECT:
        return True
    if name in _TOKEN_LIMITS:
        return type(value) is int and value > 0
    if name == "tool_choice" and value == "none":
        return not body.get("tools")
    return name in _ONLY_VALUE and value == _ONLY_VALUE[name]
