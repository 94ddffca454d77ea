"""Decodes a batch of requests a token at a time. A subclass runs the model, and decides what its cache looks like.

Requests with the same prompt, images included, form a lane. Its prompt is computed once, and a finished reply leaves
the batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_core.generator.embedded.images import ImageEncoder
from rl_core.generator.embedded.routes import RouteRecorder, Routes
from rl_core.generator.embedded.sampling import kept_tokens, sample_tokens, truncate
from rl_core.generator.protocol import Completion, Request, Stops
from rl_core.model.operators import plain_scans, without_cudnn_attention
from rl_core.model.source import ModelSpec
from rl_core.samples.arrays import KEPT_TOKENS, ROUTED_EXPERTS, TokenArray
from rl_core.samples.images import image_slots
from rl_core.samples.sample import FinishReason, Ints

PREFILL_TOKENS = 2048
"""About this many prompt tokens go through the model at once."""


@dataclass(eq=False)
class DecodeState:
    """One request and the reply generated for it so far."""

    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[Routes] = field(default_factory=list)
    """The routes of its input tokens, in pieces. It stays empty unless routes are recorded."""
    kept_tokens: list[NDArray[np.int32]] = field(default_factory=list)
    completion: Completion | None = None
    abandoned: bool = False

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seed)

    def finish(self, reason: FinishReason) -> None:
        arrays: dict[TokenArray, NDArray[Any]] = {}
        if self.routes:
            arrays[ROUTED_EXPERTS] = np.concatenate(self.routes)[self.request.known_inputs :]
        if self.request.reports_kept_tokens:
            arrays[KEPT_TOKENS] = np.stack(self.kept_tokens)
        self.completion = Completion(self.token_ids, self.logprobs, reason, arrays=arrays)


type Lanes = Sequence[Sequence[DecodeState]]


@dataclass(frozen=True)
class Decoder:
    """A loaded model, with all that its batches have in common."""

    spec: ModelSpec
    model: Any
    stops: Stops
    detokenise: Callable[[list[int]], str]
    recorder: RouteRecorder | None
    state_bytes: int
    """The size of one reply's recurrent states. It is 0 if the model has no recurrent layer."""
    images: ImageEncoder | None = None


class DecodeBatch(ABC):
    """Lanes that are decoded together. Call `advance` until `live` is empty."""

    def __init__(self, decoder: Decoder, lanes: Lanes) -> None:
        self.decoder = decoder
        self.model = decoder.model
        self.device = decoder.model.device
        self.lanes = lanes
        self.prompts = [lane[0].request.prompt for lane in lanes]
        self.images = [lane[0].request.images for lane in lanes]
        self.lane_of = {reply: number for number, lane in enumerate(lanes) for reply in lane}
        self.live = list(self.lane_of)
        self._row_of: dict[DecodeState, int] = {}
        """The row that each reply had in the last pass. It is empty until the prefill."""
        self._num_rows = len(lanes)

    @cached_property
    def slots(self) -> list[Ints]:
        """The `IMAGE_SLOTS` of each lane's prompt."""
        return [image_slots(prompt, images) for prompt, images in zip(self.prompts, self.images, strict=True)]

    @cached_property
    def positions(self) -> list[Ints]:
        """The positions of each lane's prompt, and of the token after it: [axes, tokens]. M-RoPE has three axes."""
        encoder = self.decoder.images
        lengths = [len(prompt) + 1 for prompt in self.prompts]
        if encoder and any(self.images):
            return list(map(encoder.positions, lengths, self.images))
        return [np.arange(length)[None] for length in lengths]

    @abstractmethod
    def cache_bytes(self) -> int:
        """Returns the size that the keys and values will reach. Nothing is allocated before the first `advance`."""

    @abstractmethod
    def _prefill(self) -> Tensor:
        """Runs the prompts, and returns the logits of each live reply's first token: [replies, vocabulary]."""

    @abstractmethod
    def _select_rows(self, rows: Tensor) -> None:
        """Rebuilds whatever has a row for each reply from these rows. After the prefill it has one for each lane."""

    @abstractmethod
    def _decode(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Runs one token of each live reply, given as [replies, 1], and returns the logits: [replies, vocabulary]."""

    @torch.inference_mode()
    def advance(self) -> list[DecodeState]:
        """Samples one more token of every live reply, and returns the replies that it finished."""
        if self.decoder.recorder:
            self.decoder.recorder.clear()  # A pass that failed may have left some routes behind.
        with without_cudnn_attention(), plain_scans():
            logits = self._next_logits() if self._row_of else self._first_logits()
        temperatures = self._tensor([reply.request.temperature for reply in self.live])
        truncations = [reply.request.truncation for reply in self.live]
        if any(truncations):
            logits = truncate(logits, temperatures, truncations)
        if any(reply.request.reports_kept_tokens for reply in self.live):
            for reply, kept in zip(self.live, kept_tokens(logits).cpu().numpy(), strict=True):
                reply.kept_tokens.append(kept)
        uniforms = self._tensor(np.array([reply.random.random(2) for reply in self.live]))
        tokens, logprobs = sample_tokens(logits, temperatures, uniforms)
        for reply, token, logprob in zip(self.live, tokens.tolist(), logprobs.tolist(), strict=True):
            reply.token_ids.append(token)
            reply.logprobs.append(logprob)
            if self._ends_with_stop(reply.token_ids):
                reply.finish("stop")
            elif len(reply.token_ids) == reply.request.max_tokens:
                reply.finish("length")
        finished = [reply for reply in self.live if reply.completion]
        self.live = [reply for reply in self.live if not (reply.completion or reply.abandoned)]
        return finished

    def _first_logits(self) -> Tensor:
        self._row_of = self.lane_of
        return self._prefill()

    def _next_logits(self) -> Tensor:
        rows = [self._row_of[reply] for reply in self.live]
        if rows != list(range(self._num_rows)):
            self._select_rows(self._tensor(rows))
        self._row_of = {reply: row for row, reply in enumerate(self.live)}
        self._num_rows = len(rows)
        ids = [reply.token_ids[-1:] for reply in self.live]
        positions = [[self.positions[self.lane_of[reply]][0, -1] + len(reply.token_ids) - 1] for reply in self.live]
        logits = self._decode(self._tensor(ids), self._tensor(positions))
        if self.decoder.recorder:
            for reply, routes in zip(self.live, self.decoder.recorder.take(), strict=True):
                reply.routes.append(routes[None])
        return logits

    def _prompt_inputs(self, ids: Ints, slots: Ints, positions: Ints) -> dict[str, Any]:
        """Returns the model's arguments for some tokens of prompts. `positions` is [axes, rows, tokens]."""
        inputs = {"position_ids": self._tensor(positions[0] if len(positions) == 1 else positions)}
        if not slots.any():
            return inputs | {"input_ids": self._tensor(ids)}
        assert self.decoder.images
        return inputs | self.decoder.images.inputs(self._tensor(ids), slots)

    def _add_prompt_routes(self, lane: int, routes: Routes) -> None:
        for reply in self.lanes[lane]:
            reply.routes.append(routes)

    def _ends_with_stop(self, ids: list[int]) -> bool:
        stops = self.decoder.stops
        if ids[-1] in stops.token_ids:
            return True
        for string in stops.strings:
            # A token holds at least one byte, so a stop string lies within as many tokens as it has bytes.
            window = len(string.encode()) + 1
            if string in self.decoder.detokenise(ids[-window:]):
                return True
        return False

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device)
