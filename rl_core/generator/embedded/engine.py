"""The generator for machines without vLLM: a transformers model, in this process."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from rl_core.errors import RunFailed, describe
from rl_core.generator.embedded.cpu_linear import tune_for_decoding
from rl_core.generator.embedded.decoding import ATTENTION, DecodeBatch, DecodeState, cache_shape
from rl_core.generator.protocol import Completion, Generator, Request, Stops, Weights
from rl_core.model.source import ModelSpec
from rl_core.system.threads import release_openmp_threads

_CACHE_BYTES = 2**32
_MAX_REPLIES = 256
_MAX_LANE = 16


class EmbeddedGenerator(Generator):
    def __init__(self, model: ModelSpec, stops: Stops, decode: Callable[[list[int]], str]) -> None:
        super().__init__()
        self.description, self.stops, self.decode = model, stops, decode
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            model.weights_folder(), dtype=model.dtype, attn_implementation=ATTENTION
        )
        self.model.requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")
        tune_for_decoding(self.model)
        self._waiting: dict[DecodeState, asyncio.Future[Completion]] = {}
        self._server: asyncio.Task[None] | None = None
        # One thread does all that touches the model, so new weights go in between two tokens.
        self._thread = ThreadPoolExecutor(1, "generator")

    async def _generate(self, request: Request) -> Completion:
        reply = DecodeState(request)
        future = self._waiting[reply] = asyncio.Future[Completion]()
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        try:
            return await future
        finally:
            reply.abandoned = True
            self._waiting.pop(reply, None)

    async def _load(self, weights: Weights) -> None:
        await asyncio.wrap_future(self._thread.submit(self._copy, weights))

    async def aclose(self) -> None:
        if self._server:
            self._server.cancel()
        self._thread.shutdown()
        self.model = None

    async def _serve(self) -> None:
        while await self._requests_settled():
            lanes = self._next_lanes()
            futures = {reply: self._waiting.pop(reply) for lane in lanes for reply in lane}
            wave = DecodeBatch(self.model, self.description.head_size, lanes, self.stops, self.decode)
            try:
                while wave.live:
                    for reply in await asyncio.wrap_future(self._thread.submit(wave.advance)):
                        if reply.completion and not futures[reply].done():
                            futures[reply].set_result(reply.completion)
            except Exception as error:
                failure = RunFailed(f"The transformers generator failed: {describe(error)}")
                failure.__cause__ = error
                for future in futures.values():
                    if not future.done():
                        future.set_exception(failure)
            self._thread.submit(release_openmp_threads)

    async def _requests_settled(self) -> bool:
        """Lets requests that were made together all arrive, so that they form the same batch every time."""
        seen = -1
        while seen != len(self._waiting):
            seen = len(self._waiting)
            await asyncio.sleep(0)
        return seen > 0

    def _next_lanes(self) -> list[list[DecodeState]]:
        by_prompt: dict[tuple[int, ...], list[DecodeState]] = {}
        for reply in self._waiting:
            by_prompt.setdefault(reply.request.prompt, []).append(reply)
        lanes: list[list[DecodeState]] = []
        for replies in by_prompt.values():
            wider = [*lanes, replies[:_MAX_LANE]]
            size = (
                math.prod(cache_shape(self.model.config, self.description.head_size, wider)) * self.model.dtype.itemsize
            )
            if lanes and (size > _CACHE_BYTES or sum(map(len, wider)) > _MAX_REPLIES):
                break
            lanes = wider
        return lanes

    def _copy(self, weights: Weights) -> None:
        parameters = dict(self.model.named_parameters())
        for name, tensor in weights.tensors():
            parameters.pop(name).copy_(tensor)
        if parameters:
            raise RunFailed(f"Weight sync {weights.version} did not reach {', '.join(list(parameters)[:3])}.")
