"""Reads the sets that top-k and top-p kept from a vLLM server's top logprobs.

After processing, a token outside the set has a logprob of minus infinity. So a list of top logprobs that holds such a
token holds the whole set. vLLM's `--return-sampling-mask` would make the server refuse all requests without a top-k.
"""

import numpy as np
from numpy.typing import NDArray

from rl_core.algorithm.truncation import Truncation
from rl_core.samples.arrays import NO_TOKEN

MINUS_INFINITY = -9999.0
"""vLLM writes this in the place of any lower logprob."""
_LARGEST_REPORTED_SET = 8
"""Each entry lengthens the reply. In a larger set, a token at the edge holds too little probability to matter."""


type TopLogprobs = dict[int, float]
"""The logprobs of the likeliest tokens at one position, by their ids."""


def top_logprobs_needed(truncation: Truncation) -> int:
    return min(truncation.top_k or _LARGEST_REPORTED_SET, _LARGEST_REPORTED_SET) + 1


def read_kept_tokens(top_logprobs: list[TopLogprobs], truncation: Truncation) -> NDArray[np.int32]:
    """Turns a reply's top logprobs into the array `KEPT_TOKENS`."""
    width = top_logprobs_needed(truncation) - 1
    sets = np.full((len(top_logprobs), width), NO_TOKEN, dtype=np.int32)
    for row, logprobs in zip(sets, top_logprobs, strict=True):
        kept = [token for token, logprob in logprobs.items() if logprob > MINUS_INFINITY]
        if len(kept) <= width:
            row[: len(kept)] = kept
    return sets
