"""Checkpoints of four ranks, in every layout. Run as a module, this file is the group that its tests share."""

import errno
import os
import subprocess
import sys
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
from torch.distributed.checkpoint import FileSystemReader

from benchmarks.gpu_plan.checkpoint import NewTensors
from rl_core import RunFailed
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.state import checkpoint_files, checkpoint_snapshot
from tests.builders import trainer_spec
from tests.random_models import random_model
from tests.running import ROOT
from tests.trainer.state.checkpoints import (
    KINDS,
    assert_equal,
    assert_same_contents,
    config_of,
    loaded_both_ways,
    megatron_save,
    snapshot,
    spoil,
    unpack_released,
    update,
)

pytestmark = pytest.mark.verify

RANKS = 4
LAYOUTS = {"DP=4": (1, 1), "TP=2,DP=2": (2, 1), "PP=2,DP=2": (1, 2), "TP=2,PP=2": (2, 2)}
ROUTES = {
    "distributed-bfloat16": list(LAYOUTS),
    "distributed-float32": ["PP=2,DP=2", "TP=2,DP=2"],
    "plain-bfloat16": ["TP=2,DP=2", "PP=2,DP=2"],
    "plain-float32": ["DP=4", "TP=2,PP=2"],
}
STOPS = [(kind, layout) for kind, route in ROUTES.items() for layout in route]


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


@pytest.mark.parametrize(("kind", "layout"), STOPS)
def test_four_ranks_write_the_keys_and_values_that_megatron_does(ranks, kind, layout):
    assert seen_in(ranks / kind / layout)[0]["buckets"] > 1
    assert_same_contents(ranks / kind / layout / "ours", ranks / kind / layout / "theirs")


@pytest.mark.parametrize(("kind", "layout"), STOPS)
def test_four_ranks_copy_each_tensor_once_and_write_it_while_they_train(ranks, kind, layout):
    here = ranks / kind / layout
    assert_same_contents(here / "background", here / "ours")
    stored = FileSystemReader(here / "ours").read_metadata().state_dict_metadata.values()
    stored_bytes = sum(each.size.numel() * each.properties.dtype.itemsize for each in stored if hasattr(each, "size"))
    assert sum(seen["snapshot bytes"] for seen in seen_in(here)) == stored_bytes
    assert all("of the 0 GiB available" in seen["shortage"] for seen in seen_in(here))


@pytest.mark.parametrize(("kind", "layout"), STOPS)
def test_four_ranks_resume_bit_for_bit(ranks, kind, layout):
    for seen in seen_in(ranks / kind / layout):
        assert_equal(seen["resumed"], seen["unbroken"])


@pytest.mark.parametrize(("kind", "layout"), [(kind, layout) for kind, layout in STOPS if layout != ROUTES[kind][0]])
def test_each_rank_loads_from_another_layout_what_megatron_does(ranks, kind, layout):
    for seen in seen_in(ranks / kind / layout):
        expected = seen["theirs"][1]
        assert expected["updates"] == ROUTES[kind].index(layout)
        assert_equal([*seen["ours"], seen["theirs"][0]], [expected] * 3)


def test_a_two_rank_checkpoint_of_the_first_release_loads_on_four(ranks):
    for seen in seen_in(ranks):
        assert_equal(*seen["released"])


def test_all_ranks_wait_for_a_disk_that_is_slower_than_their_time_out(ranks):
    assert all(seen["waited to save"] and seen["waited to load"] for seen in seen_in(ranks))


def test_one_full_disk_is_reported_on_all_ranks_and_leaves_no_checkpoint(ranks):
    assert all(seen["error"].startswith("The disk is full") for seen in seen_in(ranks))
    assert not (ranks / "full/.metadata").exists()


if __name__ == "__main__":
    # Forked ranks share this process's imports, which take longer than the work.
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), RANKS, start_method="fork")
