"""Real ranks, started by torchrun."""

import pickle
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import combinations
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import numpy as np
import psutil
import pytest
import torch

from rl_core import RunFailed
from rl_core.algorithm.updates import Tokens
from rl_core.cluster.children import ProcessMonitor
from rl_core.cluster.jobs import Jobs
from rl_core.run.plan import plan_run
from rl_core.run.starting import start_trainer
from rl_core.samples.arrays import ROUTED_EXPERTS
from rl_core.trainer.packing import plan_packs
from rl_core.trainer.ranks import wire
from tasks import training
from tests.builders import local_trainer, random_samples
from tests.running import alive, logged, named_run, rows
from tests.trainer.gradients import assert_same, config_for, on_one_rank, published, through

pytestmark = pytest.mark.slow

MEGATRON = "policy.megatron_cfg"
SMALL_PACKS = "policy.sequence_packing.train_mb_tokens=40"
KL = "loss_fn.reference_policy_kl_penalty=0.1"
LAYOUTS = {
    "DP=2": (f"{MEGATRON}.optimizer.use_distributed_optimizer=true",),
    "TP=2": (f"{MEGATRON}.tensor_model_parallel_size=2", f"{MEGATRON}.activation_checkpointing=true"),
    "PP=2": (f"{MEGATRON}.pipeline_model_parallel_size=2",),
}


@contextmanager
def on_ranks(config, folder):
    plan = plan_run(config)
    with closing(ProcessMonitor()) as monitor:
        jobs = Jobs(folder / "exchange", folder / "logs", config.cluster, monitor)
        with closing(start_trainer(config, plan.layout, jobs, total_updates=10)) as trainer:
            yield trainer


def batches():
    """A whole batch; one with all but one group masked; and one with a single row, which leaves a rank idle."""
    samples = random_samples()
    kept = {"whole": range(12), "one group": range(4), "one row": [1]}
    return [[replace(s, flagged=n not in rows) for n, s in enumerate(samples)] for rows in kept.values()]


@pytest.mark.parametrize(("layout", "architecture"), list(zip(LAYOUTS, ["llama", "qwen2", "qwen3"], strict=True)))
def test_two_ranks_give_one_ranks_loss_and_gradient_and_their_checkpoint_resumes_on_one(tmp_path, layout, architecture):
    distributed = [setting for setting in LAYOUTS[layout] if "optimizer" in setting]
    shared = (SMALL_PACKS, KL, f"{MEGATRON}.optimizer={{lr: 1.0e-3, adam_eps: 1.0e-3}}")
    alone = config_for(*shared, *distributed, architecture=architecture)
    config = config_for(*shared, *LAYOUTS[layout], "cluster.gpus_per_node=2", architecture=architecture)
    with on_ranks(config, tmp_path) as trainer:
        for samples in batches():
            assert_same(through(trainer, samples, config), on_one_rank(samples, alone))
        trainer.step()
        trainer.save(tmp_path / "checkpoint")
        trainer.offload()
        trainer.restore()
        through(trainer, random_samples(1), config)
        step, expected = trainer.step(), published(trainer)
    with local_trainer(alone) as trainer:
        trainer.load(tmp_path / "checkpoint")
        through(trainer, random_samples(1), alone)
        assert trainer.step().grad_norm == pytest.approx(step.grad_norm, rel=1e-5)
        torch.testing.assert_close(published(trainer), expected, rtol=0, atol=1e-6)


def test_those_batches_give_the_ranks_unequal_numbers_of_packs():
    packing = config_for(SMALL_PACKS).policy.sequence_packing
    trained = [{n: Tokens.of(s) for n, s in enumerate(samples) if not s.flagged} for samples in batches()]
    counts = [sorted(map(len, plan_packs(sequences, packing, 2, 64))) for sequences in trained]
    assert counts[0][0] < counts[0][1] and counts[2] == [0, 1]


def test_two_stages_replay_routes_from_files_whose_names_never_repeat(tmp_path, monkeypatch):
    names = []

    def record(real):
        return lambda path, *batch: names.append(path.name) or real(path, *batch)

    for function in ("write_sequences", "write_update", "read_logprobs"):
        monkeypatch.setattr(wire, function, record(getattr(wire, function)))
    random = np.random.default_rng(0)
    every_choice = np.array(list(combinations(range(8), 2)), dtype=np.int16)
    samples = [
        replace(one, arrays={ROUTED_EXPERTS: random.choice(every_choice, (len(one.token_ids) - 1, 2))})
        for one in random_samples()
    ]
    shared = (SMALL_PACKS, KL, "policy.router_replay.enabled=true")
    expected = on_one_rank(samples, config_for(*shared, architecture="qwen3_moe"))
    config = config_for(*shared, *LAYOUTS["PP=2"], "cluster.gpus_per_node=2", architecture="qwen3_moe")
    with on_ranks(config, tmp_path) as trainer:
        for _ in range(2):
            assert_same(through(trainer, samples, config), expected)
    assert len(set(names)) == len(names) >= 12
    assert not list(tmp_path.glob("exchange/*.safetensors"))


def test_the_channel_needs_the_token_and_a_ranks_error_comes_back(tmp_path):
    with on_ranks(config_for("cluster.gpus_per_node=2"), tmp_path) as trainer:
        with pytest.raises(AuthenticationError):
            Client(trainer.listener.getsockname(), authkey=b"wrong")
        with Client(trainer.listener.getsockname()) as stranger, suppress(OSError):
            stranger.send_bytes(pickle.dumps({"rank": 0}))
        assert (tmp_path / "exchange/token").stat().st_mode & 0o077 == 0
        with pytest.raises(RunFailed, match=r"Trainer rank \d failed: IndexError"):
            trainer.score({0: Tokens(np.array([1, 10**6, 2]), np.array([2]), "a")})


@pytest.mark.verify
@pytest.mark.parametrize("cluster", ["gpus_per_node", "num_nodes"])
def test_the_whole_flow_on_two_ranks_and_on_two_nodes(train, cluster):
    alone, run = train(), train(f"cluster.{cluster}=2", "checkpointing.enabled=true")
    assert [row["token_ids"] for row in rows(run, 1)] == [row["token_ids"] for row in rows(alone, 1)]
    assert logged(run, "train/grad_norm")[0] == pytest.approx(logged(alone, "train/grad_norm")[0], rel=1e-5)
    assert all(error < 1.001 for _, error in logged(run, "train/token_mult_prob_error"))
    assert len(list(run.logs.glob("trainer-*.log"))) == (2 if cluster == "num_nodes" else 1)
    assert run.checkpoints.all() and not (run.path / "exchange").exists()


def test_a_dead_rank_fails_the_run_within_a_minute_and_leaves_no_process(train, monkeypatch):
    before, seen = set(psutil.Process().children(recursive=True)), {}

    def kill_a_rank(*arguments, real=training.train_batch):
        seen["children"] = set(psutil.Process().children(recursive=True)) - before
        next(child for child in seen["children"] if child.environ().get("RANK") == "1").kill()
        seen["time"] = time.monotonic()
        return real(*arguments)

    monkeypatch.setattr(training, "train_batch", kill_a_rank)
    with pytest.raises(RunFailed, match=r"(?s)rank 1 failed.*SIGKILL"):
        train("cluster.gpus_per_node=2", "logger.mlflow.run_name=dead-rank")
    assert time.monotonic() - seen["time"] < 60 and not alive(seen["children"])
    assert named_run("dead-rank").status == "failed"
