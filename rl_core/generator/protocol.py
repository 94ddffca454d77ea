"""The interface of a generator. It takes token ids, and returns token ids, logprobs and the version of its weights."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rl_core.algorithm.truncation import Truncation
from rl_core.samples.arrays import TokenArrays
from rl_core.samples.images import PlacedImage
from rl_core.samples.sample import FinishReason

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Sharding:
    """How a server divides the weights among the ranks of a pipeline stage."""

    tensor: int = 1
    data: int = 1
    whole_experts: bool = False
    """Each rank has some of a mixture's experts, and not a piece of each. Either way, all `ranks` divide them."""
    fuses: bool = True
    """The server holds the query, key and value projections as one parameter, and likewise the gate and up ones."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.data


type ChecksumKind = Literal["fingerprint", "sha256"]
"""A fingerprint is computed on the device, by Winnow's extension. vLLM computes SHA-256 itself, in main memory."""


class ChecksumRequest(BaseModel, frozen=True):
    """Says which checksums a generator needs to verify a sync."""

    shardings: tuple[Sharding, ...] = ()
    kinds: tuple[ChecksumKind, ...] = ()


type Checksums = Callable[[Sharding], Mapping[tuple[int, str], str]]
"""Takes a server's sharding, and gives the checksums that each (rank, parameter) may have there."""

type Transfer = Callable[[int], Awaitable[Checksums | None]]
"""Puts that version of the weights into the generator. It returns None if it has checked each tensor itself."""


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float
    seed: int
    affinity: int = 0
    """Requests with the same number go to a server that has seen one of them, whose cache holds their prompt."""
    truncation: Truncation = field(default_factory=Truncation)
    reports_kept_tokens: bool = False
    """The completion must have the array `KEPT_TOKENS`."""
    known_inputs: int = 0
    """The caller has the arrays of this many input tokens from earlier turns, so the completion's begin after them."""
    images: tuple[PlacedImage, ...] = ()
    """The images in the prompt. Prompts with the same tokens are the same only as far as their images are."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    logprobs: list[float]
    """The logprobs of the sampled tokens, after temperature, top-k and top-p."""
    finish_reason: FinishReason
    weight_version: int = 0
    arrays: TokenArrays = field(default_factory=dict)
    """The per-token arrays of this request. Its input tokens are the prompt and all but the last sampled token."""


@dataclass(frozen=True)
class Stops:
    """The tokens and the strings that end a reply."""

    token_ids: frozenset[int]
    strings: tuple[str, ...] = ()


class Generator(ABC):
    """Takes concurrent requests and batches them itself. It starts with the model's own weights, as version 0."""

    joins_consecutive_seeds = False
    """Requests that differ only in their seeds cost less if those follow one another."""

    def __init__(self) -> None:
        self.version = 0
        self._running = 0
        self._idle = asyncio.Event()
        self._admitting = asyncio.Event()
        self._admitting.set()

    async def generate(self, request: Request) -> Completion:
        await self._admitting.wait()
        version = self.version  # These are the oldest weights that any of the request's tokens can come from.
        self._running += 1
        try:
            return replace(await self._generate(request), weight_version=version)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def update(self, version: int, transfer: Transfer, *, in_flight: bool = False) -> None:
        """Replaces the weights through `transfer`, and raises unless the new ones have arrived.

        New requests wait meanwhile. Running ones finish first, or with `in_flight` go on under the new weights.
        """
        self._admitting.clear()
        try:
            while self._running and not (in_flight or self._needs_sync_to_go_on):
                self._idle.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._idle.wait(), _POLL_SECONDS)
            await self._pause()
            checksums = await transfer(version)
            await self._resume(version)
            if checksums:
                await self._verify(version, checksums)
            self.version = version
        finally:
            self._admitting.set()

    @abstractmethod
    async def load_folder(self, folder: Path) -> None:
        """Loads the weights of a Hugging Face model. A transport calls this during `update`."""

    def take_metrics(self) -> dict[str, float]:
        """Returns what has happened to the generator's servers since the last call."""
        return {}

    @property
    def wanted_checksums(self) -> ChecksumRequest:
        return ChecksumRequest()

    @property
    def awaits_sync(self) -> bool:
        """Whether a server is back without the current weights, and can get them only from the trainer."""
        return False

    @property
    def choices(self) -> dict[str, str]:
        """The paths that it has chosen by itself."""
        return {}

    @property
    def fallbacks(self) -> dict[str, str]:
        """For each fast path that failed its proof, the reason."""
        return {}

    async def prove_fast_route(self, largest_group: int) -> None:  # noqa: B027
        """Changes to a faster way of asking for replies, if there is one and it gives the same."""

    async def sleep(self) -> None:  # noqa: B027
        """Gives the GPU's memory back, until `wake` or `update`. Running and new requests wait meanwhile."""

    async def wake(self) -> None:  # noqa: B027
        """Takes the GPU's memory again, with the weights that the generator had before `sleep`."""

    async def aclose(self) -> None:  # noqa: B027
        """Releases the generator's connections and memory."""

    @property
    def _needs_sync_to_go_on(self) -> bool:
        """Whether no request can finish until a server has been given weights."""
        return False

    @abstractmethod
    async def _generate(self, request: Request) -> Completion: ...

    async def _pause(self) -> None:  # noqa: B027
        """Makes the engine ready to receive weights."""

    async def _resume(self, version: int) -> None:  # noqa: B027
        """Makes the engine generate again, with no cached prefix of the old weights."""

    async def _verify(self, version: int, checksums: Checksums) -> None:  # noqa: B027
        """Raises unless an engine in another process holds exactly the weights that were sent."""
