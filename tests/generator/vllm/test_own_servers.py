"""Runs on real vLLM servers that Winnow starts, restarts and stops."""

import asyncio
from urllib.parse import urlsplit

import psutil
import pytest

from rl_core import RunFailed
from rl_core.generator.vllm.pool import ServerPool
from tasks.runtime.interruption import RunInterrupted
from tests.generator.vllm.real_vllm import ON_CPU
from tests.generator.vllm.syncing import LARGE_UPDATES
from tests.running import alive, named_run, rows

pytestmark = pytest.mark.vllm


@pytest.mark.verify
def test_smoke_learns_on_a_server_that_winnow_starts_and_stops(train):
    before = set(psutil.Process().children(recursive=True))
    series = train(*ON_CPU, recipe="smoke").journal.series()
    assert series["validation/accuracy"][15] > series["validation/accuracy"][0] + 0.2
    assert len(errors := series["train/token_mult_prob_error"]) == 15 and max(errors.values()) < 1.001
    assert set(alive(psutil.Process().children(recursive=True))) <= before


def listening_ports(process):
    return {socket.laddr.port for socket in process.net_connections() if socket.status == "LISTEN"}


def kill_engine_in_second_step(monkeypatch):
    """Kills the engine of the server that gets the step's first request, as that request is sent."""
    before = set(psutil.Process().children(recursive=True))
    killed = []

    async def complete(self, server, *request, real=ServerPool.complete):
        if self.label.endswith("-1") and not killed:
            killed.extend(set(psutil.Process().children(recursive=True)) - before)
            port = urlsplit(server.connection.url).port
            engines = [child for child in killed if "EngineCor" in child.name()]
            (engine,) = [each for each in engines if port in listening_ports(each.parent())]
            engine.kill()
        return await real(self, server, *request)

    monkeypatch.setattr(ServerPool, "complete", complete)
    return killed


@pytest.mark.verify
def test_a_run_that_shares_its_gpus_listens_on_loopback_and_saves_in_the_middle_of_a_generation(train, monkeypatch):
    before = set(psutil.Process().children(recursive=True))
    listeners = []

    async def complete(self, server, *request, real=ServerPool.complete):
        if self.label.endswith("-1") and not listeners:
            family = {psutil.Process(), *psutil.Process().children(recursive=True)} - before
            listeners.extend(
                (p.name(), s.laddr.ip) for p in family for s in p.net_connections() if s.status == "LISTEN"
            )
            psutil.Process().terminate()
            await asyncio.sleep(600)
        return await real(self, server, *request)

    monkeypatch.setattr(ServerPool, "complete", complete)
    with pytest.raises(RunInterrupted):
        train(*ON_CPU, "logger.mlflow.run_name=vllm-stopped")
    assert [checkpoint.progress.step for checkpoint in named_run("vllm-stopped").checkpoints.all()] == [1]
    assert listeners and [listener for listener in listeners if listener[1] != "127.0.0.1"] == []


@pytest.mark.verify
def test_a_server_that_is_killed_in_a_step_is_restarted_with_the_current_weights(train, monkeypatch):
    children = kill_engine_in_second_step(monkeypatch)
    run = train(*ON_CPU, LARGE_UPDATES)
    series = run.journal.series()
    assert [series[f"train/generator/{event}"] for event in ("deaths", "restarts", "rejoins")] == [{1: 0, 2: 1}] * 3
    assert series["train/samples/trained"] == {1: 64, 2: 64} and not alive(children)
    assert series["train/token_mult_prob_error"][2] < 1.001


@pytest.mark.verify
def test_without_restarts_a_dead_server_fails_the_run_with_its_last_error(train, monkeypatch):
    children = kill_engine_in_second_step(monkeypatch)
    with pytest.raises(RunFailed, match=r"(?s)vllm-0.log.*(EngineDeadError|died unexpectedly).*checkpoint of step 1"):
        train(*ON_CPU, "policy.generation.vllm_cfg.max_restarts=0")
    assert not alive(children)


@pytest.mark.verify
def test_one_of_two_servers_is_killed_in_a_step_and_no_sample_is_lost(train, monkeypatch):
    children = kill_engine_in_second_step(monkeypatch)
    two = "cluster.gpus_per_node=3", "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 2}}"
    series = train(*ON_CPU, LARGE_UPDATES, *two).journal.series()
    assert series["train/generator/servers"] == {1: 2, 2: 1} and series["train/generator/repeated_requests"][2] > 0
    assert series["train/samples/trained"] == {1: 64, 2: 64} and not alive(children)
    assert series["train/token_mult_prob_error"][2] < 1.001


@pytest.mark.verify
def test_five_stop_strings_end_replies_on_a_server_that_winnow_starts(train):
    run = train(*ON_CPU, "policy.generation.stop_strings=['1', '2', '3', '4', '5']")
    assert run.manifest.choices["route"] == "/v1/completions" and not run.manifest.fallbacks
    assert any(len(row["generation_logprobs"]) < 5 for row in rows(run))
