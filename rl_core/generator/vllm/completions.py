"""Writes requests for vLLM's `/v1/completions`, and reads its replies."""

import math
from typing import Any

from numpy.typing import NDArray

from rl_core.generator.protocol import Completion, Request, Stops
from rl_core.generator.vllm.kept_tokens import MINUS_INFINITY, read_kept_tokens, top_logprobs_needed
from rl_core.generator.vllm.routes import read_routes
from rl_core.model.source import ModelSpec
from rl_core.samples.arrays import KEPT_TOKENS, ROUTED_EXPERTS, TokenArray


class CompletionFormat:
    def __init__(self, model: ModelSpec, stops: Stops, *, returns_routes: bool) -> None:
        self.model = model
        self.stops = stops
        self.returns_routes = returns_routes
        self._token_names = [f"token_id:{token}" for token in range(model.config.vocab_size)]

    def body(self, request: Request, count: int) -> dict[str, Any]:
        """Asks for `count` replies. vLLM samples the one numbered i with the request's seed plus i."""
        return {
            "prompt": request.prompt,
            "n": count,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "temperature": request.temperature,
            "logprobs": top_logprobs_needed(request.truncation) if request.reports_kept_tokens else 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            # These are spelled out, because an attached server may have taken other defaults from the model.
            "top_p": request.truncation.top_p,
            "top_k": request.truncation.top_k or 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.stops.token_ids),
            "stop": self.stops.strings,
            # A stop string may hold a special token, so it is looked for in the text with all tokens.
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }

    def read(self, reply: Any, request: Request, count: int) -> list[Completion | None]:
        """Returns the replies in the order of their seeds, with None for each that the server aborted."""
        choices = {choice["index"]: choice for choice in reply["choices"]}
        return [self._read_choice(choices[index], request) for index in range(count)]

    def _read_choice(self, choice: dict[str, Any], request: Request) -> Completion | None:
        if choice["finish_reason"] == "abort":
            return None
        if choice["finish_reason"] not in ("stop", "length"):
            raise ValueError(f"it ended with the reason {choice['finish_reason']}")
        ids = choice["token_ids"]
        details = choice["logprobs"]
        logprobs = details["token_logprobs"]
        if not ids or len(logprobs) != len(ids) or details["tokens"] != [self._token_names[token] for token in ids]:
            raise ValueError("its logprobs are not those of the sampled tokens")
        if None in logprobs or any(map(MINUS_INFINITY.__ge__, logprobs)):
            logprobs = list(map(_true_logprob, logprobs))
        arrays: dict[TokenArray, NDArray[Any]] = {}
        if self.returns_routes:
            input_tokens = len(request.prompt) + len(ids) - 1
            arrays[ROUTED_EXPERTS] = read_routes(choice.get("routed_experts"), input_tokens, self.model)
        if request.reports_kept_tokens:
            arrays[KEPT_TOKENS] = read_kept_tokens(details["top_logprobs"], request.truncation)
        return Completion(ids, logprobs, choice["finish_reason"], arrays=arrays)


def _true_logprob(written: float | None) -> float:
    """Undoes the ways of writing a number that is not finite in JSON, so that the `non_finite` gate sees it."""
    if written is None:
        return math.nan
    return -math.inf if written <= MINUS_INFINITY else written
