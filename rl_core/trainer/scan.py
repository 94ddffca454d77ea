"""The plain path of the recurrent layers: linear attention with a decaying state, computed chunk by chunk.

For each token, a head's state decays by `exp(decay)`, gains `key ⊗ value`, and is read with the query. That is Mamba-2.
Under the delta rule, it gains `key ⊗ beta × (value − what the state already gives for that key)` instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rl_core.trainer.kernels.upload import upload

_CHUNK_TOKENS = 64


@dataclass(frozen=True)
class _Chunks:
    """The sequences cut into chunks: first each one's first chunk, the longest sequence's first, then the second."""

    places: Tensor
    """The token at each place of each chunk: [chunks, chunk size]. Padding is one past the last token."""
    token_places: Tensor
    """For each token, its index in the flattened chunks."""
    longest_first: Tensor
    counts: list[int]
    """For each round, the number of sequences that still have a chunk."""


class Sequences:
    """Describes sequences that lie one after another. The layers of a pack share one of these for each scan."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = np.asarray(lengths)
        self.offsets = np.cumsum([0, *lengths])
        self.device = device

    @cached_property
    def offset_tensors(self) -> tuple[Tensor, Tensor]:
        """The offsets on the device and on the host."""
        return upload(self.offsets, self.device), torch.from_numpy(self.offsets)

    @cached_property
    def chunks(self) -> _Chunks:
        size = min(_CHUNK_TOKENS, self.lengths.max())
        order = np.argsort(-self.lengths, kind="stable")
        rounds = []
        for start in range(0, self.lengths.max(), size):
            active = order[self.lengths[order] > start]
            positions = start + np.arange(size)
            is_real = positions < self.lengths[active, None]
            rounds.append(np.where(is_real, self.offsets[active, None] + positions, self.offsets[-1]))
        places = np.concatenate(rounds)
        token_places = np.argsort(places, axis=None, kind="stable")[: self.offsets[-1]]
        indices = [upload(array, self.device) for array in (places, token_places, order)]
        return _Chunks(indices[0], indices[1], indices[2], list(map(len, rounds)))


def scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor | None, rows: Sequences
) -> tuple[Tensor, Tensor]:
    """Returns the outputs as [tokens, heads, value size], and each sequence's last state.

    `decay` and `beta` are [tokens, heads]. A state is [sequences, heads, key size, value size], and None means zeros.
    """
    chunks = rows.chunks
    dtype = value.dtype
    if state is None:
        state = value.new_zeros(len(rows.lengths), *key.shape[1:], value.shape[-1], dtype=torch.float32)
    query, key, value, decay = (_in_chunks(tensor, chunks) for tensor in (query, key, value, decay[..., None]))
    decayed = decay.cumsum(-2)  # This is the decay from the chunk's start to each token.
    is_future = decay.new_ones(decay.shape[-2], decay.shape[-2], dtype=torch.bool).triu(1)
    between = (decayed - decayed.mT).masked_fill(is_future, -torch.inf).exp()
    erased = None
    if beta is not None:
        value, erased = _solve_delta_rule(key, value, _in_chunks(beta[..., None], chunks), decayed, between)
    total = decayed[..., -1:, :]
    by_chunk = [
        query * decayed.exp(),
        (query @ key.mT) * between,
        (key * (total - decayed).exp()).mT,
        value,
        total.exp(),
    ]
    output, state = _pass_state(by_chunk, erased, state.float().index_select(0, chunks.longest_first), chunks.counts)
    output = output.transpose(1, 2).flatten(0, 1).index_select(0, chunks.token_places)
    return output.to(dtype), state.index_select(0, chunks.longest_first.argsort())


def _in_chunks(tensor: Tensor, chunks: _Chunks) -> Tensor:
    """Turns [tokens, heads, size] into [chunks, heads, chunk size, size]. Zero padding leaves a state as it is."""
    padded = torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])
    selected = padded.index_select(0, chunks.places.flatten())
    return torch.unflatten(selected, 0, chunks.places.shape).transpose(1, 2).contiguous().float()


def _solve_delta_rule(key: Tensor, value: Tensor, beta: Tensor, decayed: Tensor, between: Tensor) -> list[Tensor]:
    """Returns `written` and `erased`. A chunk's tokens add `key ⊗ (written − erased @ state)` to its first state."""
    weighted_key = key * beta
    earlier_writes = (weighted_key @ key.mT) * between
    wanted = torch.cat([value * beta, weighted_key * decayed.exp()], -1)
    solved = torch.linalg.solve_triangular(earlier_writes, wanted, upper=False, unitriangular=True)
    return list(solved.split([value.shape[-1], key.shape[-1]], -1))


def _pass_state(
    by_chunk: list[Tensor], erased: Tensor | None, state: Tensor, counts: list[int]
) -> tuple[Tensor, Tensor]:
    """Carries each sequence's state from chunk to chunk. This is the only part that is not parallel over chunks."""
    outputs = []
    last_states = []
    erased_by_round = torch.split(erased, counts) if erased is not None else [None] * len(counts)
    rounds = zip(*(torch.split(tensor, counts) for tensor in by_chunk), erased_by_round, strict=True)
    for query, scores, key, value, decay, erasing in rounds:
        if len(query) < len(state):
            state, finished = state.tensor_split([len(query)])
            last_states.append(finished)
        written = value if erasing is None else value - erasing @ state
        outputs.append(query @ state + scores @ written)
        state = state * decay + key @ written
    return torch.cat(outputs), torch.cat([state, *reversed(last_states)])
