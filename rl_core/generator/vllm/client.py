"""vLLM as the generator, through one or several of its HTTP servers."""

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx
from numpy.typing import NDArray

from rl_core.config.policy import Vllm
from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed, describe
from rl_core.generator.protocol import Checksums, Completion, Generator, Request, Sharding, Stops
from rl_core.generator.vllm.checksums import find_mismatches, read_sharding
from rl_core.generator.vllm.kept_tokens import read_kept_tokens, top_logprobs_needed
from rl_core.generator.vllm.routes import read_routes
from rl_core.model.source import ModelSpec
from rl_core.samples.arrays import KEPT_TOKENS, ROUTED_EXPERTS, TokenArray

_RETRY_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 8
_EXPERTS_ADVICE = (
    " Only experts differ. An attached server needs --moe-backend triton, because other backends rearrange them, and"
    " vllm_cfg.expert_parallel_size must be above 1 exactly if it has --enable-expert-parallel."
)


@dataclass(frozen=True)
class ServerShape:
    workers: int
    """The number of GPUs. It is above the sharding's ranks if the server has pipeline stages."""
    sharding: Sharding


class VllmGenerator(Generator):
    def __init__(
        self,
        urls: Sequence[str],
        model: ModelSpec,
        stops: Stops,
        settings: Vllm,
        check_servers: Callable[[], None],
        *,
        returns_routes: bool = False,
    ) -> None:
        """`check_servers` raises if a server's process has died, which says more than a lost connection does."""
        super().__init__()
        self.urls = list(map(server_root, urls))
        self.model = model
        self.stops = stops
        self.returns_routes = returns_routes
        self._whole_experts = settings.expert_parallel_size > 1
        self.settings = settings
        self.check_servers = check_servers
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(timeout=httpx.Timeout(settings.request_timeout_s, connect=10), limits=limits)
        self._owner = uuid.uuid4().hex[:8]  # It is in each version's label, so that another run's cannot pass for ours.
        self._asleep = False
        self._checksums: Checksums | None = None

    async def load_folder(self, folder: Path) -> None:
        await self._call_all("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    async def server_shapes(self) -> dict[str, ServerShape]:
        """Asks each server how it is laid out, which the recipe does not say of an attached one."""
        shapes = {}
        for url, report in (await self._call_all("/weight_checker", {"action": "checksum"})).items():
            workers = (await self._call(url, "/get_world_size", method="GET"))["world_size"]
            shapes[url] = ServerShape(workers, read_sharding(report["checksums"], whole_experts=self._whole_experts))
        return shapes

    async def receive_weights(self, joining: Mapping[str, Any], updates: Sequence[Any]) -> None:
        """Makes every server receive what the trainer is sending. Those in `joining` first join its group.

        No call is repeated, because the trainer would not send the same buckets again.
        """

        async def receive(url: str) -> None:
            if url in joining:
                await self._call(url, "/init_weight_transfer_engine", {"init_info": joining[url]}, retry=False)
            await self._call(url, "/start_weight_update", retry=False)
            for update in updates:
                await self._call(url, "/update_weights", {"update_info": update}, retry=False)
            await self._call(url, "/finish_weight_update", retry=False)

        try:
            async with asyncio.TaskGroup() as servers:  # One failure cancels the other calls, which would never end.
                for url in self.urls:
                    servers.create_task(receive(url))
        except* RunFailed as failures:
            raise RunFailed("\n".join(map(describe, failures.exceptions))) from None

    async def sleep(self) -> None:
        await self._call_all("/sleep?level=1")
        self._asleep = True

    async def wake(self) -> None:
        await self._call_all("/wake_up")
        self._asleep = False
        if self._checksums:
            await self._verify(self.version, self._checksums)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _generate(self, request: Request) -> Completion:
        url = self.urls[request.affinity % len(self.urls)]
        body = {
            "prompt": request.prompt,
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
        reply = await self._call(url, "/v1/completions", body)
        try:
            return self._read_choice(reply["choices"][0], request)
        except (LookupError, TypeError, ValueError, EOFError) as error:
            raise RunFailed(f"vLLM at {scrub(url)} sent a reply that cannot be trained on: {describe(error)}") from None

    def _read_choice(self, choice: dict[str, Any], request: Request) -> Completion:
        completion = _read_completion(choice)
        arrays: dict[TokenArray, NDArray[Any]] = {}
        if self.returns_routes:
            input_tokens = len(request.prompt) + len(completion.token_ids) - 1
            arrays[ROUTED_EXPERTS] = read_routes(choice.get("routed_experts"), input_tokens, self.model)
        if request.reports_kept_tokens:
            arrays[KEPT_TOKENS] = read_kept_tokens(choice["logprobs"]["top_logprobs"], request.truncation)
        return replace(completion, arrays=arrays)

    async def _pause(self) -> None:
        if self._asleep:
            await self._call_all("/wake_up?tags=weights")
        else:  # `keep` holds the running requests, and clearing the cache makes them compute their prefix again.
            await self._call_all("/pause?mode=keep&clear_cache=true")

    async def _resume(self, version: int) -> None:
        await self._call_all("/update_weight_version", {"new_version": self._label(version)})
        if self._asleep:
            await self._call_all("/wake_up?tags=kv_cache")
        resets = await self._call_all("/reset_prefix_cache?reset_running_requests=true")
        for url, reset in resets.items():
            if not reset.get("success"):
                raise RunFailed(
                    f"vLLM at {scrub(url)} refused to reset its prefix cache, which holds old weights' work."
                )
        await self._call_all("/resume")
        self._asleep = False

    async def _verify(self, version: int, checksums: Checksums) -> None:
        """Compares checksums, because in bfloat16 a small update is lost in the noise of the logprobs."""
        self._checksums = checksums
        reports = await self._call_all("/weight_checker", {"action": "checksum"})
        for url, report in reports.items():
            failure = f"Weight sync {version} failed: vLLM at {scrub(url)}"
            label = (await self._call(url, "/weight_info", method="GET")).get("weight_version")
            if label != self._label(version):
                raise RunFailed(f"{failure} reports the version {label}, not {self._label(version)}.")
            wrong = await asyncio.to_thread(
                find_mismatches, report["checksums"], checksums, self.model, whole_experts=self._whole_experts
            )
            if wrong:
                only_experts = all(".routed_experts." in name for name in wrong)
                raise RunFailed(
                    f"{failure} has other checksums than the trainer for {len(wrong)} tensors, such as {wrong[0]}."
                    + (_EXPERTS_ADVICE if only_experts and self.settings.urls else "")
                )

    def _label(self, version: int) -> str:
        return f"{self._owner}-{version}"

    async def _call_all(self, route: str, body: Any = None) -> dict[str, Any]:
        """Calls the route on every server at once, and returns the replies by address."""
        replies = await asyncio.gather(*(self._call(url, route, body) for url in self.urls))
        return dict(zip(self.urls, replies, strict=True))

    async def _call(self, url: str, route: str, body: Any = None, method: str = "POST", *, retry: bool = True) -> Any:
        """Returns a server's JSON reply. It tries again after a lost connection or an error that may pass."""
        for attempt in range(self.settings.max_retries + 1 if retry else 1):
            pause = min(_LONGEST_PAUSE_SECONDS, _RETRY_PAUSE_SECONDS * 2**attempt) if attempt else 0
            await asyncio.sleep(pause)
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
                if "weight_transfer_config" in response.text:
                    problem += " Start the server with --weight-transfer-config.backend nccl."
                if response.is_client_error and response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                    break
            self.check_servers()
        times = f", {attempt + 1} times" if attempt else ""
        raise RunFailed(scrub(f"vLLM at {url} failed on {route}{times}. {problem}"))


def server_root(url: str) -> str:
    """Cuts `/v1` off an address, because users often give the address of a server's OpenAI routes."""
    return url.rstrip("/").removesuffix("/v1")


def _read_completion(choice: dict[str, Any]) -> Completion:
    ids = choice["token_ids"]
    scored_tokens = choice["logprobs"]["tokens"]
    logprobs = choice["logprobs"]["token_logprobs"]
    if not ids or scored_tokens != [f"token_id:{token}" for token in ids] or len(logprobs) != len(ids):
        raise ValueError("its logprobs are not those of the sampled tokens")
    if None in logprobs:
        raise ValueError("a sampled token has no logprob")
    if choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"it ended with the reason {choice['finish_reason']}")
    return Completion(ids, logprobs, choice["finish_reason"])
