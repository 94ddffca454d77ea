"""Splits the joined query, key and value projection. One kernel applies each head's RMSNorm, if any, and RoPE."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_core.trainer.kernels import launcher
from rl_core.trainer.layout import PackLayout

_BLOCK = 2048
"""The number of pairs that one program rotates."""


def rotated_heads(
    joined: Tensor, query_weight: Tensor | None, key_weight: Tensor | None, epsilon: float, layout: PackLayout
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, keys and values, each as [tokens, heads, head size].

    `joined` is [tokens, groups, heads of a group, head size]. A group has its query heads, one key and one value.
    The weights are those of the heads' RMSNorms, and None in a model without them.
    """
    angles = (layout.cos.contiguous(), layout.sin.contiguous())
    heads: tuple[Tensor, Tensor, Tensor] = _Rope.apply(joined.contiguous(), query_weight, key_weight, *angles, epsilon)
    return heads


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        joined: Tensor,
        query_weight: Tensor | None,
        key_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        epsilon: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        has_norm = query_weight is not None or key_weight is not None
        context.save_for_backward(joined if has_norm else None, query_weight, key_weight, cos, sin)
        context.shape = joined.shape
        context.epsilon = epsilon
        query, key, value = _split(joined)
        outputs = []
        for heads, weight in ((query, query_weight), (key, key_weight)):
            output = heads.new_empty(len(heads), heads.shape[1] * heads.shape[2], heads.shape[3])
            _launch(rope_forward, heads, (heads, weight, cos, sin, output), epsilon)
            outputs.append(output)
        return outputs[0], outputs[1], value.squeeze(2).contiguous()

    @staticmethod
    def backward(context: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        joined, *weights, cos, sin = context.saved_tensors
        joined_grad = upstreams[0].new_empty(context.shape)
        grads = _split(joined_grad)
        weight_grads = []
        for part, weight in enumerate(weights):
            grad = grads[part]
            heads = None if weight is None else _split(joined)[part]
            shares = None if weight is None else grad.new_empty(_programs(grad), len(weight), dtype=torch.float32)
            tensors = (heads, weight, cos, sin, upstreams[part].contiguous(), grad, shares)
            _launch(rope_backward, grad, tensors, context.epsilon)
            weight_grads.append(None if shares is None else shares.sum(0).to(weight.dtype))
        grads[2].squeeze(2).copy_(upstreams[2])
        return joined_grad, *weight_grads, None, None, None


def _split(joined: Tensor) -> tuple[Tensor, ...]:
    return tuple(joined.split([joined.shape[2] - 2, 1, 1], dim=2))


def _block_shape(heads: Tensor) -> tuple[int, int]:
    """Returns the number of heads that one program takes, and half a head's size rounded up to a power of two."""
    columns = triton.next_power_of_2(heads.shape[3] // 2)
    return _BLOCK // columns, columns


def _programs(heads: Tensor) -> int:
    return int(triton.cdiv(heads.shape[:3].numel(), _block_shape(heads)[0]))


def _launch(kernel: Any, heads: Tensor, tensors: tuple[Tensor | None, ...], epsilon: float) -> None:
    """Runs a kernel over `heads`, which is one of the views that `_split` returns."""
    tokens, groups, members, head_size = heads.shape
    block_rows, columns = _block_shape(heads)
    launcher.launch(
        kernel,
        (_programs(heads),),
        *tensors,
        tokens * groups * members,
        epsilon,
        GROUPS=groups,
        MEMBERS=members,
        GROUP_STRIDE=heads.stride(1),
        HALF=head_size // 2,
        ROWS=block_rows,
        COLUMNS=columns,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["rows"])
def rope_forward(
    heads: tl.tensor,
    weight: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token. `low` and `high` are its halves."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < HALF)
    joined_at = (row // MEMBERS) * GROUP_STRIDE + (row % MEMBERS) * (2 * HALF) + column
    low = tl.load(heads + joined_at, inside, 0.0).to(tl.float32)
    high = tl.load(heads + joined_at + HALF, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + epsilon)
        low *= scale * tl.load(weight + column, column < HALF, 0.0).to(tl.float32)
        high *= scale * tl.load(weight + column + HALF, column < HALF, 0.0).to(tl.float32)
    angle_at = (row // (GROUPS * MEMBERS)) * (2 * HALF) + HALF + column  # The first half of the sines is negated.
    cos = tl.load(cosines + angle_at, inside, 0.0).to(tl.float32)
    sin = tl.load(sines + angle_at, inside, 0.0).to(tl.float32)
    at = row * (2 * HALF) + column
    tl.store(output + at, low * cos - high * sin, inside)
    tl.store(output + at + HALF, high * cos + low * sin, inside)


@triton.jit(do_not_specialize=["rows"])
def rope_backward(
    heads: tl.tensor,
    weight: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    upstream: tl.tensor,
    heads_grad: tl.tensor,
    weight_shares: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program writes its rows' share of the weight's gradient to one row of `weight_shares`."""
    program = tl.program_id(0).to(tl.int64)
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < HALF)
    angle_at = (row // (GROUPS * MEMBERS)) * (2 * HALF) + HALF + column
    cos = tl.load(cosines + angle_at, inside, 0.0).to(tl.float32)
    sin = tl.load(sines + angle_at, inside, 0.0).to(tl.float32)
    at = row * (2 * HALF) + column
    low_upstream = tl.load(upstream + at, inside, 0.0).to(tl.float32)
    high_upstream = tl.load(upstream + at + HALF, inside, 0.0).to(tl.float32)
    low_grad = low_upstream * cos + high_upstream * sin
    high_grad = high_upstream * cos - low_upstream * sin
    joined_at = (row // MEMBERS) * GROUP_STRIDE + (row % MEMBERS) * (2 * HALF) + column
    if weight is not None:
        low = tl.load(heads + joined_at, inside, 0.0).to(tl.float32)
        high = tl.load(heads + joined_at + HALF, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + epsilon)
        scale = tl.where(row < rows, scale, 0.0)
        low *= scale
        high *= scale
        share_at = program * (2 * HALF) + column
        tl.store(weight_shares + share_at, tl.sum(low_grad * low, 0)[None, :], column < HALF)
        tl.store(weight_shares + share_at + HALF, tl.sum(high_grad * high, 0)[None, :], column < HALF)
        low_grad *= tl.load(weight + column, column < HALF, 0.0).to(tl.float32)
        high_grad *= tl.load(weight + column + HALF, column < HALF, 0.0).to(tl.float32)
        projection = tl.sum(low_grad * low + high_grad * high, 1)[:, None] / (2 * HALF)
        low_grad = scale * (low_grad - low * projection)
        high_grad = scale * (high_grad - high * projection)
    tl.store(heads_grad + joined_at, low_grad, inside)
    tl.store(heads_grad + joined_at + HALF, high_grad, inside)
