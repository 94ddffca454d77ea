"""Passes only the changed entries of the weights through a network folder, for vLLM's `sparse_disk` engine."""

import asyncio
import json
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from rl_core.generator.protocol import Checksums
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.model.copies import served_model
from rl_core.model.files import TensorFolder
from rl_core.model.source import ModelSpec
from rl_core.trainer.protocol import Trainer
from rl_core.trainer.state.changes import INDICES, VALUES
from rl_core.weight_sync.transports import expected_checksums, make_weights_folder


class PatchTransport:
    """Keeps only the newest patch.

    A server that joins replays every patch from its first weights. So it gets a new series, in which the earlier
    patches are empty and the newest holds all changes since those weights. The other servers then start over too.
    """

    reads_trainer_gpus = True

    def __init__(self, trainer: Trainer, generator: VllmGenerator, model: ModelSpec, parent: Path) -> None:
        self.trainer = trainer
        self.generator = generator
        self.folder = make_weights_folder(parent)
        self._base = TensorFolder(served_model(model).folder)
        self._number = 0
        """It counts the syncs, because vLLM's numbers only go forward and a version may be sent twice."""
        self._series = self.folder / "series"
        self._checksums: Checksums | None = None

    def prepare(self, version: int) -> None:
        self._file_of(self._number).unlink(missing_ok=True)
        self._number += 1
        self._write_patch(from_base=self._number == 1)
        self._checksums = expected_checksums(self.trainer, self.generator)

    async def transfer(self, version: int) -> Checksums | None:
        if self._number > 1 and self.generator.has_newcomers:
            await asyncio.to_thread(self._begin_series)
        await self.generator.receive_updates({"patch_dir": str(self._series), "base_version": 0}, self._one_update())
        return self._checksums

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    async def _one_update(self) -> AsyncIterator[dict[str, int]]:
        yield {"version": self._number}

    def _begin_series(self) -> None:
        shutil.rmtree(self._series)
        self._series = self.folder / f"series-{self._number}"
        self._write_patch(from_base=True)
        for number in range(1, self._number):
            self._save({}, self._file_of(number))

    def _write_patch(self, *, from_base: bool) -> None:
        """Each pipeline stage writes its own changes, and this process joins them. No name is used twice."""
        stages = self._series / f"changes-{self._number}"
        self.trainer.publish_changes(stages, from_base=from_base)
        self._save(TensorFolder(stages), self._file_of(self._number))
        shutil.rmtree(stages, ignore_errors=True)

    def _save(self, changes: Mapping[str, Tensor], file: Path) -> None:
        """Writes vLLM's format, in which the tensors of each dtype are joined into a numbered group."""
        groups: dict[torch.dtype, int] = {}
        pieces = defaultdict(list)
        entries = []
        for name in (key.removesuffix(VALUES) for key in changes if key.endswith(VALUES)):
            values = changes[name + VALUES]
            group = groups.setdefault(values.dtype, len(groups))
            pieces[f"{group}.values"].append(values)
            pieces[f"{group}.indices"].append(changes[name + INDICES])
            entries.append({"name": name, "shape": self._base.shape_of(name), "group": group, "count": len(values)})
        tensors = {key: torch.cat(parts) for key, parts in pieces.items()}
        save_file(tensors, file, {"format": "sparse_disk/1", "patches": json.dumps(entries)})

    def _file_of(self, number: int) -> Path:
        return self._series / f"patch-{number:012}.safetensors"
