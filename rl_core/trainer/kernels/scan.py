"""Runs the recurrent layers' scan in the kernels of flash-linear-attention. The plain path is `trainer/scan.py`."""

from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor

from rl_core.trainer.scan import Sequences


def scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor | None, rows: Sequences
) -> tuple[Tensor, Tensor]:
    offsets, offsets_on_host = rows.offset_tensors
    inputs = {"q": query, "k": key, "v": value, "g": decay} | ({} if beta is None else {"beta": beta})
    kernel = chunk_simple_gla if beta is None else chunk_gated_delta_rule
    output, last_state = kernel(
        **{name: tensor[None] for name, tensor in inputs.items()},
        scale=1.0,
        initial_state=None if state is None else state.float(),
        output_final_state=True,
        cu_seqlens=offsets,
        cu_seqlens_cpu=offsets_on_host,
    )
    return output[0], last_state
