"""Opens a checkpoint that may be damaged, or somebody else's."""

import io
import mmap
import pickle
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from rl_core.errors import BadInput, describe

_CHECKPOINT = "torch.distributed.checkpoint"
_PLAIN_DATA = {
    f"{_CHECKPOINT}.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    },
    f"{_CHECKPOINT}.planner": {"SavePlan", "WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData"},
    f"{_CHECKPOINT}.filesystem": {"_StorageInfo", "_StoragePrefix"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}
_ZIP_DIRECTORY_BYTES = 2**12
"""Each stored piece is a zip archive of a few files, and ends in their list."""


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)


def read_metadata(folder: Path) -> Metadata:
    """Reads a checkpoint's index. It is a pickle, so it may name only the classes that describe tensors."""
    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise damaged(folder, f"its .metadata cannot be read ({describe(error)})") from None
    if not isinstance(metadata, Metadata):
        raise damaged(folder, "its .metadata is no index of tensors")
    return metadata


def check_intact(folder: Path) -> None:
    """Refuses a checkpoint with a file that is missing, cut short or overwritten. It reads no tensor's values."""
    pieces_by_file = defaultdict(list)
    for piece in read_metadata(folder).storage_data.values():
        pieces_by_file[piece.relative_path].append(piece)
    for name, pieces in pieces_by_file.items():
        try:
            with (folder / name).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                is_whole = all(_is_archive(content, piece.offset, piece.offset + piece.length) for piece in pieces)
        except (OSError, ValueError):
            is_whole = False
        if not is_whole:
            raise damaged(folder, f"{name} is missing, cut short or overwritten")


def _is_archive(content: mmap.mmap, start: int, end: int) -> bool:
    ending = content[max(start, end - _ZIP_DIRECTORY_BYTES) : end]
    return end <= len(content) and content[start : start + 2] == b"PK" and zipfile.is_zipfile(io.BytesIO(ending))


def damaged(folder: Path, cause: str) -> BadInput:
    return BadInput(f"The checkpoint {folder.parent} is damaged: {cause}. Move it away to use an earlier one.")
