"""Weights through shared memory, from real ranks to real vLLM servers that have the extension."""

import asyncio
import time
from functools import partial

import httpx
import pytest

from rl_core import RunFailed
from rl_core.generator.protocol import Request
from rl_core.generator.vllm import checksums
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.state.sharing import Buckets
from rl_core.weight_sync import ipc
from tests.builders import smoke
from tests.generator.vllm.real_vllm import AUTHORIZED, ON_CPU, attached, vllm_server
from tests.generator.vllm.syncing import GENERATE, LARGE_UPDATES, engines_on, error_on, proxy, update
from tests.random_models import random_model

pytestmark = pytest.mark.vllm

IPC = "policy.generation.weight_transport=ipc"
LORA = "policy.megatron_cfg.peft.enabled=true"
REQUEST = Request(tuple(range(40, 90)), 12, 1.0, seed=1)


def model(architecture="qwen3"):
    return f"policy.model_name={random_model(architecture)}", LARGE_UPDATES


def ranks(**sizes):
    settings = [f"policy.megatron_cfg.{name}_model_parallel_size={size}" for name, size in sizes.items()]
    return *settings, f"cluster.gpus_per_node={max(sizes.values())}"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with vllm_server(smoke(*ON_CPU, *model()), tmp_path_factory.mktemp("vllm")) as url:
        yield url


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(ipc, "BUCKET_BYTES", 40_001)  # The embedding spans buckets, and norms share one.


def assert_follows_the_trainer(url, folder, *overrides):
    with proxy(url) as (address, calls), engines_on(address, folder, IPC, *overrides) as engines:
        calls.clear()
        for version in (1, 2):
            update(engines)
            assert error_on(engines, REQUEST, version - 1) > 1.005
            engines.sync(version)
            assert error_on(engines, REQUEST, version) < 1.001
        assert not engines.generator.fallbacks and not list(folder.rglob("model*.safetensors"))
    paths = [path for path, _ in calls]
    assert paths.count("/update_weights") > 4 and not {"/weight_checker", "/init_weight_transfer_engine"} & {*paths}


@pytest.mark.parametrize("overrides", [(), (LORA,), ranks(tensor=2)], ids=["whole", "lora", "two_ranks"])
def test_the_server_follows_the_trainer(url, tmp_path, overrides):
    assert_follows_the_trainer(url, tmp_path, *model(), *overrides)


@pytest.mark.verify
@pytest.mark.parametrize("server_size", [1, 2])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_dense_models_mixtures_hybrids_and_lora_in_each_layout(architecture, server_size, tmp_path):
    trainers = [(), ranks(tensor=2)]
    trainers += [(LORA,), (LORA, *ranks(tensor=2))] if architecture == "qwen3" else []
    trainers += [ranks(expert=2), ranks(pipeline=2)] if (architecture, server_size) == ("qwen3_moe", 1) else []
    sizes = f"policy.generation.vllm_cfg.tensor_parallel_size={server_size}", f"cluster.gpus_per_node={server_size}"
    with vllm_server(smoke(*ON_CPU, *model(architecture), *sizes), tmp_path) as url:
        for number, overrides in enumerate(trainers):
            assert_follows_the_trainer(url, tmp_path / str(number), *model(architecture), *overrides)


def flip_a_bit(self, number, real=Buckets.fill):
    real(self, number)
    if number == 1:
        self._buffer.bytes[2] ^= 1


def leave_a_bucket_stale(self, number, real=Buckets.fill):
    before = self._buffer.bytes.clone()
    real(self, number)
    if number == 1:
        self._buffer.bytes.copy_(before)


@pytest.mark.parametrize("fault", [flip_a_bit, leave_a_bucket_stale, "skip"])
def test_a_flipped_bit_a_stale_bucket_and_a_skipped_sync_stop_the_run(url, tmp_path, monkeypatch, fault):
    skipped = set()

    def skip(path, body, forward):
        return (200, {}) if path in skipped else forward()

    with proxy(url, skip) as (address, _), engines_on(address, tmp_path, IPC, *model()) as engines:
        update(engines)
        if fault == "skip":
            skipped |= {"/start_weight_update", "/update_weights", "/finish_weight_update"}
        else:
            monkeypatch.setattr(Buckets, "fill", fault)
        with pytest.raises(RunFailed, match=r"Weight sync 1 failed.*other checksums"):
            engines.sync(1)


