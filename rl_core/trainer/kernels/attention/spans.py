"""Describes a pack's attention as calls of a variable-length kernel: over segments and prefixes, or over windows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rl_core.trainer.kernels.upload import upload
from rl_core.trainer.pack import Segment

PREFIX_COPIES = 4
"""The most copies of a prefix's keys and values, however many segments continue it.

Flash attention's backward pass divides its work by keys. One copy of a short prompt would leave most of a GPU idle.
"""


@dataclass(frozen=True)
class Spans:
    """Consecutive stretches of queries, and the stretch of keys that each attends to. Only keys may be empty."""

    query_offsets: Tensor
    key_offsets: Tensor
    most_queries: int
    most_keys: int
    causal: bool
    """If it is true, the last keys of each stretch are the queries' own."""
    earlier_keys: int | None = None
    """Under a sliding window, the most keys that a query sees before its own."""

    @classmethod
    def of(cls, query_counts: Sequence[int], key_counts: Sequence[int], device: torch.device, *, causal: bool) -> Self:
        queries, keys = (
            upload(np.cumsum([0, *counts], dtype=np.int32), device) for counts in (query_counts, key_counts)
        )
        # Told of one query at most, flash attention would take its path for decoding, which rearranges the heads.
        return cls(queries, keys, max(2, *query_counts), max(key_counts), causal)


@dataclass(frozen=True)
class Prefixes:
    spans: Spans
    places: Tensor
    """The place in the pack of each key of `spans`."""
    has_prefix: Tensor
    """For each token of the pack, 1 if it sees a prefix and otherwise 0."""


@dataclass(frozen=True)
class Windows:
    spans: Spans
    places: Tensor | None
    """The place in the pack of each key of `spans`. None means that they are the pack's keys as they lie."""


def window_spans(segments: Sequence[Segment], window: int, device: torch.device) -> Windows:
    """Puts before each segment's own keys those of its prefix that its first token sees."""
    keys = [segment.visible[max(0, segment.prefix_length - window + 1) :] for segment in segments]
    spans = Spans.of([len(segment.own) for segment in segments], list(map(len, keys)), device, causal=True)
    has_prefixes = any(segment.parent for segment in segments)
    places = upload(np.concatenate(keys), device) if has_prefixes else None
    return Windows(replace(spans, earlier_keys=window - 1), places)


def segment_spans(segments: Sequence[Segment], device: torch.device) -> Spans:
    lengths = [len(segment.own) for segment in segments]
    return Spans.of(lengths, lengths, device, causal=True)


def prefix_spans(segments: Sequence[Segment], device: torch.device) -> Prefixes | None:
    """Returns None if no segment has a prefix."""
    if not any(segment.parent for segment in segments):
        return None
    query_counts = []
    prefixes = []
    for parent, sharing in groupby(segments, key=lambda segment: segment.parent):
        lengths = [len(segment.own) for segment in sharing]
        tokens = sum(lengths)
        copies = min(PREFIX_COPIES, len(lengths))
        query_counts += [(tokens + copy) // copies for copy in range(copies)]
        prefixes += [parent.visible if parent else np.arange(0)] * copies
    key_counts = list(map(len, prefixes))
    places = np.concatenate(prefixes)
    has_prefix = np.repeat(np.sign(key_counts).astype(np.int8), query_counts)
    spans = Spans.of(query_counts, key_counts, device, causal=False)
    return Prefixes(spans, upload(places, device), upload(has_prefix, device))
