"""The plain path of the recurrent layers: linear attention with a decaying state, computed chunk by chunk.

For each token, a head's state decays by `exp(decay)`, gains `key ⊗ value`, and is read with the query. That is Mamba-2.
Under the delta rule, it gains `key ⊗ beta × (value − what the state already gives for that key)` instead.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_core.trainer.layout import PackLayout
from rl_core.trainer.pack import Segment
from rl_core.trainer.rows import Moves

_CHUNK_TOKENS = 64


@dataclass(frozen=True)
class _Round:
    """The chunks that have equally many chunks before them."""

    chunks: slice
    continued: Tensor | None
    """For each, the chunk of the round before that it continues. None means that they match one to one."""


@dataclass(frozen=True)
class _Chunks:
    """A pack's segments cut into chunks, and ordered by round."""

    moves: Moves
    """Its rows are the places of all chunks. Padding repeats a segment's own last token."""
    is_real: Tensor
    """False for padding: [chunks, chunk size, 1, 1]."""
    rounds: list[_Round]


def scan(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, layout: PackLayout) -> Tensor:
    """Returns the outputs as [tokens, heads, value size]. A segment starts from its parent's last state.

    `decay` and `beta` are [tokens, heads].
    """
    chunks = layout.derived(_chunks)
    dtype = value.dtype
    query, key, value, decay = (_in_chunks(tensor, chunks) for tensor in (query, key, value, decay[..., None]))
    decayed = decay.cumsum(-2)  # This is the decay from the chunk's start to each token.
    is_future = decay.new_ones(decay.shape[-2], decay.shape[-2], dtype=torch.bool).triu(1)
    between = (decayed - decayed.mT).masked_fill(is_future, -torch.inf).exp()
    erased = None
    if beta is not None:
        value, erased = _solve_delta_rule(key, value, _in_chunks(beta[..., None], chunks), decayed, between)
    total = decayed[..., -1:, :]
    states, written = _PassState.apply(key * (total - decayed).exp(), value, erased, total.exp(), chunks.rounds)
    output = (query * decayed.exp()) @ states + ((query @ key.mT) * between) @ written
    by_place = output.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format)
    return chunks.moves.collect(by_place.flatten(0, 1))


def _chunks(layout: PackLayout) -> _Chunks:
    size = min(_CHUNK_TOKENS, max(len(segment.own) for segment in layout.segments))
    tokens: dict[int, list[range]] = defaultdict(list)
    continued: dict[int, list[int]] = defaultdict(list)
    ends: dict[Segment | None, tuple[int, int]] = {
        None: (0, 0)
    }  # The next round, and the last chunk's place in its own.
    for segment in layout.segments:
        number, place = ends[segment.parent]
        for start in range(0, len(segment.own), size):
            continued[number].append(place)
            place = len(tokens[number])
            tokens[number].append(segment.own[start : start + size])
            number += 1
        ends[segment] = (number, place)

    rounds = [_Round(slice(0, len(tokens[0])), None)]
    for number in range(1, len(tokens)):
        start = rounds[-1].chunks.stop
        is_one_to_one = continued[number] == list(range(len(tokens[number - 1])))
        earlier = None if is_one_to_one else layout.tensor(continued[number])
        rounds.append(_Round(slice(start, start + len(tokens[number])), earlier))

    starts, stops = np.array([(own.start, own.stop) for chunks in tokens.values() for own in chunks]).T
    unpadded = starts[:, None] + np.arange(size)
    is_real = unpadded < stops[:, None]
    sources = np.minimum(unpadded, stops[:, None] - 1).flatten()
    places = np.flatnonzero(is_real)[unpadded[is_real].argsort()]
    moves = Moves(layout.tensor(sources), layout.tensor(places[:, None]))
    return _Chunks(moves, layout.tensor(is_real[..., None, None]), rounds)


def _in_chunks(tensor: Tensor, chunks: _Chunks) -> Tensor:
    """Turns [tokens, heads, size] into [chunks, heads, chunk size, size]. Zero padding leaves a state as it is."""
    padded = torch.unflatten(chunks.moves.spread(tensor), 0, chunks.is_real.shape[:2]).where(chunks.is_real, 0)
    return padded.transpose(1, 2).contiguous().float()


def _solve_delta_rule(key: Tensor, value: Tensor, beta: Tensor, decayed: Tensor, between: Tensor) -> list[Tensor]:
    """Returns `written` and `erased`. A chunk's tokens add `key ⊗ (written − erased @ state)` to its first state."""
    weighted_key = key * beta
    earlier_writes = (weighted_key @ key.mT) * between
    wanted = torch.cat([value * beta, weighted_key * decayed.exp()], -1)
    solved = torch.linalg.solve_triangular(earlier_writes, wanted, upper=False, unitriangular=True)
    return list(solved.split([value.shape[-1], key.shape[-1]], -1))


class _PassState(torch.autograd.Function):
    """Carries the states from chunk to chunk. It returns each chunk's first state, and what its tokens write.

    Only this part is not parallel over chunks. Its backward pass is written out, so that a round takes three kernels
    each way, and all that can wait is computed for all rounds at once.
    """

    @staticmethod
    def forward(
        context: Any, key: Tensor, value: Tensor, erased: Tensor | None, decay: Tensor, rounds: list[_Round]
    ) -> tuple[Tensor, Tensor]:
        written = value.clone(memory_format=torch.contiguous_format)
        state = key.new_zeros(rounds[0].chunks.stop, key.shape[1], key.shape[-1], value.shape[-1])
        by_round = []
        for own in rounds:
            if own.continued is not None:
                state = state.index_select(0, own.continued)
            by_round.append(state)
            if erased is not None:
                _add_product(written[own.chunks], erased[own.chunks], state, -1)
            state = _add_product(state * decay[own.chunks], key[own.chunks].mT, written[own.chunks])
        states = torch.cat(by_round)
        context.save_for_backward(key, erased, decay, states, written)
        context.rounds = rounds
        return states, written

    @staticmethod
    def backward(context: Any, states_grad: Tensor, written_grad: Tensor) -> tuple[Tensor | None, ...]:
        key, erased, decay, states, written = context.saved_tensors
        written_grad = written_grad.clone(memory_format=torch.contiguous_format)
        states_grad = states_grad.contiguous()
        grad = torch.zeros_like(states[context.rounds[-1].chunks])
        continued = None
        by_round = []
        for own in reversed(context.rounds):
            if continued is not None:
                grad = torch.zeros_like(states[own.chunks]).index_add_(0, continued, grad)
            by_round.append(grad)
            _add_product(written_grad[own.chunks], key[own.chunks], grad)
            grad = torch.addcmul(states_grad[own.chunks], grad, decay[own.chunks])
            if erased is not None:
                _add_product(grad, erased[own.chunks].mT, written_grad[own.chunks], -1)
            continued = own.continued
        last_states_grad = torch.cat(by_round[::-1])
        erased_grad = None if erased is None else -(written_grad @ states.mT)
        decay_grad = (last_states_grad * states).sum((-2, -1), keepdim=True)
        return written @ last_states_grad.mT, written_grad, erased_grad, decay_grad, None


def _add_product(total: Tensor, left: Tensor, right: Tensor, factor: int = 1) -> Tensor:
    """Adds `factor × left @ right` to `total` in place. All are [chunks, heads, rows, columns]."""
    total.view(-1, *total.shape[2:]).baddbmm_(left.flatten(0, 1), right.flatten(0, 1), alpha=factor)
    return total
