"""Lets the tokens of an image see one another in both directions, whichever kernel computed causal attention."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rl_core.model.operators import without_cudnn_attention
from rl_core.trainer.layout import PackLayout


def with_whole_images(
    causal: Tensor, query: Tensor, key: Tensor, value: Tensor, layout: PackLayout, window: int | None
) -> Tensor:
    """Computes the rows of `layout.bidirectional` again. All tensors are [tokens, heads, head size].

    A window limits how far a token sees back, and not how far it sees ahead within its image.
    """
    if not layout.bidirectional:
        return causal
    queries, keys, masks = layout.derived(_blocks, window)
    copies = query.shape[1] // key.shape[1]
    # One gather serves all images, because the gradient of each gather is as large as the pack.
    blocks = zip(
        query.index_select(0, queries).split([mask.shape[0] for mask in masks]),
        key.index_select(0, keys).repeat_interleave(copies, dim=1).split([mask.shape[1] for mask in masks]),
        value.index_select(0, keys).repeat_interleave(copies, dim=1).split([mask.shape[1] for mask in masks]),
        masks,
        strict=True,
    )
    with without_cudnn_attention():
        outputs = [_attend(*block) for block in blocks]
    return causal.index_copy(0, queries, torch.cat(outputs))


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    query, key, value = (heads.transpose(0, 1)[None] for heads in (query, key, value))
    return scaled_dot_product_attention(query, key, value, mask)[0].transpose(0, 1)


def _blocks(layout: PackLayout, window: int | None) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the places of all images' queries and keys, and which of its keys each query of an image sees."""
    queries = []
    keys = []
    masks = []
    for run in layout.bidirectional:
        first = run.segment.prefix_length + run.places.start - run.segment.own.start
        positions = np.arange(first, first + len(run.places))
        earliest = positions - window + 1 if window else np.zeros_like(positions)
        seen = np.arange(max(0, earliest[0]), positions[-1] + 1)
        queries.append(np.asarray(run.places))
        keys.append(run.segment.visible[seen])
        masks.append(layout.tensor(seen) >= layout.tensor(earliest)[:, None])
    return layout.tensor(np.concatenate(queries)), layout.tensor(np.concatenate(keys)), masks
