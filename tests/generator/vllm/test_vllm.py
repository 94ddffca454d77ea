"""Generation and weight sync on a real vLLM server that is attached."""

import asyncio
import threading
import time
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

import httpx
import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core import RunFailed
from rl_core.algorithm.truncation import Truncation
from rl_core.generator.protocol import Request
from rl_core.model.tiny import tiny_model
from rl_core.samples.arrays import KEPT_TOKENS, NO_TOKEN
from rl_core.step.passes import Passes
from tests.builders import hf_logprobs, smoke
from tests.generator.vllm.real_vllm import AUTHORIZED, ON_CPU, TOKEN, attached, vllm_server
from tests.generator.vllm.syncing import GENERATE, LARGE_UPDATES, asked, engines_on, error_on, proxy, update
from tests.generator.vllm.test_own_servers import listening_ports
from tests.listeners import open_routes
from tests.random_models import random_model
from tests.running import ASYNC, alive, logged, named_run, rows
from tests.trainer import test_truncation as truncation

pytestmark = pytest.mark.vllm
LONG = Request(tuple(range(40, 190)), 24, 0.8, seed=1)


@pytest.fixture(scope="module")
def exported(train):
    return train().final


@pytest.fixture(scope="module")
def server(exported, tmp_path_factory):
    """It starts on an exported model. Yields its address, and what it made of a prompt before any sync."""
    with vllm_server(smoke(*ON_CPU, f"policy.model_name={exported}"), tmp_path_factory.mktemp("vllm")) as url:
        body = {"prompt": [5, 6, 7], "max_tokens": 6, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        yield url, httpx.post(f"{url}/v1/completions", json=body, headers=AUTHORIZED, timeout=120).json()["choices"][0]


@pytest.fixture
def url(server):
    return server[0]


def test_an_exported_model_loads_in_vllm(server, exported):
    choice, model = server[1], AutoModelForCausalLM.from_pretrained(exported)
    expected = hf_logprobs(model, [5, 6, 7, *choice["token_ids"]], range(3, 9)).detach()
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, atol=1e-4)


def test_every_route_needs_the_token_which_no_file_or_process_shows(url, tmp_path_factory):
    schema = httpx.get(f"{url}/openapi.json", headers=AUTHORIZED, timeout=120).json()
    assert {"/collective_rpc", "/update_weights", "/health"} <= schema["paths"].keys()
    assert open_routes(url, schema) == open_routes(url, schema, Authorization="Bearer wrong") == set()
    files = [file for file in tmp_path_factory.getbasetemp().glob("vllm*/**/*") if file.is_file()]
    assert files and not [file for file in files if TOKEN.encode() in file.read_bytes()]
    family = alive(psutil.Process().children(recursive=True))
    (server,) = [process for process in family if urlsplit(url).port in listening_ports(process)]
    assert TOKEN not in str([server.cmdline(), server.environ()])


