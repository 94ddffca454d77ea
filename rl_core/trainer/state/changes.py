"""Finds the entries of the weights that have changed since they were last sent."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rl_core.errors import RunFailed
from rl_core.model.copies import served_model
from rl_core.model.files import TensorFolder
from rl_core.trainer.state.weights import WeightMap

INDICES = ":indices"
VALUES = ":values"
_SAME_SIZE_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Changes:
    """The first rank of each stage keeps the stage's last sent weights in main memory."""

    def __init__(self, weights: WeightMap) -> None:
        self.weights = weights
        self._sent: dict[str, Tensor] = {}

    def export(self, *, from_base: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor's changed flat indices and their values. The base is what the servers started on."""
        base = TensorFolder(served_model(self.weights.model).folder) if from_base else None
        for name, tensor in self.weights.export_for_vllm():
            if base is not None:
                self._sent[name] = _base_bits(base, name, tensor)
            sent = self._sent[name]
            bits = _bits(tensor)
            indices = (bits != sent.to(bits.device)).nonzero().flatten()
            values = bits[indices].cpu()
            indices = indices.cpu()
            sent[indices] = values
            yield name + INDICES, indices.to(torch.int32 if len(bits) <= 2**31 else torch.int64)
            yield name + VALUES, values.view(tensor.dtype)


def _base_bits(base: TensorFolder, name: str, tensor: Tensor) -> Tensor:
    original = base[name] if name in base else None  # noqa: SIM401
    if original is None or (original.dtype, original.shape) != (tensor.dtype, tensor.shape):
        raise RunFailed(f"Patches need the checkpoint to hold {name} as it is sent: in {tensor.dtype}, by that name.")
    return _bits(original).clone()


def _bits(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(_SAME_SIZE_INTEGERS[tensor.itemsize])
