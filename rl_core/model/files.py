"""Reads and writes a model's tensors as a folder of safetensors files."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rl_core.errors import BadInput
from rl_core.model.source import ModelSpec, weight_files

_SHARD_BYTES = 2**31


class TensorFolder(Mapping[str, Tensor]):
    """The tensors of a folder, by name. Each is loaded only when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._handles: dict[Path, Any] = {path: safe_open(path, "pt") for path in weight_files(folder)}
        except (SafetensorError, OSError) as error:
            raise BadInput(f"{folder} has a weights file that cannot be read: {error}") from None
        self.files = {name: path for path, handle in self._handles.items() for name in handle.offset_keys()}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.files:
            raise BadInput(f"The weights in {self.folder} lack the tensor {name}.")
        tensor: Tensor = self._handles[self.files[name]].get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def write_tensors(tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str) -> None:
    """Writes the tensors as numbered files. Only one file's tensors are in memory at a time."""
    for number, shard in enumerate(_shards(tensors)):
        save_file(shard, folder / f"{stem}-{number:03}.safetensors", {"format": "pt"})


def write_description(model: ModelSpec, folder: Path) -> None:
    """Adds what makes a folder of tensors a model that transformers and vLLM can load."""
    files = TensorFolder(folder).files
    size = sum(path.stat().st_size for path in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": {name: path.name for name, path in files.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.save_pretrained(folder)
    model.generation_config().to_json_file(folder / "generation_config.json")


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        shard[name] = tensor.to("cpu", copy=True)  # safetensors refuses several views of one buffer.
        size += tensor.nbytes
        if size > _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
    if shard:
        yield shard
