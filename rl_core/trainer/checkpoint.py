"""Saves and loads one rank's part of the weights and the optimizer, as a Megatron distributed checkpoint."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

if TYPE_CHECKING:
    from rl_core.trainer.optimizer import Optimizer


def save_checkpoint(network: Any, optimizer: "Optimizer", folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    state = _sharded_state(network, optimizer, loading=False)
    dist_checkpointing.save(state | {"updates": optimizer.updates}, str(folder))


def load_checkpoint(network: Any, optimizer: "Optimizer", folder: Path, *, weights_only: bool) -> None:
    wanted = _sharded_state(network, None if weights_only else optimizer, loading=True)
    state = dist_checkpointing.load(wanted, str(folder))
    network.load_state_dict(state["model"])
    if weights_only:
        optimizer.megatron.reload_model_params()
    else:
        optimizer.load_state(state["optimizer"], state["updates"])


def _sharded_state(network: Any, optimizer: "Optimizer | None", *, loading: bool) -> dict[str, Any]:
    metadata = {
        "distrib_optim_sharding_type": "fully_reshardable",
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    state = {"model": network.sharded_state_dict(metadata=metadata)}
    if optimizer is None:
        return state
    return state | {"optimizer": optimizer.sharded_state(state, metadata, loading=loading)}
