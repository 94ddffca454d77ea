"""The NCCL transport between real ranks and real vLLM servers, with gloo in NCCL's place."""

from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest

from rl_core import RunFailed
from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.generator.protocol import Request, Sharding
from rl_core.generator.vllm.inspection import ServerShape
from rl_core.run.plan import plan_run
from rl_core.run.starting import open_engines
from rl_core.trainer.ranks import remote
from rl_core.weight_sync import nccl
from tests.builders import smoke
from tests.generator.vllm.real_vllm import AUTHORIZED, ON_CPU, attached, vllm_server
from tests.generator.vllm.syncing import LARGE_UPDATES, error_on, proxy, update
from tests.random_models import random_model
from tests.running import ROOT

pytestmark = pytest.mark.vllm

NCCL = "policy.generation.weight_transport=nccl"
MEGATRON = "policy.megatron_cfg"
EXTENSION = "policy.generation.vllm_kwargs.worker_extension_cls=tests.weight_sync.gloo_worker.WinnowExtension"


def model():
    return f"policy.model_name={random_model('qwen3')}"


def nccl_plan(*settings):
    """`plan_run` would refuse NCCL where there is no GPU."""
    plan = plan_run(smoke(*settings))
    return replace(plan, layout=replace(plan.layout, weight_transport="nccl"))


@contextmanager
def server_with_workers(size, folder):
    sizes = f"policy.generation.vllm_cfg.tensor_parallel_size={size}", f"cluster.gpus_per_node={size}"
    settings = (*ON_CPU, model(), EXTENSION, *sizes)
    with vllm_server(smoke(*settings, NCCL), folder, nccl_plan(*settings)) as url:
        yield url


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with server_with_workers(1, tmp_path_factory.mktemp("vllm")) as url:
        yield url


@pytest.fixture(autouse=True)
def over_gloo(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(remote, "_RANK_MODULE", "tests.weight_sync.gloo_rank")
    monkeypatch.setattr(nccl, "BUCKET_BYTES", 40_000)  # The embedding spans buckets, and norms share one.


@contextmanager
def engines_on(urls, folder, *overrides):
    settings = (*attached(*urls), model(), LARGE_UPDATES, *overrides)
    config = smoke(*settings, NCCL)
    plan = nccl_plan(*settings)
    loop = EventLoop()
    jobs = Jobs(folder / "exchange", folder / "logs", config.cluster, loop.monitor)
    with open_engines(config, plan, loop, jobs, total_updates=10) as engines:
        yield engines


def errors_on_each(engines, version):
    """Each server in turn is made to look least busy."""
    request = Request(tuple(range(40, 90)), 12, 1.0, seed=1)
    errors = []
    for number, server in enumerate(engines.generator.pool.serving):
        server.load -= 1
        errors.append(error_on(engines, replace(request, affinity=number), version))
        server.load += 1
    return errors


@pytest.mark.verify
def test_tensor_and_pipeline_ranks_reach_unequal_servers(url, tmp_path):
    layout = f"{MEGATRON}={{tensor_model_parallel_size: 2, pipeline_model_parallel_size: 2}}"
    with (
        server_with_workers(2, tmp_path) as larger,
        engines_on([url, larger], tmp_path, "cluster.gpus_per_node=4", layout) as engines,
    ):
        shapes = engines.generator.server_shapes
        assert list(shapes.values()) == [ServerShape(size, Sharding(size), ("fingerprint",)) for size in (1, 2)]
        for version in (1, 2):
            update(engines)
            assert min(errors_on_each(engines, version - 1)) > 1.05
            engines.sync(version)
            assert max(errors_on_each(engines, version)) < 1.001


def test_a_restarted_server_joins_a_new_group_and_one_wrong_bit_is_caught(url, tmp_path):
    with engines_on([url], tmp_path) as engines:
        # So says a restarted server.
        httpx.post(f"{url}/update_weight_version", json={"new_version": "default"}, headers=AUTHORIZED)
        update(engines)
        engines.sync(1)
        assert error_on(engines, Request((5, 6), 12, 1.0, seed=1), 1) < 1.001
        metrics = engines.generator.take_metrics()
        assert (metrics["stale_servers"], metrics["rejoins"]) == (1, 1)
        assert not list(tmp_path.rglob("model*.safetensors"))
        (tmp_path / "exchange/fault").write_text("flip")
        with pytest.raises(RunFailed, match=r"Weight sync 2 failed.*other checksums .* 1 tensors, .*embed_tokens"):
            engines.sync(2)


@pytest.mark.verify
def test_data_parallel_ranks_send_once_and_a_servers_error_ends_the_wait_without_a_retry(url, tmp_path):
    failing = []

    def fail(path, body, forward):
        return (500, {"error": "out of memory"}) if failing and path == "/start_weight_update" else forward()

    ranks = "cluster.gpus_per_node=2", f"{MEGATRON}.optimizer.use_distributed_optimizer=true"
    with proxy(url, fail) as (address, calls), engines_on([address], tmp_path, *ranks) as engines:
        update(engines)
        assert errors_on_each(engines, 0)[0] > 1.05
        engines.sync(1)
        assert errors_on_each(engines, 1)[0] < 1.001
        failing.append(True)
        with pytest.raises(RunFailed, match=r"(?s)Weight sync 2 failed.*/start_weight_update.*out of memory"):
            engines.sync(2)
    paths = [path for path, _ in calls]
    assert (paths.count("/init_weight_transfer_engine"), paths.count("/start_weight_update")) == (1, 3)
    httpx.post(f"{url}/resume", headers=AUTHORIZED)


@pytest.mark.verify
@pytest.mark.parametrize("architecture", ["qwen3_5_moe", "granitemoe"])
def test_experts_go_from_expert_parallel_ranks_to_an_expert_parallel_server(architecture, tmp_path):
    """Granite's checkpoint stacks the experts into tensors that are several buckets long."""
    mixture = f"policy.model_name={random_model(architecture)}", "policy.generation.vllm_cfg.expert_parallel_size=2"
    server = (
        *ON_CPU,
        *mixture,
        EXTENSION,
        "policy.generation.vllm_cfg.tensor_parallel_size=2",
        "cluster.gpus_per_node=2",
    )
    ranks = "cluster.gpus_per_node=2", f"{MEGATRON}.expert_model_parallel_size=2"
    with (
        vllm_server(smoke(*server, NCCL), tmp_path, nccl_plan(*server)) as url,
        engines_on([url], tmp_path, *mixture, *ranks) as engines,
    ):
        before = errors_on_each(engines, 0)[0]
        update(engines)
        stale = errors_on_each(engines, 0)[0]
        engines.sync(1)
        assert stale > 1.01 and max(before, errors_on_each(engines, 1)[0]) < 1.001


def test_a_senders_error_ends_the_wait_for_the_servers(url, tmp_path):
    """It comes last, because it leaves the server in the middle of an update."""
    with engines_on([url], tmp_path) as engines:
        (tmp_path / "exchange/fault").write_text("raise")
        with pytest.raises(RunFailed, match=r"(?s)Weight sync 1 failed.*rank 0 failed: OSError: the link is down"):
            engines.sync(1)
