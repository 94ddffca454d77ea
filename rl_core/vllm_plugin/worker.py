"""Winnow's part of a vLLM worker, for `--worker-extension-cls`: checksums on the device, and weights by IPC."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from rl_core.vllm_plugin import IPC_BACKEND
from rl_core.vllm_plugin.buckets import Description, Unpacker
from rl_core.vllm_plugin.fingerprints import Fingerprints
from rl_core.vllm_plugin.shared_buffer import Handle, open_buffer, place_of


class WinnowExtension:
    """vLLM makes this a base class of its worker."""

    def winnow_fingerprints(self: Any) -> dict[str, str]:
        """Returns a checksum of each parameter, under the key that vLLM's own checksums use."""
        prefix = self._weight_checksum_prefix()
        fingerprints = Fingerprints[str]()
        for name, parameter in self.get_model().named_parameters():
            fingerprints.add(prefix + name, parameter)
        return fingerprints.result()


@dataclass
class Offer:
    """What the trainer will send in every sync, and the handle of its buffer on each device."""

    tensors: list[Description]
    buffers: dict[str, Handle]


@dataclass
class Bucket:
    number: int


class IpcEngine(WeightTransferEngine):  # type: ignore[misc]
    """Loads weights from the buffer of the trainer's rank on the same device. vLLM's own IPC engine takes pickles."""

    init_info_cls = Offer
    update_info_cls = Bucket
    supports_draft_weight_update = False

    _offer: Offer
    _buffer: Tensor | None = None
    _unpacker: Unpacker
    _next_number: int

    def init_transfer_engine(self, init_info: Offer) -> None:
        place = place_of(self.device)
        if place not in init_info.buffers:
            raise ValueError(f"No rank of the trainer is on this worker's device, {place}.")
        self._offer = init_info
        self._buffer = open_buffer(init_info.buffers[place], self.device)

    def start_weight_update(self) -> None:
        self._unpacker = Unpacker(self._offer.tensors, self.device)
        self._next_number = 0
        start_reload(self.model)

    def receive_weights(self, update_info: Bucket) -> None:
        """vLLM waits for the device after this, so the trainer may fill the buffer again once the call returns."""
        if update_info.number != self._next_number:
            raise ValueError(f"Bucket {update_info.number} came in the place of bucket {self._next_number}.")
        self._next_number += 1
        assert self._buffer is not None
        if tensors := self._unpacker.take(self._buffer):
            self.model.load_weights(tensors)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self._buffer = None


WeightTransferEngineFactory.register_engine(IPC_BACKEND, IpcEngine)
