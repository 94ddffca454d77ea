"""Gathers each token's rows and sums them in one kernel. The plain path is in `trainer/rows.py`."""

import triton
import triton.language as tl
from torch import Tensor

from rl_core.trainer.kernels import launcher

_MOST_COLUMNS = 2048


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    tokens, copies = places.shape
    width = rows.shape[1]
    sums = rows.new_empty(tokens, width)
    columns = min(_MOST_COLUMNS, triton.next_power_of_2(width))
    block_tokens = _MOST_COLUMNS // columns
    grid = (triton.cdiv(tokens, block_tokens), triton.cdiv(width, columns))
    shape = {"COPIES": copies, "WIDTH": width, "TOKENS": block_tokens, "COLUMNS": columns}
    launcher.launch(gather_and_sum, grid, rows.contiguous(), places.contiguous(), sums, tokens, **shape, num_warps=8)
    return sums


@triton.jit(do_not_specialize=["tokens"])
def gather_and_sum(
    rows: tl.tensor,
    places: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for copy in tl.static_range(COPIES):
        row = tl.load(places + token * COPIES + copy, token < tokens, 0)
        total += tl.load(rows + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(sums + token * WIDTH + column, total, inside)
