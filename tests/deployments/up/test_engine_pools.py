"""Engines that run on other work pools."""

import psutil
import pytest

from tests.deployments.up.runs import ENDLESS, runs_of, training_of
from tests.generator.vllm.real_vllm import ON_CPU
from tests.running import SHORT, alive, logged, until

pytestmark = pytest.mark.deployed

ON_POOLS = [*ON_CPU, "cluster={trainer_pool: trainers, generator_pool: generators}"]


def children_of(up, flow_run):
    runs = {pool: runs_of(up, f"engine/{pool}") for pool in ("trainers", "generators")}
    return {
        pool: next(r.id for r in found if r.name.endswith(up.folder_of(flow_run).path.name))
        for pool, found in runs.items()
    }


@pytest.mark.verify
@pytest.mark.vllm
def test_engines_on_two_other_pools_train_and_are_cancelled_at_the_end(up):
    flow_run = up.start("grpo/cpu", recipe="smoke", overrides=[*SHORT, *ON_POOLS])
    assert (state := up.ending(flow_run, 600)).is_completed(), state.message
    assert all(error < 1.001 for _, error in logged(up.folder_of(flow_run), "train/token_mult_prob_error"))
    for child in children_of(up, flow_run).values():
        assert up.ending(child).name in ("Cancelled", "Completed")
        until(lambda child=child: not up.processes_of(child), 40)


@pytest.mark.long
def test_a_dead_child_run_fails_its_parent(up):
    flow_run = up.start("grpo/cpu", recipe="smoke", overrides=[*ENDLESS, "cluster.trainer_pool=trainers"])
    name = training_of(up, flow_run).path.name
    (child,) = [run.id for run in runs_of(up, "engine/trainers") if run.name.endswith(name)]
    processes = up.processes_of(child)
    min(processes, key=psutil.Process.create_time).kill()
    assert (
        state := up.ending(flow_run, 90)
    ).is_failed() and "trainer-0 on the pool trainers is Crashed" in state.message
    until(lambda: not alive(processes), 40)
