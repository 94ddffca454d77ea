"""Sends this rank's weights straight to the generator's processes."""

from typing import Any

from rl_core.model.source import ModelSpec
from rl_core.trainer.protocol import Broadcast


class Broadcaster:
    def __init__(self, network: Any, model: ModelSpec) -> None:
        self.network = network
        self.model = model

    def send(self, request: Broadcast) -> dict[str, str]:
        raise NotImplementedError

    def close(self) -> None:
        pass
