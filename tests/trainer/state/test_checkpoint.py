"""Checkpoints and snapshots of one rank."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from benchmarks.gpu_plan.checkpoint import NewTensors
from rl_core import BadInput
from rl_core.model.files import TensorFolder
from rl_core.trainer.state import checkpoint_files, checkpoint_snapshot
from rl_core.trainer.state.checkpoint_pieces import Piece, state_pieces
from tests.builders import local_trainer
from tests.trainer.gradients import published
from tests.trainer.state.checkpoints import (
    KINDS,
    assert_equal,
    assert_same_contents,
    config_of,
    live_tensors,
    loaded_both_ways,
    snapshot,
    unpack_released,
    update,
)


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
