"""The generator for machines without vLLM: a transformers model, in this process."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from rl_core.chat.images import ImageProcessor
from rl_core.errors import RunFailed, describe
from rl_core.generator.embedded.cached import CachedBatch
from rl_core.generator.embedded.decoding import DecodeBatch, Decoder, DecodeState
from rl_core.generator.embedded.images import ImageEncoder
from rl_core.generator.embedded.lanes import LaneBatch, switch_to_lanes
from rl_core.generator.embedded.loading import LanguageModel, load_model
from rl_core.generator.embedded.recurrent import measure_state_bytes
from rl_core.generator.embedded.routes import RouteRecorder
from rl_core.generator.embedded.weights import WeightWriter
from rl_core.generator.protocol import Completion, Generator, Request, Stops
from rl_core.model.files import TensorFolder
from rl_core.model.operators import plain_scans
from rl_core.model.source import ModelSpec
from rl_core.samples.images import PlacedImage
from rl_core.system.threads import release_openmp_threads

_MAX_CACHE_BYTES = 2**32
_MAX_BATCH_REPLIES = 256
_MAX_LANE_REPLIES = 16


class EmbeddedGenerator(Generator):
    def __init__(
        self,
        spec: ModelSpec,
        stops: Stops,
        detokenise: Callable[[list[int]], str],
        *,
        returns_routes: bool = False,
        processor: ImageProcessor | None = None,
    ) -> None:
        """Requests with images need the `processor`."""
        super().__init__()
        whole = load_model(spec)
        model = LanguageModel(whole, spec.vision.language_model) if spec.vision else whole
        images = ImageEncoder(spec, whole, processor) if processor else None
        with plain_scans():
            state_bytes = measure_state_bytes(spec, model)
            self.batch_type: type[DecodeBatch] = LaneBatch if switch_to_lanes(spec, model) else CachedBatch
        recorder = RouteRecorder(model) if returns_routes else None
        self.decoder = Decoder(spec, model, stops, detokenise, recorder, state_bytes, images)
        self._writer = WeightWriter(spec, whole)
        self._waiting: dict[DecodeState, asyncio.Future[Completion]] = {}
        self._decode_task: asyncio.Task[None] | None = None
        # One thread does all that touches the model, so new weights go in between two tokens.
        self._thread = ThreadPoolExecutor(1, "generator")

    async def load_folder(self, folder: Path) -> None:
        await self.load_tensors(TensorFolder(folder).items())

    async def load_tensors(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Copies the tensors into the model, and raises unless they reached all of its weights."""
        await asyncio.wrap_future(self._thread.submit(self._copy, tensors))

    async def aclose(self) -> None:
        if self._decode_task:
            self._decode_task.cancel()
        self._thread.shutdown()
        self.decoder.model.to("meta")  # This frees the weights, whoever still refers to the generator.

    async def _generate(self, request: Request) -> Completion:
        state = DecodeState(request)
        future = asyncio.Future[Completion]()
        self._waiting[state] = future
        if self._decode_task is None or self._decode_task.done():
            self._decode_task = asyncio.create_task(self._decode_all())
        try:
            return await future
        finally:
            state.abandoned = True
            self._waiting.pop(state, None)

    async def _decode_all(self) -> None:
        """Decodes one batch after another, until no request is waiting."""
        while await self._wait_for_requests():
            await self._decode_batch(self._next_lanes())
            self._thread.submit(release_openmp_threads)  # Idle threads of ours would slow the trainer down.

    async def _decode_batch(self, lanes: list[list[DecodeState]]) -> None:
        """Generates the replies of a batch. Each lane holds the requests that have one prompt."""
        futures = {state: self._waiting.pop(state) for lane in lanes for state in lane}
        batch = self.batch_type(self.decoder, lanes)
        try:
            while batch.live:
                for state in await asyncio.wrap_future(self._thread.submit(batch.advance)):
                    if state.completion and not futures[state].done():
                        futures[state].set_result(state.completion)
        except Exception as error:
            failure = RunFailed(f"The transformers generator failed: {describe(error)}")
            failure.__cause__ = error
            for future in futures.values():
                if not future.done():
                    future.set_exception(failure)

    async def _wait_for_requests(self) -> bool:
        """Lets all requests that were made together arrive, so that they form the same batch every time.

        Returns whether any request is waiting.
        """
        seen = -1
        while seen != len(self._waiting):  # Other tasks get a turn until the count stops changing.
            seen = len(self._waiting)
            await asyncio.sleep(0)
        return seen > 0

    def _next_lanes(self) -> list[list[DecodeState]]:
        """Chooses the next batch from the waiting requests."""
        by_prompt: dict[tuple[tuple[int, ...], tuple[PlacedImage, ...]], list[DecodeState]] = {}
        for state in self._waiting:
            by_prompt.setdefault((state.request.prompt, state.request.images), []).append(state)
        lanes: list[list[DecodeState]] = []
        for states in by_prompt.values():
            lane = states[:_MAX_LANE_REPLIES]
            if lanes and not self._fits([*lanes, lane]):
                break
            lanes.append(lane)
        return lanes

    def _fits(self, lanes: list[list[DecodeState]]) -> bool:
        replies = sum(map(len, lanes))
        cache_bytes = self.batch_type(self.decoder, lanes).cache_bytes() + replies * self.decoder.state_bytes
        return cache_bytes <= _MAX_CACHE_BYTES and replies <= _MAX_BATCH_REPLIES

    def _copy(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        has_new_tower = self._writer.write(tensors)
        if has_new_tower and self.decoder.images:
            self.decoder.images.forget()
