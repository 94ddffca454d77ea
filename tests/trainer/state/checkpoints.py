"""Compares Winnow's checkpoints with those of Megatron's own `fully_reshardable` code, which the first release used."""

import io
import tarfile
from functools import partial

import torch
from megatron.core import dist_checkpointing, parallel_state
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from rl_core.trainer.cpu import megatron_device
from rl_core.trainer.megatron import MegatronTrainer
from tests.builders import NO_KL, recipe, sample
from tests.random_models import random_model
from tests.running import ROOT

RELEASED = ROOT / "tests/store/formats/1-two-ranks-distributed-optimizer.tar.gz"
"""The first release wrote it at DP=2 in bfloat16: `model` before two updates, `trainer` and `weights` after them."""
KINDS = {
    "distributed-bfloat16": ("qwen3", True, "bfloat16"),
    "distributed-float32": ("qwen2", True, "float32"),
    "plain-bfloat16": ("qwen2", False, "bfloat16"),
    "plain-float32": ("llama", False, "float32"),
}
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def config_of(kind, *overrides, model=None):
    architecture, distributed, precision = KINDS[kind]
    optimizer = f"policy.megatron_cfg.optimizer={{lr: 1.0e-2, use_distributed_optimizer: {distributed}}}"
    settings = [NO_KL, optimizer, f"policy.precision={precision}", *overrides]
    return recipe(*settings, model=model or random_model(architecture))


def update(trainer):
    samples = [sample(float(row % 2), f"g{row // 2}", (row, 6, 7), (8 + row, 9, 200)) for row in range(8)]
    (planned,) = plan_updates(mask_batch(samples, recipe(NO_KL)), len(samples))
    trainer.forward_backward(planned)
    assert trainer.step().grad_norm > 0


def live_tensors(trainer):
    (adam,) = trainer.optimizer.adams
    masters = [parameter for group in adam.param_groups for parameter in group["params"]]
    moments = [tensor for master in masters for _, tensor in sorted(adam.state[master].items())]
    return [tensor.detach() for tensor in (*trainer.network.parameters(), *masters, *moments)]


def snapshot(trainer):
    return {"updates": trainer.optimizer.updates, "tensors": [tensor.clone() for tensor in live_tensors(trainer)]}


def spoil(trainer):
    for tensor in live_tensors(trainer):
        tensor.fill_(-7)


def megatron_state(trainer, loading):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"distrib_optim_sharding_type": "fully_reshardable", "dp_cp_group": group}
    state = {"model": trainer.network.sharded_state_dict(metadata=metadata)}
    trainer.optimizer.create_missing_moments()
    optimizer = trainer.optimizer.megatron.sharded_state_dict(state, is_loading=loading, metadata=metadata)
    return state | {"optimizer": optimizer}


@megatron_device()
def megatron_save(trainer, folder):
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(megatron_state(trainer, False) | {"updates": trainer.optimizer.updates}, str(folder))


@megatron_device()
def megatron_load(trainer, folder):
    state = dist_checkpointing.load(megatron_state(trainer, True), str(folder))
    trainer.network.load_state_dict(state["model"])
    trainer.optimizer.megatron.load_state_dict(state["optimizer"])
    trainer.optimizer.set_updates(state["updates"])


def loaded_both_ways(trainer, folder):
    """This rank's state after Winnow has loaded the folder, and after Megatron has."""
    states = []
    for load in (MegatronTrainer.load, megatron_load):
        spoil(trainer)
        load(trainer, folder)
        states.append(snapshot(trainer))
    return states


def assert_same_contents(ours, theirs):
    contents = []
    for folder in (ours, theirs):
        whole = io.BytesIO()
        dcp_to_torch_save(folder, whole)
        whole.seek(0)
        contents.append(torch.load(whole, weights_only=False))
    assert contents[0].keys() == contents[1].keys()
    for key, value in contents[1].items():
        if torch.is_tensor(value):
            assert_equal(contents[0][key], value)
        else:
            assert contents[0][key] == value
    assert (ours / "metadata.json").read_text() == (theirs / "metadata.json").read_text()


def unpack_released(folder):
    with tarfile.open(RELEASED) as files:
        files.extractall(folder, filter="data")
    return folder
