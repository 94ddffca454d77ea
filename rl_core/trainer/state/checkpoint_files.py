"""Writes and reads pieces of tensors in the file format of PyTorch's and Megatron's distributed checkpoints."""

import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from torch import Size, Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint._dedup_save_plans import dedup_save_plans
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    ReadItem,
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from rl_core.errors import BadInput
from rl_core.system.files import reporting_full_disk
from rl_core.trainer.state.checkpoint_checks import read_metadata
from rl_core.trainer.state.checkpoint_pieces import Piece

PIECE_BYTES = 64 * 2**20
"""The size of the largest stored piece. PyTorch reads a piece whole, however little of it a rank needs."""
FILE_BYTES = 256 * 2**20
"""The most tensor data in one file. PyTorch keeps a file's tensors in main memory until it closes the file."""


@dataclass(frozen=True)
class Contents:
    """What one rank offers to a checkpoint, in the form in which it is stored."""

    pieces: list[Piece]
    objects: dict[str, bytes]

    @classmethod
    def of(cls, pieces: Iterable[Piece], objects: Mapping[str, Any]) -> Self:
        """The objects are copied. The pieces are still views of the rank's tensors."""
        small_pieces = [part for piece in pieces for part in piece.split(PIECE_BYTES)]
        return cls(small_pieces, {key: _serialized(value) for key, value in objects.items()})


def without_duplicates(contents: Contents, group: ProcessGroup) -> Contents:
    """Gives each piece that several ranks in `group` offer to one of them, and returns what this rank keeps."""
    planner = _SavePlanner(contents)
    offers: list[Any] | None = [None] * group.size() if group.rank() == 0 else None
    dist.gather_object(planner.create_local_plan(), offers, dst=0, group=group)
    own: list[Any] = [None]
    dist.scatter_object_list(own, dedup_save_plans(offers) if offers else None, src=0, group=group)
    kept = {item.index for item in own[0].items}
    return replace(contents, pieces=[piece for index, piece in planner.pieces.items() if index in kept])


def write_contents(folder: Path, contents: Contents, group: ProcessGroup) -> None:
    """Writes the contents of all ranks in `group`. What several ranks offer is written by one of them.

    If one rank fails, all raise its error.
    """
    # Without copying ahead, the writer pins no memory. PyTorch would keep pinned memory for the rest of the run.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    try:
        save({}, storage_writer=writer, planner=_SavePlanner(contents), process_group=group)
    except CheckpointException as failure:  # It is no `Exception`, and it hides whether the cause was an I/O error.
        cause, _ = failure.failures[min(failure.failures)]
        raise cause from None


class StoredCheckpoint:
    """Reads from a checkpoint, without any other rank."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._reader = FileSystemReader(folder)
        self._metadata = read_metadata(folder)
        self._reader.set_up_storage_reader(self._metadata, is_coordinator=False)

    def fill(self, pieces: Iterable[Piece]) -> None:
        """Overwrites the data of each piece, one stored piece at a time."""
        planner = _LoadPlanner()
        items = []
        for piece in pieces:
            planner.targets[_index(piece)] = piece.data
            items += create_read_items_for_chunk_list(piece.key, self._find(piece), [_chunk(piece)])
        self._reader.read_data(LoadPlan(items), planner).wait()

    def read_object(self, key: str) -> Any:
        planner = _LoadPlanner()
        index = MetadataIndex(key)
        unused = Size([0])
        item = ReadItem(LoadItemType.BYTE_IO, index, unused, index, unused, unused)
        self._reader.read_data(LoadPlan([item]), planner).wait()
        return planner.objects[key]

    def _find(self, piece: Piece) -> TensorStorageMetadata:
        stored = self._metadata.state_dict_metadata.get(piece.key)
        if not isinstance(stored, TensorStorageMetadata):
            raise BadInput(f"{self.folder} is of another model, precision or optimizer: it has no {piece.key}.")
        if stored.size != piece.whole_shape:
            shapes = f"{tuple(stored.size)}, not {piece.whole_shape}"
            raise BadInput(f"{self.folder} is of another model: its {piece.key} has the shape {shapes}.")
        return stored


class _SavePlanner(DefaultSavePlanner):
    """Offers this rank's pieces. The base class drops duplicates, and checks that the rest tile each tensor."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.pieces = {_index(piece): piece for piece in contents.pieces}
        self.objects = contents.objects

    def create_local_plan(self) -> SavePlan:
        items = [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in self.objects]
        for index, piece in self.pieces.items():
            data = TensorWriteData(_chunk(piece), TensorProperties(piece.data.dtype), Size(piece.whole_shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        if write_item.type != WriteItemType.BYTE_IO:
            return self.pieces[write_item.index].data
        return io.BytesIO(self.objects[write_item.index.fqn])


class _LoadPlanner(DefaultLoadPlanner):
    def __init__(self) -> None:
        super().__init__()
        self.targets: dict[MetadataIndex, Tensor] = {}
        self.objects: dict[str, Any] = {}

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.targets[index]

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        (self.objects[read_item.dest_index.fqn],) = torch.load(value, map_location="cpu", weights_only=True)


class _Writer(FileSystemWriter):
    """Spreads a rank's pieces over files of bounded size, and adds the file by which Megatron knows a checkpoint."""

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        for number, items in enumerate(_group_into_files(plan.items)):
            name = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number}_")
            with reporting_full_disk(Path(self.path)):  # Only here does torch's error still have its cause.
                results += super().write_data(replace(plan, items=items, storage_data=name), planner).wait()
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        super().finish(metadata, results)
        save_config(CheckpointingConfig("torch_dist"), str(self.path))


def _group_into_files(items: Iterable[WriteItem]) -> Iterator[list[WriteItem]]:
    file: list[WriteItem] = []
    total = 0
    for item in items:
        data = item.tensor_data
        size = data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0
        if total + size > FILE_BYTES:
            yield file
            file = []
            total = 0
        file.append(item)
        total += size
    yield file


def _serialized(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save([value], stream)  # Megatron stores each object in a list.
    return stream.getvalue()


def _index(piece: Piece) -> MetadataIndex:
    return MetadataIndex(piece.key, piece.offset)


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(Size(piece.offset), piece.data.shape)
