"""Computes SwiGLU in Megatron's Triton kernels, which keep only their input for the backward pass."""

from megatron.core.fusions.fused_swiglu_triton import TritonSwiGLUFunction, TritonWeightedSwiGLUFunction
from torch import Tensor


def swiglu(joined: Tensor, weights: Tensor | None = None) -> Tensor:
    """Returns silu(gate) × up, times each row's weight. The last dimension of `joined` holds the gate and then up."""
    output: Tensor
    if weights is None:
        output = TritonSwiGLUFunction.apply(joined, False, False, None)
    else:
        output = TritonWeightedSwiGLUFunction.apply(joined, weights, False, None)
    return output