def test_an_attached_server_that_refuses_the_token_is_named_at_once(url, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")
    with pytest.raises(RunFailed, match=r"answers 401\. Set VLLM_API_KEY"):
        engines_on(url, tmp_path).__enter__()


@pytest.mark.parametrize("in_flight", [pytest.param(False, marks=pytest.mark.verify), True])
def test_async_learns_and_fresh_samples_agree(train, url, in_flight):
    run = train(*attached(url), *ASYNC, f"grpo.async_grpo.in_flight_weight_updates={in_flight}", recipe="smoke")
    series = run.journal.series()
    assert series["validation/accuracy"][15] > series["validation/accuracy"][0] + 0.2
    assert max(series["train/seq_mult_prob_error_by_age/0"].values()) < 1.001
    assert max(series["train/avg_trajectory_age"].values()) == 1 and not any(row["failure"] for row in rows(run))


@pytest.mark.parametrize("name", ["top_k", "top_p"])
def test_top_k_and_top_p_score_alike_in_both_engines(train, url, exported, name):
    run = train(*attached(url), f"policy.model_name={exported}", truncation.settings(truncation.TRUNCATIONS[name], 1.0))
    model = AutoModelForCausalLM.from_pretrained(exported)
    truncation.assert_sampled_from_the_kept_sets(run, model, truncation.TRUNCATIONS[name])


def test_an_evaluation_gives_an_attached_server_the_weights_that_it_asks_about(train, url, exported):
    from flows.evaluation import evaluate

    for model in ("builtin:tiny", str(exported)):
        (result,) = evaluate("smoke", model, overrides=[*attached(url), "grpo.max_val_samples=2"]).models
        reply = pq.read_table(result.replies).to_pylist()[0]
        reference = AutoModelForCausalLM.from_pretrained(tiny_model() if model == "builtin:tiny" else model)
        positions = range(reply["turns"][0]["start"], len(reply["token_ids"]))
        expected = hf_logprobs(reference, reply["token_ids"], positions).detach()
        np.testing.assert_allclose(reply["generation_logprobs"], expected, atol=1e-4)


def test_the_server_reports_small_kept_sets_and_not_large_ones(url, exported, tmp_path):
    with engines_on(url, tmp_path, f"policy.model_name={exported}") as engines:
        small, large = (
            engines.loop.run(partial(engines.generator.generate, Request((5, 6), 1, 1.0, 0, 0, Truncation(k), True)))
            for k in (3, 30)
        )
    logits = AutoModelForCausalLM.from_pretrained(exported)(torch.tensor([[5, 6]])).logits[0, -1]
    assert set(small.arrays[KEPT_TOKENS][0]) == set(logits.topk(3).indices.tolist())
    assert (large.arrays[KEPT_TOKENS] == NO_TOKEN).all()


def test_groups_spread_over_servers_with_the_same_seeds_as_on_one(train, url):
    def seeds(calls):
        bodies = [asked(*call) for call in calls if asked(*call).get("max_tokens") == 5]
        return [body["seed"] + index for body in bodies for index in range(body["n"])]

    with proxy(url) as (only, alone), proxy(url) as (first, left), proxy(url) as (second, right):
        train(*attached(only))
        run = train(*attached(first, second))
    assert len(seeds(left)) == len(seeds(right)) == 64 and len(set(seeds(alone))) == 128
    assert {*seeds(left), *seeds(right)} == set(seeds(alone)) == {row["seed"] for row in rows(run)}
    assert all(error < 1.001 for _, error in logged(run, "train/token_mult_prob_error"))


def test_one_request_for_a_group_gives_the_samples_of_one_for_each(url, tmp_path):
    requests = [replace(LONG, seed=seed) for seed in range(4)]

    async def together():
        return await asyncio.gather(*map(engines.generator.generate, requests))

    with proxy(url) as (address, calls), engines_on(address, tmp_path) as engines:
        joined = engines.loop.run(together)
        assert [asked(*call)["n"] for call in calls if asked(*call)][-1] == 4
        alone = [engines.loop.run(partial(engines.generator.generate, request)) for request in requests]
    assert [one.token_ids for one in joined] == [one.token_ids for one in alone]
    assert len({tuple(one.token_ids) for one in joined}) == 4


def test_a_streamed_run_trains_as_one_that_waits(train, url, monkeypatch):
    """Each group is answered only when the trainer has taken the one before it."""
    turn = threading.Semaphore()
    parts = []

    def in_turn(path, body, forward):
        if asked(path, body).get("n", 0) > 1:
            turn.acquire()
        return forward()

    def add(self, finished, real=Passes._stream):
        real(self, finished)
        if len(self._arrived) < 64:
            turn.release()

    def finish(self, samples, real=Passes.finish):
        parts.append(len(self._streamed))
        turn.release()
        return real(self, samples)

    monkeypatch.setattr(Passes, "_stream", add)
    monkeypatch.setattr(Passes, "finish", finish)
    with proxy(url, in_turn) as (address, _):
        streamed = train(*attached(address)).journal.series()
    waiting = train(*attached(url), "grpo.stream_groups=false").journal.series()
    assert parts == [56, 56, 0, 0]
    for name in ("train/grad_norm", "train/reward", "train/loss"):
        assert streamed[name] == pytest.approx(waiting[name], rel=1e-4, abs=1e-6)


def test_bad_logprobs_are_masked_and_a_run_without_servers_saves_its_last_step(train, url):
    spoilers = [None, -9999.0]
    syncs = []

    def interfere(path, body, forward):
        syncs.extend([path] * (path == "/resume"))
        if path in (GENERATE, "/v1/completions") and len(syncs) > 1:
            return 503, {"error": "gone"}
        status, reply = forward()
        if asked(path, body).get("n", 0) > 1 and spoilers:
            reply["choices"][0]["logprobs"]["content"][0]["logprob"] = spoilers.pop()
        return status, reply

    settings = "policy.generation.vllm_cfg.outage_timeout_s=1", "logger.mlflow.run_name=outage"
    with proxy(url, interfere) as (address, _), pytest.raises(RunFailed, match=r"No vLLM server.*checkpoint of step 1"):
        train(*attached(address), *settings)
    run = named_run("outage")
    assert [row["reasons"] for row in rows(run) if row["reasons"]] == [["non_finite"]] * 2
    assert train(*attached(url), resume=run).ledger.steps() == [1, 2]


def test_a_cached_prefix_does_not_outlive_its_weights_and_only_two_versions_are_kept(url, tmp_path):
    settings = LARGE_UPDATES, "policy.generation.temperature=0.8", f"policy.generation.weights_dir={tmp_path}/weights"
    with engines_on(url, tmp_path, *settings) as engines:
        assert error_on(engines, LONG, 0) < 1.001
        for version in (1, 2, 3):
            update(engines)
            assert error_on(engines, LONG, version - 1) > 1.05
            engines.sync(version)
            assert error_on(engines, LONG, version) < 1.001
        assert sorted(path.name for path in tmp_path.glob("weights/*/*")) == ["version-2", "version-3"]
    assert not list(tmp_path.glob("weights/*"))


def test_engines_that_share_gpus_take_turns_and_sleep_does_not_undo_a_sync(url, tmp_path, monkeypatch):
    def noting(name, method, **options):
        calls.append((name, None))
        return method(**options)

    with proxy(url) as (address, calls), engines_on(address, tmp_path, LARGE_UPDATES, takes_turns=True) as engines:
        trainer = engines.for_training()
        for name in ("offload", "restore", "step"):
            monkeypatch.setattr(trainer, name, partial(noting, name, getattr(trainer, name)))
        engines.for_generation(0)
        calls.clear()
        update(engines)
        engines.sync(1)
        order = [path for path, _ in calls if "weight_" not in path and path != "/resume"]
        engines.for_training()
        assert error_on(engines, replace(LONG, temperature=1.0), 1) < 1.001
        engines.for_generation(1)
        monkeypatch.undo()  # A closed trainer has no attributes left to take back.
    assert order == [
        *("/sleep?level=1&mode=keep", "restore", "step", "offload", "/wake_up?tags=weights", "/collective_rpc"),
        *("/wake_up?tags=kv_cache", "/reset_prefix_cache?reset_running_requests=true", "/collective_rpc"),
    ]


def test_a_sync_fails_none_of_the_requests_in_flight(url, tmp_path):
    with engines_on(url, tmp_path, *ASYNC, "policy.generation.stop_token_ids=[]") as engines:
        update(engines)

        async def generate():
            return await asyncio.gather(*(engines.generator.generate(Request((5, 6), 500, 1.0, n)) for n in range(16)))

        running = engines.loop.submit(generate)
        time.sleep(0.3)
        engines.sync(1, in_flight=True)
        assert not running.done()
        assert {(len(c.token_ids), c.weight_version) for c in engines.loop.wait(running)} == {(500, 0)}


def test_a_refused_cache_reset_stops_the_run(url, tmp_path):
    def refuse(path, body, forward):
        return (200, {"success": False}) if "reset_prefix_cache" in path else forward()

    with proxy(url, refuse) as (address, _), pytest.raises(RunFailed, match="refused to reset its prefix cache"):
        engines_on(address, tmp_path).__enter__()
    httpx.post(f"{url}/resume", headers=AUTHORIZED)


def test_another_tokens_logprob_is_an_error(url, tmp_path):
    def spoil(path, body, forward):
        status, reply = forward()
        if path == "/v1/completions":
            reply["choices"][0]["logprobs"]["tokens"][0] = "token_id:999"
        if path == GENERATE:
            reply["choices"][0]["logprobs"]["content"][0]["token_id"] = 999
        return status, reply

    with proxy(url, spoil) as (address, _), pytest.raises(RunFailed, match="not those of the sampled tokens"):
        engines_on(address, tmp_path).__enter__()


@pytest.mark.verify
def test_a_skipped_sync_is_caught_in_bfloat16_at_a_rate_of_1e_6(tmp_path):
    """On a Qwen3, whose norms and fused projections the checksums must get right too."""
    settings = (
        f"policy.model_name={random_model('qwen3')}",
        "policy.precision=bfloat16",
        "policy.megatron_cfg.optimizer.lr=1e-6",
    )
    skipping = []

    def skip(path, body, forward):
        return (200, {}) if skipping and body and body.get("method") == "reload_weights" else forward()

    with (
        vllm_server(smoke(*ON_CPU, *settings), tmp_path) as url,
        proxy(url, skip) as (address, _),
        engines_on(address, tmp_path, *settings) as engines,
    ):
        update(engines)
        engines.sync(1)
        update(engines)
        skipping.append(True)
        with pytest.raises(RunFailed, match=r"Weight sync 2 failed.*other checksums"):
            engines.sync(2)