def test_a_failed_proof_falls_back_to_the_folder_unless_the_recipe_asks_for_ipc(url, tmp_path, monkeypatch):
    monkeypatch.setattr(Buckets, "fill", flip_a_bit)
    with pytest.raises(RunFailed, match="Weight sync 0 failed"):
        engines_on(url, tmp_path, IPC, *model()).__enter__()
    with engines_on(url, tmp_path, *model(), weight_transport="ipc") as engines:
        assert engines.plan.layout.weight_transport == "folder"
        assert engines.plan.fallbacks["weight_transport"].startswith("ipc: Weight sync 0 failed")
        update(engines)
        engines.sync(1)
        assert error_on(engines, REQUEST, 1) < 1.001


@pytest.mark.verify
def test_a_run_restarts_its_own_engines_after_a_failed_proof_and_records_why(train, monkeypatch):
    def refuse(*_):
        raise RuntimeError("CUDA error: invalid argument")

    monkeypatch.setattr(MegatronTrainer, "open_buckets", refuse)
    manifest = train(*ON_CPU, "policy.generation.vllm_kwargs.api_server_count=2").manifest
    assert (
        manifest.choices.items()
        >= {"weight_transport": "folder", "route": GENERATE, "checksums": "fingerprint"}.items()
    )
    assert manifest.fallbacks == {"weight_transport": "ipc: CUDA error: invalid argument"}


def test_wrong_fingerprints_and_a_missing_route_fall_back_and_the_run_records_it(train, url, monkeypatch):
    def without_the_route(path, body, forward):
        return (404, {"detail": "Not Found"}) if path == GENERATE else forward()

    def result(self, real=checksums.Fingerprints.result):
        return dict.fromkeys(real(self), "wrong")

    monkeypatch.setattr(checksums.Fingerprints, "result", result)
    with proxy(url, without_the_route) as (address, _):
        run = train(*attached(address), IPC, *model())
    assert (
        run.manifest.choices.items()
        >= {"weight_transport": "ipc", "route": "/v1/completions", "checksums": "sha256"}.items()
    )
    assert run.manifest.fallbacks.keys() == {"route", "checksums"} and "404" in run.manifest.fallbacks["route"]
    assert max(run.journal.series()["train/token_mult_prob_error"].values()) < 1.001


def test_in_turns_the_weights_leave_only_after_the_transfer_and_requests_outlast_it(url, tmp_path, monkeypatch):
    def offload(self, real=MegatronTrainer.offload, **options):
        real(self, **options)
        is_resident = all(weight.untyped_storage().nbytes() for weight in self.network.parameters())
        calls.append(("weights stay" if is_resident else "weights leave", None))

    monkeypatch.setattr(MegatronTrainer, "offload", offload)
    with proxy(url) as (address, calls), engines_on(address, tmp_path, IPC, *model(), takes_turns=True) as engines:
        engines.for_generation(0)
        calls.clear()
        running = engines.loop.submit(partial(engines.generator.generate, Request((5, 6), 400, 1.0, seed=0)))
        while not calls:
            time.sleep(0.01)
        update(engines)
        engines.sync(1, in_flight=True)
        assert len(engines.loop.wait(running).token_ids) == 400
        assert engines.generator.take_metrics()["repeated_requests"] == 0
    order = [
        "weights stay",
        "/wake_up?tags=weights",
        "/finish_weight_update",
        "weights leave",
        "/wake_up?tags=kv_cache",
    ]
    assert [path for path, _ in calls if path in order] == order


@pytest.mark.parametrize("takes_turns", [False, True])
def test_the_only_server_loses_its_weights_in_a_step_and_gets_them_from_the_trainer(url, tmp_path, takes_turns):
    async def generate():
        return await asyncio.gather(*(engines.generator.generate(Request((5, 6), 4, 1.0, seed)) for seed in range(3)))

    with engines_on(url, tmp_path, IPC, *model(), takes_turns=takes_turns) as engines:
        update(engines)
        engines.sync(1)
        expected = engines.loop.run(generate)
        httpx.post(f"{url}/weight_checker", json={"action": "reset"}, headers=AUTHORIZED, timeout=120)
        httpx.post(f"{url}/update_weight_version", json={"new_version": "default"}, headers=AUTHORIZED, timeout=120)
        found = engines.loop.wait(engines.loop.submit(generate), engines.catch_up)
        assert [one.token_ids for one in found] == [one.token_ids for one in expected]
        metrics = engines.generator.take_metrics()
        assert (metrics["stale_servers"], metrics["rejoins"]) == (1, 1)
