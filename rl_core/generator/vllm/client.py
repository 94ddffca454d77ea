"""vLLM as the generator, through one or several of its HTTP servers."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import httpx

from rl_core.config.policy import Vllm
from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed, describe
from rl_core.generator.protocol import Completion, Generator, Request, Stops, Weights
from rl_core.generator.vllm.checksums import find_mismatches
from rl_core.model.source import ModelSpec

_RETRY_PAUSE_SECONDS = 0.5


class VllmGenerator(Generator):
    def __init__(
        self, urls: Sequence[str], model: ModelSpec, stops: Stops, settings: Vllm, check: Callable[[], None]
    ) -> None:
        """`check` raises if a server's process has died, which says more than the lost connection does."""
        super().__init__()
        self.urls = list(map(server_root, urls))
        self.model, self.stops, self.settings, self.check = model, stops, settings, check
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(timeout=httpx.Timeout(settings.request_timeout_s, connect=10), limits=limits)
        self._owner = uuid.uuid4().hex[:8]  # so that another run's version 3 cannot pass for ours
        self._asleep = False
        self._weights: Weights | None = None

    async def _generate(self, request: Request) -> Completion:
        url = self.urls[request.affinity % len(self.urls)]
        body = {"prompt": request.prompt, "max_tokens": request.max_tokens, "seed": request.seed}
        body |= {"temperature": request.temperature, "logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        # All is spelled out, because an attached server may have taken other defaults from the model.
        body |= {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        body |= {"ignore_eos": True, "stop_token_ids": sorted(self.stops.token_ids), "stop": self.stops.strings}
        reply = await self._call(url, "/v1/completions", body)
        try:
            return _completion(reply["choices"][0])
        except (LookupError, TypeError, ValueError) as error:
            raise RunFailed(f"vLLM at {scrub(url)} sent a reply that cannot be trained on: {describe(error)}") from None

    async def _load(self, weights: Weights) -> None:
        async def load(url: str) -> None:
            if self._asleep:
                await self._call(url, "/wake_up?tags=weights")
            else:  # `keep` holds running requests, and clearing the cache makes them compute their prefix again
                await self._call(url, "/pause?mode=keep&clear_cache=true")
            arguments = {"weights_path": str(weights.folder)}
            await self._call(url, "/collective_rpc", {"method": "reload_weights", "kwargs": arguments})
            await self._call(url, "/update_weight_version", {"new_version": self._label(weights)})
            if self._asleep:
                await self._call(url, "/wake_up?tags=kv_cache")
            if not (await self._call(url, "/reset_prefix_cache?reset_running_requests=true")).get("success"):
                raise RunFailed(
                    f"vLLM at {scrub(url)} refused to reset its prefix cache, which holds old weights' work."
                )
            await self._call(url, "/resume")

        await self._on_all(load)
        self._asleep, self._weights = False, weights
        await self._verify(weights)

    async def sleep(self) -> None:
        await self._on_all(lambda url: self._call(url, "/sleep?level=1"))
        self._asleep = True

    async def wake(self) -> None:
        await self._on_all(lambda url: self._call(url, "/wake_up"))
        self._asleep = False
        if self._weights:
            await self._verify(self._weights)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _verify(self, weights: Weights) -> None:
        """In bf16 a small update is lost in logprob noise, so only checksums can show that it arrived."""
        assert weights.folder
        expected: dict[tuple[str, int], str] = {}
        sums = await self._on_all(lambda url: self._call(url, "/weight_checker", {"action": "checksum"}))
        for url, reported in zip(self.urls, sums, strict=True):
            where = f"Weight sync {weights.version} failed: vLLM at {scrub(url)}"
            version = (await self._call(url, "/weight_info", method="GET")).get("weight_version")
            if version != self._label(weights):
                raise RunFailed(f"{where} reports the version {version}, not {self._label(weights)}.")
            if wrong := await asyncio.to_thread(
                find_mismatches, reported["checksums"], weights.folder, self.model, expected
            ):
                raise RunFailed(
                    f"{where} has other checksums than the trainer for {len(wrong)} tensors, such as {wrong[0]}."
                )

    def _label(self, weights: Weights) -> str:
        return f"{self._owner}-{weights.version}"

    async def _on_all[T](self, action: Callable[[str], Awaitable[T]]) -> list[T]:
        return await asyncio.gather(*map(action, self.urls))

    async def _call(self, url: str, route: str, body: Any = None, method: str = "POST") -> Any:
        for attempt in range(self.settings.max_retries + 1):
            await asyncio.sleep(attempt and min(8, _RETRY_PAUSE_SECONDS * 2**attempt))
            try:
                response = await self._client.request(method, url + route, json=body)
                if response.is_success:
                    return response.json() if response.content else {}
            except (httpx.TransportError, ValueError) as error:
                problem = describe(error)
            else:
                problem = f"HTTP {response.status_code}: {response.text[:400]}"
                if response.status_code == httpx.codes.NOT_FOUND:
                    problem += " Start the server with VLLM_SERVER_DEV_MODE=1."
                if response.is_client_error and response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                    break
            self.check()
        raise RunFailed(scrub(f"vLLM at {url} failed on {route}, {attempt + 1} times. {problem}"))


def server_root(url: str) -> str:
    """Users often give the address of a server's OpenAI routes."""
    return url.rstrip("/").removesuffix("/v1")


def _completion(choice: dict[str, Any]) -> Completion:
    ids, logprobs = choice["token_ids"], choice["logprobs"]
    if (
        not ids
        or logprobs["tokens"] != [f"token_id:{token}" for token in ids]
        or len(logprobs["token_logprobs"]) != len(ids)
    ):
        raise ValueError("its logprobs are not those of the sampled tokens")
    if None in logprobs["token_logprobs"]:
        raise ValueError("a sampled token has no logprob")
    if choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"it ended with the reason {choice['finish_reason']}")
    return Completion(ids, logprobs["token_logprobs"], choice["finish_reason"])
