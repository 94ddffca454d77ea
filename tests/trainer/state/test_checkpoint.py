"""Winnow's checkpoints against those of Megatron's own `fully_reshardable` code, which the first release used.

Run as a module, this file is the group of four ranks that the slow tests share.
"""

import errno
import io
import itertools
import math
import os
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from benchmarks.gpu_plan.checkpoint import NewTensors
from rl_core import BadInput, RunFailed
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from rl_core.model.files import TensorFolder
from rl_core.trainer.cpu import megatron_device
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.state import checkpoint_files, checkpoint_snapshot
from rl_core.trainer.state.checkpoint_pieces import Piece, state_pieces
from tests.builders import NO_KL, local_trainer, recipe, sample, trainer_spec
from tests.random_models import random_model
from tests.running import ROOT
from tests.trainer.gradients import published

RELEASED = ROOT / "tests/store/formats/1-two-ranks-distributed-optimizer.tar.gz"
"""The first release wrote it at DP=2 in bfloat16: `model` before two updates, `trainer` and `weights` after them."""
RANKS = 4
LAYOUTS = {"DP=4": (1, 1), "TP=2,DP=2": (2, 1), "PP=2,DP=2": (1, 2), "TP=2,PP=2": (2, 2)}
KINDS = {
    "distributed-bfloat16": ("qwen3", True, "bfloat16"),
    "distributed-float32": ("qwen2", True, "float32"),
    "plain-bfloat16": ("qwen2", False, "bfloat16"),
    "plain-float32": ("llama", False, "float32"),
}
ROUTES = {
    "distributed-bfloat16": list(LAYOUTS),
    "distributed-float32": ["PP=2,DP=2", "TP=2,DP=2"],
    "plain-bfloat16": ["TP=2,DP=2", "PP=2,DP=2"],
    "plain-float32": ["DP=4", "TP=2,PP=2"],
}
STOPS = [(kind, layout) for kind, route in ROUTES.items() for layout in route]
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


@pytest.mark.parametrize("shape", [(5,), (3, 4), (2, 3, 2), (1, 4, 1)])
def test_every_flat_range_of_a_fused_weight_lands_on_its_own_elements(shape):
    """The rank has the second and the fourth quarter of the whole tensor, as of a SwiGLU weight at TP=2."""
    whole = torch.arange(4 * math.prod(shape)).view(4 * shape[0], *shape[1:])
    offsets = {quarter: (quarter * shape[0], *[0] * len(shape[1:])) for quarter in (1, 3)}
    weight = [Piece("w", tuple(whole.shape), offset, whole.chunk(4)[quarter]) for quarter, offset in offsets.items()]
    flat = torch.cat([piece.data.flatten() for piece in weight])
    for start, stop in itertools.combinations(range(len(flat) + 1), 2):
        pieces = list(state_pieces(weight, "state", flat[start:stop], start))
        assert len(pieces) <= 2 * (2 * len(shape) - 1)
        small = [part for piece in pieces for part in piece.split(5 * flat.element_size())]
        assert torch.cat([part.data.flatten() for part in small]).equal(flat[start:stop])
        for part in small:
            place = tuple(slice(at, at + size) for at, size in zip(part.offset, part.data.shape, strict=True))
            assert part.key == "state.w" and part.data.numel() <= 5 and whole[place].equal(part.data)


def test_a_two_rank_checkpoint_of_the_first_release_loads_on_one(tmp_path):
    released = unpack_released(tmp_path)
    weights = dict(TensorFolder(released / "weights").items())
    with local_trainer(config_of("distributed-bfloat16", model=released / "model")) as trainer:
        assert not any(tensor.equal(weights[name]) for name, tensor in published(trainer).items())
        trainer.load(released / "trainer")
        assert trainer.optimizer.updates == 2
        assert_equal(published(trainer), weights)
        assert_equal(*loaded_both_ways(trainer, released / "trainer"))


def test_weights_load_alone_into_another_optimizer_and_become_its_master_weights(tmp_path):
    released = unpack_released(tmp_path)
    with local_trainer(config_of("plain-bfloat16", model=released / "model")) as trainer:
        trainer.load(released / "trainer", weights_only=True)
        assert_equal(published(trainer), dict(TensorFolder(released / "weights").items()))
        assert all(weight.main_param.equal(weight.float()) for weight in trainer.network.parameters())
        assert trainer.optimizer.updates == 0
        with pytest.raises(BadInput, match=r"it has no optimizer\.state\.fp32_param\."):
            trainer.load(released / "trainer")


