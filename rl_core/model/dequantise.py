"""Turns the tensors of a quantised checkpoint back into bfloat16, one at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rl_core.errors import BadInput

METHODS = ("fp8", "mxfp4")
"""The values of `quant_method` that can be loaded."""
_FP8_SCALES = ("_scale_inv", "_scale")
_ACTIVATION_SCALES = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def dequantise(tensors: Mapping[str, Tensor], quantisation: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields what the checkpoint would hold if it had been saved without `quantisation`, its `quantization_config`."""
    if quantisation["quant_method"] == "mxfp4":
        return _from_mxfp4(tensors)
    return _from_fp8(tensors, quantisation.get("weight_block_size"))


def _from_fp8(tensors: Mapping[str, Tensor], block: list[int] | None) -> Iterator[tuple[str, Tensor]]:
    scale_of = {name: name + suffix for name in tensors for suffix in _FP8_SCALES if name + suffix in tensors}
    scales = set(scale_of.values())
    for name in tensors:
        if name in scales or name.endswith(_ACTIVATION_SCALES):
            continue
        tensor = tensors[name]
        if name in scale_of:
            tensor = (tensor.float() * _spread(name, tensors[scale_of[name]].float(), tensor, block)).bfloat16()
        elif tensor.dtype == torch.float8_e4m3fn:
            raise BadInput(f"policy.model_name: the FP8 tensor {name} has no scale. Download the model again.")
        yield name, tensor


def _spread(name: str, scales: Tensor, weight: Tensor, block: list[int] | None) -> Tensor:
    """Gives each entry of the weight its scale. The last block of a row or a column may be short."""
    if scales.numel() == 1:
        return scales.reshape(())
    rows, columns = weight.shape[-2:]
    block_rows, block_columns = block or (1, columns)
    if scales.shape[-2:] != (-(-rows // block_rows), -(-columns // block_columns)):
        raise BadInput(f"policy.model_name: the scales of {name} do not fit the weight_block_size in config.json.")
    return scales.repeat_interleave(block_rows, -2).repeat_interleave(block_columns, -1)[..., :rows, :columns]


def _from_mxfp4(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in tensors:
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            yield stem, convert_moe_packed_tensors(tensors[name], tensors[f"{stem}_scales"])
        elif not name.endswith("_scales"):
            yield name, tensors[name]
