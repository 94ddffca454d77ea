"""Saves and loads one rank's part of the weights and the optimizer, as a Megatron distributed checkpoint.

The keys and shapes are those of Megatron's `fully_reshardable` format. Megatron's own code for it gathers the whole
optimizer in every rank's main memory. Here a rank writes from its own tensors, and reads into them.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject, is_main_replica
from megatron.core.dist_checkpointing.state_dict_utils import save_preprocess
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from rl_core.model.families.family import TOWER_MODULE
from rl_core.trainer.optimizer import Optimizer
from rl_core.trainer.ranks.process_group import COLLECTIVE_TIMEOUT
from rl_core.trainer.state.adapters import Adapters
from rl_core.trainer.state.checkpoint_files import Contents, StoredCheckpoint, write_contents
from rl_core.trainer.state.checkpoint_pieces import Piece, state_pieces, weight_pieces
from rl_core.trainer.state.checkpoint_snapshot import Snapshot

_COMMON_KEY = ShardedObject("common_state", None, (1,), (0,)).unique_key
_disk_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def save_checkpoint(network: Any, adapters: Adapters, optimizer: Optimizer, folder: Path) -> None:
    """Writes this rank's part, and returns when the checkpoint is complete."""
    write_contents(folder, _contents(network, adapters, optimizer), _disk_group())


def take_snapshot(network: Any, adapters: Adapters, optimizer: Optimizer, snapshot: Snapshot) -> str | None:
    """Copies this rank's part into `snapshot`. If a host lacks the memory, no rank does, and all return the reason."""
    return snapshot.take(_contents(network, adapters, optimizer), _disk_group())


def _contents(network: Any, adapters: Adapters, optimizer: Optimizer) -> Contents:
    optimizer.create_missing_moments()
    model = model_state(network, adapters)
    pieces: list[Piece] = []
    for sharded in stored_tensors(model):
        # The last number is the data-parallel rank. The others mark copies, such as that of a tied embedding.
        if is_main_replica(sharded.replica_id[:-1]):
            pieces += _pieces(sharded, optimizer)
    objects = {
        entry.unique_key: entry.data
        for entry in model.values()
        if isinstance(entry, ShardedObject) and is_main_replica(entry.replica_id)
    }
    if dist.get_rank() == 0:
        objects[_COMMON_KEY] = _common_state(model, optimizer, adapters)
    return Contents.of(pieces, objects)


def load_checkpoint(
    network: Any, adapters: Adapters, optimizer: Optimizer, folder: Path, *, weights_only: bool
) -> None:
    """Reads this rank's part, whatever layout wrote it, and returns when every rank has done so."""
    group = _disk_group()
    stored = StoredCheckpoint(folder)
    tensors = stored_tensors(model_state(network, adapters))
    if weights_only:
        stored.fill(piece for sharded in tensors for piece in weight_pieces(sharded))
        optimizer.megatron.reload_model_params()
    else:
        optimizer.create_missing_moments()
        stored.fill(piece for sharded in tensors for piece in _pieces(sharded, optimizer))
        optimizer.set_updates(stored.read_object(_COMMON_KEY)["updates"])
    dist.barrier(group)


def _disk_group() -> Any:
    """Returns the gloo group in which ranks wait for each other's disks. Other groups would time out."""
    world = dist.group.WORLD
    if world not in _disk_groups:
        _disk_groups[world] = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    return _disk_groups[world]


def _metadata() -> dict[str, Any]:
    return {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}


def model_state(network: Any, adapters: Adapters) -> dict[str, Any]:
    """Returns what a checkpoint keeps of the network: its adapters if it has any, or else all but a frozen tower."""
    if adapters.peft.enabled:
        return adapters.sharded_state()
    state = network.sharded_state_dict(metadata=_metadata())
    is_in_tower = {name: name.startswith(f"{TOWER_MODULE}.") for name in state}
    return {name: entry for name, entry in state.items() if not is_in_tower[name] or entry.data.requires_grad}


def stored_tensors(model: dict[str, Any]) -> list[Any]:
    """Leaves out the layers' extra state, which is empty in Megatron's local layers."""
    return [entry for entry in model.values() if not isinstance(entry, ShardedObject)]


def _pieces(sharded: Any, optimizer: Optimizer) -> Iterator[Piece]:
    """Yields the pieces of a weight, and of the part of its optimizer state that this rank has."""
    weight = weight_pieces(sharded)
    yield from weight
    start, state = optimizer.state_of(sharded.data)
    for name, tensor in state.items():
        yield from state_pieces(weight, f"optimizer.state.{name}", tensor, start)


def _common_state(model: dict[str, Any], optimizer: Optimizer, adapters: Adapters) -> Any:
    """Returns what is not sharded. Loading needs only `updates`. Megatron's own loader needs the optimizer's settings.

    That loader can read neither adapters nor divided experts, so with those the settings are left out.
    """
    state: dict[str, Any] = {"updates": optimizer.updates}
    first, *others = optimizer.megatron.chained_optimizers
    if others or adapters.peft.enabled or optimizer.is_on_host:
        return state
    if isinstance(first, DistributedOptimizer):
        settings = optimizer.megatron.state_dict() | {"param_state_sharding_type": "fully_reshardable"}
    else:
        settings = optimizer.megatron.sharded_state_dict({"model": model}, metadata=_metadata())
    _, common = save_preprocess(state | {"optimizer": settings}, validate_access_integrity=False)
    return common