def test_a_checkpoint_of_another_shape_is_refused_before_anything_is_overwritten(tmp_path):
    with local_trainer(config_of("distributed-bfloat16")) as trainer:
        before = published(trainer)
        with pytest.raises(BadInput, match=r"word_embeddings\.weight has the shape \(256, 32\), not \(\d+, 64\)"):
            trainer.load(unpack_released(tmp_path) / "trainer")
        assert_equal(published(trainer), before)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_from_before_the_first_update_resumes_with_the_recipes_learning_rate(tmp_path, kind):
    faster = config_of(kind, "policy.megatron_cfg.optimizer.lr=0.03")
    with local_trainer(config_of(kind)) as trainer:
        trainer.save(tmp_path)
    with local_trainer(faster) as trainer:
        update(trainer)
        expected = snapshot(trainer)
        trainer.load(tmp_path)
        update(trainer)
        assert_equal(snapshot(trainer), expected)


def test_saving_holds_one_file_in_memory_and_loading_two_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "PIECE_BYTES", 8_000)
    monkeypatch.setattr(checkpoint_files, "FILE_BYTES", 32_000)
    with local_trainer(config_of("distributed-bfloat16")) as trainer:
        update(trainer)
        with NewTensors() as saving:
            trainer.save(tmp_path)
        with NewTensors() as loading:
            trainer.load(tmp_path)
        assert sum(tensor.nbytes for tensor in live_tensors(trainer)) > 50 * 32_000
    assert 0 < saving.peak <= 32_000 and 0 < loading.peak <= 2 * 8_000


@pytest.mark.parametrize("kind", ["distributed-bfloat16", "plain-float32"])
def test_neither_an_update_nor_an_offload_changes_a_snapshot(tmp_path, kind):
    with local_trainer(config_of(kind)) as trainer, ThreadPoolExecutor() as threads:
        update(trainer)
        trainer.save(tmp_path / "at once")
        assert trainer.snapshot() is None
        update(trainer)
        trainer.offload()
        threads.submit(trainer.save_snapshot, tmp_path / "later").result()
    assert_same_contents(tmp_path / "later", tmp_path / "at once")


def test_a_snapshot_is_one_copy_that_lasts_until_it_is_written(tmp_path):
    (tmp_path / "a file").touch()
    with local_trainer(config_of("distributed-bfloat16")) as trainer:
        update(trainer)
        with NewTensors() as copies:
            trainer.snapshot()
        assert sum(copies._sizes.values()) == 14 * sum(weight.numel() for weight in trainer.network.parameters())
        with pytest.raises(OSError):
            trainer.save_snapshot(tmp_path / "a file/checkpoint")
        trainer.save_snapshot(tmp_path / "checkpoint")
        assert not copies._sizes


def test_the_snapshots_of_one_host_must_fit_together():
    need = partial(checkpoint_snapshot.Need, needed=3 * 2**30, available=10 * 2**30)
    assert checkpoint_snapshot.shortage([need("a"), need("b")]) is None
    reason = checkpoint_snapshot.shortage([need("a"), need("b"), need("b")])
    assert reason == "a snapshot needs 6 GiB on b, which is over 50% of the 10 GiB available there"


@contextmanager
def on_rank(config, layout, store):
    """This process's trainer, with its gradients in several buckets."""
    tensor, pipeline = LAYOUTS[layout]
    sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    config = config(*(f"policy.megatron_cfg.{name}={size}" for name, size in sizes.items()))

    def join(*_, real=dist.init_process_group, **__):
        real("gloo", init_method=f"file://{store}", rank=int(os.environ["RANK"]), world_size=RANKS)

    with patch.object(dist, "init_process_group", join), patch("rl_core.trainer.megatron.BUCKET_PARAMETERS", 10_000):
        trainer = MegatronTrainer(trainer_spec(config), torchrun=True)
    with closing(trainer):
        yield trainer
        dist.barrier()


def pass_through_the_layouts(kind, folder):
    """Each layout loads the checkpoint of the one before it, trains, and saves in both ways."""
    config = partial(config_of, kind, model=folder / f"model-{kind}")
    previous = None
    for number, layout in enumerate(ROUTES[kind]):
        here = folder / kind / layout
        with on_rank(config, layout, folder / f"store-{kind}-{number}") as trainer:
            seen = {"buckets": len(trainer.ddp.buffers[0].buckets)}
            if previous:
                seen["ours"] = loaded_both_ways(trainer, previous / "ours")
                seen["theirs"] = loaded_both_ways(trainer, previous / "theirs")
            update(trainer)
            trainer.save(here / "ours")
            megatron_save(trainer, here / "theirs")
            with patch.object(checkpoint_snapshot, "available_bytes", lambda: 2**40 * (dist.get_rank() != 1)):
                seen["shortage"] = trainer.snapshot()
            with NewTensors() as copies:
                trainer.snapshot()
            seen["snapshot bytes"] = sum(copies._sizes.values())
            with ThreadPoolExecutor() as threads:
                writing = threads.submit(trainer.save_snapshot, here / "background")
                update(trainer)
                writing.result()
            seen["unbroken"] = snapshot(trainer)
            spoil(trainer)
            trainer.load(here / "ours")
            update(trainer)
            seen["resumed"] = snapshot(trainer)
            torch.save(seen, here / f"{dist.get_rank()}.pt")
        previous = here


