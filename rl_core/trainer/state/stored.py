"""Writes a checkpoint's weights as a Hugging Face model. It holds one weight at a time, whatever the model's size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_core.model.checkpoint import fetch_weights
from rl_core.model.files import write_tensors
from rl_core.model.source import describe_model
from rl_core.trainer.cpu import megatron_device
from rl_core.trainer.kernels.choice import Kernels
from rl_core.trainer.model import build_network
from rl_core.trainer.protocol import TrainerSpec
from rl_core.trainer.ranks.process_group import join_ranks, leave_ranks
from rl_core.trainer.state.adapters import Adapters
from rl_core.trainer.state.checkpoint import model_state, stored_tensors
from rl_core.trainer.state.checkpoint_files import StoredCheckpoint
from rl_core.trainer.state.checkpoint_pieces import weight_pieces
from rl_core.trainer.state.weights import Weight, WeightMap


class StoredWeights:
    """Publishes as a trainer would that had loaded the checkpoint. `spec` must describe one rank."""

    @megatron_device()
    def __init__(self, spec: TrainerSpec, checkpoint: Path) -> None:
        settings = spec.policy.megatron_cfg
        self.model = fetch_weights(describe_model(spec.policy))
        self.checkpoint = StoredCheckpoint(checkpoint)
        join_ranks(spec, torchrun=False)
        try:
            with torch.device("meta"):
                network = build_network(self.model, settings, torch.device("meta"), Kernels())
            network._apply(_without_memory)
            self.weights = WeightMap(network, self.model)
            self.adapters = Adapters(network, self.weights.weights, self.model, settings.peft)
            self._entries = {entry.data: entry for entry in stored_tensors(model_state(network, self.adapters))}
            for adapter in self.adapters.by_weight.values():
                for parameter in adapter.parameters():
                    self._read(parameter)
        except BaseException:
            self.close()
            raise

    @megatron_device()
    def publish(self, folder: Path, *, unrounded: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = (pair for weight in self.weights.weights for pair in self._export(weight, unrounded))
        write_tensors(tensors, folder, "model-00")

    def publish_untrained(self, folder: Path) -> None:
        write_tensors(self.weights.untrained(), folder, "model-untrained")

    @megatron_device()
    def publish_adapters(self, folder: Path) -> None:
        self.adapters.publish(folder)

    def close(self) -> None:
        leave_ranks()

    def _export(self, weight: Weight, unrounded: bool) -> Iterator[tuple[str, Tensor]]:
        storage = weight.tensor.untyped_storage()
        storage.resize_(weight.tensor.nbytes)
        if weight.tensor in self._entries:
            self._read(weight.tensor)
        else:  # The checkpoint has neither a frozen tower nor the weights under LoRA's adapters.
            self.weights.load_one(weight)
        yield from self.weights.export_one(weight, self.adapters.merged(weight, unrounded), keep_dtype=unrounded)
        storage.resize_(0)

    def _read(self, tensor: Any) -> None:
        self.checkpoint.fill(weight_pieces(self._entries[tensor]))


def _without_memory(tensor: Tensor) -> Tensor:
    """Returns a tensor of the same shape on the CPU, whose storage is empty until it is resized."""
    empty = torch.empty_like(tensor, device="cpu")
    empty.untyped_storage().resize_(0)
    return empty
