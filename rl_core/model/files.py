"""Reads and writes a model's tensors as a folder of safetensors files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rl_core.errors import BadInput
from rl_core.model.source import read_settings

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_SHARD_BYTES = 2**31


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that transformers would read: the single file if there is one, or else the index's."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        return sorted(folder.glob("*.safetensors"))
    weight_map = read_settings(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise BadInput(f"{folder / INDEX_FILE} has no weight_map. Download the model again.")
    return [folder / name for name in sorted(set(weight_map.values()))]


class TensorFolder(Mapping[str, Tensor]):
    """The tensors of a folder, by name. Each is loaded only when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._handles: dict[Path, Any] = {path: safe_open(path, "pt") for path in weight_files(folder)}
        except (SafetensorError, OSError) as error:
            raise BadInput(f"{folder} has a weights file that cannot be read ({error}). Download it again.") from None
        self.files = {name: path for path, handle in self._handles.items() for name in handle.offset_keys()}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.files:
            raise BadInput(f"The weights in {self.folder} lack the tensor {name}.")
        tensor: Tensor = self._handles[self.files[name]].get_tensor(name)
        return tensor

    def shape_of(self, name: str) -> list[int]:
        return list(self._handles[self.files[name]].get_slice(name).get_shape())

    def is_float32(self, name: str) -> bool:
        return bool(self._handles[self.files[name]].get_slice(name).get_dtype() == "F32")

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


def write_index(folder: Path) -> None:
    """Writes the index that says which file has each tensor."""
    files = TensorFolder(folder).files
    size = sum(path.stat().st_size for path in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": {name: path.name for name, path in files.items()}}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=1))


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
