"""Adds a layer's output to the residual stream and normalises the sum in one kernel of QuACK, which comes with vLLM."""

from importlib import import_module

from torch import Tensor

MODULE = "quack.rmsnorm"


def add_and_normalise(
    update: Tensor, residual: Tensor, weight: Tensor, epsilon: float, centred: bool
) -> tuple[Tensor, Tensor]:
    """Returns the normalised sum, and the sum."""
    rmsnorm = import_module(MODULE).rmsnorm
    normalised, total = rmsnorm(
        update, weight, residual=residual, eps=epsilon, prenorm=True, weight_offset=float(centred)
    )
    return normalised, total
