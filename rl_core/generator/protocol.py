"""The generator's seam: token ids in; token ids, logprobs, finish reason and weight version out."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rl_core.samples.sample import FinishReason

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float
    seed: int
    affinity: int = 0
    """Requests with the same number go to the same server, whose cache then holds their prompt."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    logprobs: list[float]
    """Of the sampled tokens, after temperature."""
    finish_reason: FinishReason
    weight_version: int = 0


@dataclass(frozen=True)
class Stops:
    token_ids: frozenset[int]
    strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Weights:
    """A version of the weights, on its way to a generator."""

    version: int
    tensors: Callable[[], Iterable[tuple[str, "Tensor"]]]
    folder: Path | None = None
    """Where the same tensors are, as a model that another process can load."""


class Generator(ABC):
    """Takes concurrent requests and batches them itself. It owns its copy of the weights."""

    def __init__(self) -> None:
        self.version = 0
        self._running = 0
        self._admitting, self._idle = asyncio.Event(), asyncio.Event()
        self._admitting.set()

    async def generate(self, request: Request) -> Completion:
        await self._admitting.wait()
        version = self.version  # the oldest weights that any of its tokens can come from
        self._running += 1
        try:
            return replace(await self._generate(request), weight_version=version)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def load_weights(self, weights: Weights, *, in_flight: bool = False) -> None:
        """New requests wait. Running ones finish first, or with `in_flight` go on under the new weights."""
        self._admitting.clear()
        try:
            while self._running and not in_flight:
                self._idle.clear()
                await self._idle.wait()
            await self._load(weights)
            self.version = weights.version
        finally:
            self._admitting.set()

    @abstractmethod
    async def _generate(self, request: Request) -> Completion: ...

    @abstractmethod
    async def _load(self, weights: Weights) -> None:
        """Must leave no cached prefix of the old weights, and raise unless it can show that the new ones are in."""

    async def sleep(self) -> None:  # noqa: B027
        """Gives the GPU's memory back, until `wake` or `load_weights`."""

    async def wake(self) -> None: ...  # noqa: B027

    async def aclose(self) -> None: ...  # noqa: B027
