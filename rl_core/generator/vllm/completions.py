"""Writes requests for replies, and reads the answers, on either of vLLM's two routes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from rl_core.generator.protocol import Completion, Request, Stops
from rl_core.generator.vllm.kept_tokens import MINUS_INFINITY, TopLogprobs, read_kept_tokens, top_logprobs_needed
from rl_core.generator.vllm.routes import read_routes
from rl_core.model.source import ModelSpec
from rl_core.samples.arrays import KEPT_TOKENS, ROUTED_EXPERTS, TokenArray

type Json = dict[str, Any]


class CompletionFormat(ABC):
    route: str

    def __init__(self, model: ModelSpec, stops: Stops, *, returns_routes: bool) -> None:
        self.model = model
        self.stops = stops
        self.returns_routes = returns_routes

    @abstractmethod
    def body(self, request: Request, count: int) -> Json:
        """Asks for `count` replies. vLLM samples the one numbered i with the request's seed plus i."""

    def read(self, reply: Any, request: Request, count: int) -> list[Completion | None]:
        """Returns the replies in the order of their seeds, with None for each that the server aborted."""
        choices = {choice["index"]: choice for choice in reply["choices"]}
        return [self._read_choice(choices[index], request) for index in range(count)]

    @abstractmethod
    def _logprobs(self, details: Json, ids: list[int]) -> list[Any] | None:
        """Returns the logprobs as they were written, or None if they are not those of these tokens."""

    @abstractmethod
    def _top_logprobs(self, details: Json) -> Iterator[TopLogprobs]: ...

    def _sampling(self, request: Request, count: int) -> Json:
        return {
            "n": count,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "temperature": request.temperature,
            "logprobs": top_logprobs_needed(request.truncation) if request.reports_kept_tokens else 0,
            # These are spelled out, because an attached server may have taken other defaults from the model.
            "top_p": request.truncation.top_p,
            "top_k": request.truncation.top_k or 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.stops.token_ids),
            "routed_experts_prompt_start": request.known_inputs if self.returns_routes else 0,
        }

    def _stop_strings(self) -> Json:
        """A stop string may hold a special token, so it is looked for in the text with all tokens."""
        return {"stop": self.stops.strings, "skip_special_tokens": False, "spaces_between_special_tokens": False}

    def _read_choice(self, choice: Json, request: Request) -> Completion | None:
        if choice["finish_reason"] == "abort":
            return None
        if choice["finish_reason"] not in ("stop", "length"):
            raise ValueError(f"it ended with the reason {choice['finish_reason']}")
        ids = choice["token_ids"]
        logprobs = self._logprobs(choice["logprobs"], ids)
        if not logprobs or len(logprobs) != len(ids):
            raise ValueError("its logprobs are not those of the sampled tokens")
        if None in logprobs or any(map(MINUS_INFINITY.__ge__, logprobs)):
            logprobs = list(map(_true_logprob, logprobs))
        arrays: dict[TokenArray, NDArray[Any]] = {}
        if self.returns_routes:
            new_inputs = len(request.prompt) + len(ids) - 1 - request.known_inputs
            arrays[ROUTED_EXPERTS] = read_routes(choice.get("routed_experts"), new_inputs, self.model)
        if request.reports_kept_tokens:
            arrays[KEPT_TOKENS] = read_kept_tokens(list(self._top_logprobs(choice["logprobs"])), request.truncation)
        return Completion(ids, logprobs, choice["finish_reason"], arrays=arrays)


class TokenFormat(CompletionFormat):
    """Tokens in and tokens out. The server makes no text, so it cannot find stop strings."""

    route = "/inference/v1/generate"

    def body(self, request: Request, count: int) -> Json:
        return {"token_ids": request.prompt, "sampling_params": self._sampling(request, count) | {"detokenize": False}}

    def _logprobs(self, details: Json, ids: list[int]) -> list[Any] | None:
        entries = details["content"]
        return [entry["logprob"] for entry in entries] if [entry["token_id"] for entry in entries] == ids else None

    def _top_logprobs(self, details: Json) -> Iterator[TopLogprobs]:
        for entry in details["content"]:
            yield {top["token_id"]: top["logprob"] for top in entry["top_logprobs"]}


class TextFormat(CompletionFormat):
    """OpenAI's completions, which are the plain twin. The server decodes every token."""

    route = "/v1/completions"

    def __init__(self, model: ModelSpec, stops: Stops, *, returns_routes: bool) -> None:
        super().__init__(model, stops, returns_routes=returns_routes)
        self._token_names = [f"token_id:{token}" for token in range(model.config.vocab_size)]

    def body(self, request: Request, count: int) -> Json:
        return self._sampling(request, count) | {
            "prompt": request.prompt,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            **self._stop_strings(),
        }

    def _logprobs(self, details: Json, ids: list[int]) -> list[Any] | None:
        return details["token_logprobs"] if details["tokens"] == [self._token_names[token] for token in ids] else None

    def _top_logprobs(self, details: Json) -> Iterator[TopLogprobs]:
        for logprobs in details["top_logprobs"]:
            yield {int(name.removeprefix("token_id:")): logprob for name, logprob in logprobs.items()}


def _true_logprob(written: float | None) -> float:
    """Undoes the ways of writing a number that is not finite in JSON, so that the `non_finite` gate sees it."""
    if written is None:
        return math.nan
    return -math.inf if written <= MINUS_INFINITY else written