def meet_bad_disks(trainer, folder):
    """Rank 1's disk takes three times the time-out of every group so far. Then it is full."""
    seen = {}
    groups = list(dist.distributed_c10d._world.pg_map)

    def on_rank_1(owner, name, before):
        real = getattr(owner, name)

        def replacement(*arguments):
            if dist.get_rank() == 1:
                before()
            return real(*arguments)

        return patch.object(owner, name, replacement)

    def delay(marker):
        if not marker.exists():
            time.sleep(3)
            marker.touch()

    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    dist.barrier()
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    with on_rank_1(os, "fsync", partial(delay, folder / "written")):
        trainer.save(folder / "slow")
    seen["waited to save"] = (folder / "written").exists()
    with on_rank_1(FileSystemReader, "read_data", partial(delay, folder / "read")):
        trainer.load(folder / "slow")
    seen["waited to load"] = (folder / "read").exists()
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(timedelta(minutes=10), group)
    with on_rank_1(os, "fsync", fail), pytest.raises(RunFailed) as raised:
        trainer.save(folder / "full")
    return seen | {"error": str(raised.value)}


def run_rank(rank, folder):
    os.environ["RANK"] = str(rank)
    checkpoint_files.PIECE_BYTES = 10_000
    checkpoint_files.FILE_BYTES = 100_000
    for kind in KINDS:
        pass_through_the_layouts(kind, folder)
    config = partial(config_of, "distributed-bfloat16", model=folder / "released/model")
    with on_rank(config, "TP=2,DP=2", folder / "store-disks") as trainer:
        seen = meet_bad_disks(trainer, folder)
        seen["released"] = loaded_both_ways(trainer, folder / "released/trainer")
    torch.save(seen, folder / f"{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The folder in which the ranks have left their checkpoints and what they saw."""
    folder = tmp_path_factory.mktemp("ranks")
    unpack_released(folder / "released")
    for kind, (architecture, _, _) in KINDS.items():
        (folder / f"model-{kind}").symlink_to(random_model(architecture))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", __name__, folder], cwd=ROOT, env=environment, check=True)
    return folder


def seen_in(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.verify
@pytest.mark.parametrize(("kind", "layout"), STOPS)
def test_four_ranks_write_the_keys_and_values_that_megatron_does(ranks, kind, layout):
    assert seen_in(ranks / kind / layout)[0]["buckets"] > 1
    assert_same_contents(ranks / kind / layout / "ours", ranks / kind / layout / "theirs")


@pytest.mark.verify
@pytest.mark.parametrize(("kind", "layout"), STOPS)
def test_four_ranks_copy_each_tensor_once_and_write_it_while_they_train(ranks, kind, layout):
    here = ranks / kind / layout
    assert_same_contents(here / "background", here / "ours")
    stored = FileSystemReader(here / "ours").read_metadata().state_dict_metadata.values()
    stored_bytes = sum(each.size.numel() * each.properties.dtype.itemsize for each in stored if hasattr(each, "size"))
    assert sum(seen["snapshot bytes"] for seen in seen_in(here)) == stored_bytes
    assert all("of the 0 GiB available" in seen["shortage"] for seen in seen_in(here))


@pytest.mark.verify
@pytest.mark.parametrize(("kind", "layout"), STOPS)
def test_four_ranks_resume_bit_for_bit(ranks, kind, layout):
    for seen in seen_in(ranks / kind / layout):
        assert_equal(seen["resumed"], seen["unbroken"])


@pytest.mark.verify
@pytest.mark.parametrize(("kind", "layout"), [(kind, layout) for kind, layout in STOPS if layout != ROUTES[kind][0]])
def test_each_rank_loads_from_another_layout_what_megatron_does(ranks, kind, layout):
    for seen in seen_in(ranks / kind / layout):
        expected = seen["theirs"][1]
        assert expected["updates"] == ROUTES[kind].index(layout)
        assert_equal([*seen["ours"], seen["theirs"][0]], [expected] * 3)


@pytest.mark.verify
def test_a_two_rank_checkpoint_of_the_first_release_loads_on_four(ranks):
    for seen in seen_in(ranks):
        assert_equal(*seen["released"])


@pytest.mark.verify
def test_all_ranks_wait_for_a_disk_that_is_slower_than_their_time_out(ranks):
    assert all(seen["waited to save"] and seen["waited to load"] for seen in seen_in(ranks))


@pytest.mark.verify
def test_one_full_disk_is_reported_on_all_ranks_and_leaves_no_checkpoint(ranks):
    assert all(seen["error"].startswith("The disk is full") for seen in seen_in(ranks))
    assert not (ranks / "full/.metadata").exists()


if __name__ == "__main__":
    # Forked ranks share this process's imports, which take longer than the work.
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), RANKS, start_method="fork")
