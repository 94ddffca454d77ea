"""Reads a sample in the form that other trainers use: a token mask, and a logprob for every position."""

import math
from collections.abc import Hashable
from itertools import compress
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, StrictBool, model_validator

from rl_core.config.base import require
from rl_core.samples.sample import Floats, Sample, Turn


class PlainSample(BaseModel):
    """A sample given as plain lists.

    Unknown keys are ignored, and so are logprobs of tokens that were not generated.
    """

    group: Hashable
    reward: float | None
    reward_parts: dict[str, float | None] = {}
    token_mask: list[Literal[0, 1]]
    generation_logprobs: list[float]
    prev_logprobs: list[float]
    reference_logprobs: list[float] | None = None
    current_logprobs: list[float] | None = None
    truncated: StrictBool | None = None
    mask_sample: StrictBool | None = None
    rollout_failed: StrictBool | str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, values in self:
            if name.endswith("_logprobs") and values is not None:
                size = len(self.token_mask)
                require(len(values) == size, f"{name} has {len(values)} entries, and token_mask has {size}.")
        require(not any(self.token_mask[:1]), "token_mask must start with 0: nothing predicts the first token.")
        return self

    def current(self) -> Floats:
        """Returns the generated tokens' current logprobs, which default to `prev_logprobs`."""
        return self._generated(self.current_logprobs or self.prev_logprobs)

    def to_sample(self, sample_id: str) -> Sample:
        """Builds a `Sample` with a turn for each run of ones in the mask. Its token ids are all 0."""
        edges = np.flatnonzero(np.diff([0, *self.token_mask, 0])).tolist()
        starts = edges[::2]
        ends = edges[1::2]
        return Sample(
            id=sample_id,
            group_id=repr(self.group),
            token_ids=np.zeros(len(self.token_mask), dtype=np.int32),
            turns=tuple(Turn(start, end) for start, end in zip(starts, ends, strict=True)),
            generation_logprobs=self._generated(self.generation_logprobs),
            policy_logprobs=self._generated(self.prev_logprobs),
            reference_logprobs=None if self.reference_logprobs is None else self._generated(self.reference_logprobs),
            reward=math.nan if self.reward is None else self.reward,
            reward_parts=self.reward_parts,
            truncated=bool(self.truncated),
            flagged=bool(self.mask_sample),
            failure=str(self.rollout_failed) if self.rollout_failed else None,
        )

    def _generated(self, logprobs: list[float]) -> Floats:
        return np.array(list(compress(logprobs, self.token_mask)), dtype=np.float32)
