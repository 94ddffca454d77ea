"""A rank that hangs is named, with its stack. One that is only slow is left alone."""

import re
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from rl_core import RunFailed
from rl_core.config.cluster import LONGEST_HANG_TIMEOUT
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.ranks import remote
from rl_core.trainer.ranks.hangs import Sighting, describe_hang, find_culprits
from rl_core.trainer.ranks.process_group import join_ranks, leave_ranks
from tests.builders import trainer_spec
from tests.running import ROOT
from tests.trainer.gradients import config_for
from tests.trainer.ranks.faulty_rank import SLOW_SECONDS
from tests.trainer.ranks.test_remote import on_ranks

IN_A_COLLECTIVE = ['File "/env/torch/distributed/distributed_c10d.py", line 1 in barrier: work.wait()']
ELSEWHERE = ['File "/env/rl_core/trainer/optimizer.py", line 1 in step: norm.item()']


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setattr(remote, "_RANK_MODULE", "tests.trainer.ranks.faulty_rank")
        with on_ranks(config_for("cluster.gpus_per_node=2"), tmp_path_factory.mktemp("ranks")) as trainer:
            trainer.info()
            yield trainer


@contextmanager
def impatient(trainer):
    """Shortens the time limit for a block. Starting the ranks takes longer than it allows."""
    with pytest.MonkeyPatch.context() as patch:
        cluster = trainer.jobs.cluster.model_copy(update={"hang_timeout_s": SLOW_SECONDS / 2})
        patch.setattr(trainer.jobs, "cluster", cluster)
        yield


@pytest.mark.verify
@pytest.mark.parametrize("work", ["run_packs_slowly", "write_slowly", "read_slowly"])
def test_slow_work_is_no_hang(ranks, tmp_path, work):
    with impatient(ranks):
        ranks.save(tmp_path / work)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "waiting", "verdict"),
    [
        ("hang_in_python", "inside", "hangs."),
        ("hang_in_python", "outside", "hangs."),
        ("hang_in_native_code", "outside", "hangs in native code."),
        ("stop", "inside", "was stopped by a signal."),
    ],
)
def test_the_rank_that_hangs_is_named_with_its_stack(ranks, tmp_path, fault, waiting, verdict):
    release = tmp_path / f"{fault}-{waiting}"
    with impatient(ranks), pytest.raises(RunFailed, match=r"no progress for 4 s \(cluster.hang_timeout_s\)") as failure:
        ranks.save(release)
    release.write_text("")
    ranks._results()  # The ranks finish, so that the next test can use them.
    message = str(failure.value)
    assert re.findall(r"Trainer rank (\d) (.*?\.)", message) == [("1", verdict)]
    assert f" in {fault}" in message and "Ranks that wait for others: 0." in message
    assert (ranks.jobs.logs / "trainer-stacks.log").read_text().count(" in save") == 2


def test_a_rank_that_waits_for_a_waiting_rank_is_not_blamed():
    counts = [{"tp0": 5, "dp0": 2}, {"tp0": 5, "dp1": 2}, {"tp1": 5, "dp0": 1}, {"tp1": 4, "dp1": 1}]
    sightings = {rank: Sighting("running", ELSEWHERE, count) for rank, count in enumerate(counts)}
    assert find_culprits(sightings, busy=range(4)) == [3]


def test_no_rank_is_named_when_all_wait_and_a_silent_one_always_is():
    waiting = Sighting("running", IN_A_COLLECTIVE)
    message = describe_hang({0: waiting, 1: waiting, 2: Sighting("running", ELSEWHERE)}, busy=[0, 1])
    assert "no single one can be named" in message and "have finished: 2." in message and message.count("barrier") == 2
    assert "rank 1 does not answer" in describe_hang({0: Sighting("running", ELSEWHERE), 1: Sighting()}, busy=[0, 1])


def test_no_group_times_out_before_the_longest_limit(monkeypatch):
    for name, value in {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,
    }.items():
        monkeypatch.setenv(name, str(value))
    device = join_ranks(trainer_spec(config_for()), torchrun=True)
    try:
        groups = [group for group in dist.distributed_c10d._world.pg_map if "GLOO" not in group.group_desc]
        timeouts = [group._get_backend(torch.device(device)).options._timeout for group in groups]
    finally:
        leave_ranks()
    assert len(timeouts) > 3 and min(timeouts) > LONGEST_HANG_TIMEOUT


def test_a_single_rank_gets_its_own_process_when_a_time_limit_is_set(tmp_path, monkeypatch):
    monkeypatch.setattr(remote.RemoteTrainer, "_launch", lambda trainer, nodes: None)
    with on_ranks(config_for(), tmp_path) as trainer:
        assert isinstance(trainer, MegatronTrainer)
    with on_ranks(config_for("cluster.hang_timeout_s=60"), tmp_path) as trainer:
        assert isinstance(trainer, remote.RemoteTrainer)
