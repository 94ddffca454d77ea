"""The pool of servers, when the second of two has a fault in the middle of a step."""

import asyncio
import math
from contextlib import aclosing, asynccontextmanager
from functools import wraps
from pathlib import Path

import pytest
from aiohttp import web

from rl_core.config.policy.generation import Vllm
from rl_core.errors import GeneratorLost, RunFailed
from rl_core.generator.protocol import Request, Stops
from rl_core.generator.vllm import client, supervision
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.generator.vllm.completions import TextFormat
from rl_core.generator.vllm.pool import ServerPool
from rl_core.generator.vllm.servers import AttachedServer
from rl_core.model.source import describe_model
from tests.builders import recipe
from tests.generator.vllm.scripted_server import ScriptedServer, running

GROUPS = 6
SIZE = 4


def on_a_loop(test):
    @wraps(test)
    def run(*arguments, **options):
        asyncio.run(asyncio.wait_for(test(*arguments, **options), 120))

    return run


@pytest.fixture(autouse=True, params=["tokens", "text"])
def _on_each_route_and_in_a_hurry(monkeypatch, request):
    monkeypatch.setattr(Scene, "route", request.param)
    monkeypatch.setattr(supervision, "PERIOD_SECONDS", 0.01)
    monkeypatch.setattr(supervision, "HEALTH_PERIOD_SECONDS", 0.02)
    monkeypatch.setattr(client, "RETRY_PAUSE_SECONDS", 0.01)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


class Restartable(AttachedServer):
    can_restart = True

    def __init__(self, server):
        super().__init__(server.url)
        self.server = server
        self.loop = asyncio.get_running_loop()

    def restart(self):
        self.server.forget_weights()
        asyncio.run_coroutine_threadsafe(self.server.start(), self.loop).result()


class Scene:
    route = None

    def __init__(self, first, second, launched, takes_turns, settings):
        self.first = first
        self.second = second
        self.warnings = []
        processes = [Restartable(server) if launched else AttachedServer(server.url) for server in (first, second)]
        self.pool = ServerPool(processes, Vllm(**settings), self.warnings.append)
        completions = TextFormat(describe_model(recipe().policy), Stops(frozenset()), returns_routes=False)
        self.generator = VllmGenerator(self.pool, completions, takes_turns=takes_turns)

    async def sync(self, version):
        async def transfer(_):
            await self.generator.load_folder(Path(str(version)))
            return lambda sharding: {}

        await self.generator.update(version, transfer)

    async def generate(self):
        """Each step has groups of its own, as far as the servers' caches go."""
        self.pool.forget_caches()
        seeds = range(GROUPS * SIZE)
        requests = [Request((seed // SIZE,), 3, 1.0, seed, affinity=seed // SIZE) for seed in seeds]
        return await asyncio.gather(*map(self.generator.generate, requests))

    async def assert_no_sample_is_lost_or_stale(self):
        for seed, completion in enumerate(await self.generate()):
            assert completion.token_ids == [self.generator.version] * 3
            assert completion.logprobs == [-1 - seed / 1000] * 3

    async def assert_second_rejoins(self):
        await until(lambda: len(self.pool.serving) == 2)
        self.second.requests.clear()
        await self.assert_no_sample_is_lost_or_stale()
        assert sum(body["n"] for body in self.second.requests) == GROUPS * SIZE / 2


@asynccontextmanager
async def two_servers(*, launched=False, takes_turns=False, **settings):
    async with running(ScriptedServer()) as first, running(ScriptedServer()) as second:
        scene = Scene(first, second, launched, takes_turns, settings)
        async with aclosing(scene.generator):
            await scene.generator.survey()
            await scene.sync(1)
            if scene.route == "tokens":
                await scene.generator.prove_fast_route(SIZE)
                assert scene.generator.choices["route"] == "/inference/v1/generate"
                first.requests.clear()
                second.requests.clear()
            yield scene


async def never(body, reply):
    await asyncio.Event().wait()


async def unavailable(body, reply):
    return web.Response(status=503, text="busy")


async def kill_under_load(scene):
    scene.second.interfere = never
    step = asyncio.create_task(scene.assert_no_sample_is_lost_or_stale())
    await until(lambda: scene.second.requests)
    await scene.second.stop()
    scene.second.interfere = None
    await step


@on_a_loop
async def test_a_group_is_one_request_and_its_later_turns_go_where_its_prompt_is():
    async with two_servers() as scene:
        await scene.assert_no_sample_is_lost_or_stale()
        assert [[body["n"] for body in server.requests] for server in (scene.first, scene.second)] == [[SIZE] * 3] * 2
        await scene.generator.generate(Request((1, 9), 3, 1.0, 77, affinity=1))
        assert scene.second.requests[-1]["seed"] == 77
        await asyncio.gather(*(scene.generator.generate(Request((1,), 3, 0.0, seed, 1)) for seed in range(2)))
        assert [body["n"] for body in scene.second.requests[-2:]] == [1, 1]  # vLLM refuses several greedy replies.


@on_a_loop
async def test_a_server_dies_misses_a_sync_and_comes_back():
    async with two_servers() as scene:
        await kill_under_load(scene)
        await scene.sync(2)
        await scene.assert_no_sample_is_lost_or_stale()
        metrics = scene.generator.take_metrics()
        assert (metrics["servers"], metrics["servers_left_out"], metrics["repeated_requests"]) == (1, 1, 3)
        scene.second.forget_weights()
        await scene.second.start()
        await scene.assert_second_rejoins()
        assert scene.generator.take_metrics()["rejoins"] == 1
        assert "is left out" in scene.warnings[0] and "serves again" in scene.warnings[-1]


@pytest.mark.parametrize("takes_turns", [False, True])
@on_a_loop
async def test_a_server_that_winnow_started_is_restarted_a_limited_number_of_times(takes_turns):
    async with two_servers(launched=True, takes_turns=takes_turns, max_restarts=1) as scene:
        await kill_under_load(scene)
        await scene.assert_second_rejoins()
        scene.second.requests.clear()
        await kill_under_load(scene)
        await until(lambda: scene.pool.servers[1].is_given_up)
        metrics = scene.generator.take_metrics()
        assert (metrics["deaths"], metrics["restarts"], metrics["servers"]) == (2, 1, 1)


@on_a_loop
async def test_no_server_restarts_while_the_trainer_has_the_gpus():
    async with two_servers(launched=True, takes_turns=True) as scene:
        await scene.generator.sleep()
        await scene.second.stop()
        await until(lambda: scene.pool.servers[1].is_restarting)
        await asyncio.sleep(0.2)
        assert scene.second.weights == 1  # A restart would have given it its first weights.
        await scene.sync(2)
        await scene.assert_second_rejoins()


@on_a_loop
async def test_a_server_that_dies_during_a_sync_does_not_fail_it(monkeypatch):
    monkeypatch.setattr(supervision, "HEALTH_PERIOD_SECONDS", math.inf)  # The sync must be the first to notice.
    async with two_servers() as scene:

        async def transfer(_):
            await scene.second.stop()
            await scene.generator.load_folder(Path("2"))
            return lambda sharding: {}

        await scene.generator.update(2, transfer)
        await scene.assert_no_sample_is_lost_or_stale()
        assert scene.generator.take_metrics()["failed_syncs"] == 1


@pytest.mark.parametrize("everywhere", [False, True])
@on_a_loop
async def test_503_for_a_while_uses_up_no_retries(everywhere):
    async with two_servers(max_retries=2) as scene:
        servers = [scene.first, scene.second] if everywhere else [scene.second]
        for server in servers:
            server.interfere = unavailable
        step = asyncio.create_task(scene.assert_no_sample_is_lost_or_stale())
        await until(lambda: len(scene.second.requests) > 20)
        for server in servers:
            server.interfere = None
        await step
        await scene.assert_second_rejoins()


@on_a_loop
async def test_only_the_aborted_reply_is_repeated_with_its_seed():
    async def abort_one(body, reply):
        if body["seed"] == SIZE:
            reply["choices"][2]["finish_reason"] = "abort"

    async with two_servers() as scene:
        scene.second.interfere = abort_one
        await scene.assert_no_sample_is_lost_or_stale()
        assert (scene.first.requests[-1]["seed"], scene.first.requests[-1]["n"]) == (SIZE + 2, 1)
        assert scene.generator.take_metrics()["servers_left_out"] == 0


@on_a_loop
async def test_a_server_that_restarts_without_any_error_serves_nothing_until_it_has_the_weights():
    async with two_servers() as scene:
        scene.second.forget_weights()
        await scene.assert_no_sample_is_lost_or_stale()
        await scene.assert_second_rejoins()
        assert scene.generator.take_metrics()["stale_servers"] == 1


@on_a_loop
async def test_a_server_that_accepts_requests_and_never_answers_loses_them():
    async with two_servers(silence_timeout_s=0.5) as scene:
        scene.second.interfere = never
        await scene.assert_no_sample_is_lost_or_stale()
        assert scene.generator.take_metrics()["hangs"] == 1
        scene.second.interfere = None
        await scene.assert_second_rejoins()


@on_a_loop
async def test_long_replies_are_no_hang():
    async def slow(body, reply):
        if body["max_tokens"] > 1:
            await until(lambda: sum(body["max_tokens"] == 1 for body in scene.second.requests) >= 2)

    async with two_servers(silence_timeout_s=0.5) as scene:
        scene.second.interfere = slow
        await scene.assert_no_sample_is_lost_or_stale()
        assert scene.generator.take_metrics()["servers_left_out"] == 0


@pytest.mark.parametrize(("written", "is_true"), [(None, math.isnan), (math.nan, math.isnan), (-9999.0, math.isinf)])
@on_a_loop
async def test_a_bad_logprob_reaches_the_gate_as_a_number_that_is_not_finite(written, is_true):
    async def spoil(body, reply):
        if body["seed"] == SIZE:
            reply["choices"][0]["logprobs"]["token_logprobs"][1] = written

    async with two_servers() as scene:
        scene.second.interfere = spoil
        logprobs = [value for completion in await scene.generate() for value in completion.logprobs]
        assert is_true(logprobs.pop(3 * SIZE + 1)) and all(map(math.isfinite, logprobs))


@on_a_loop
async def test_with_no_server_left_it_waits_for_the_stated_time():
    async with two_servers(outage_timeout_s=1) as scene:
        await scene.first.stop()
        await scene.second.stop()
        with pytest.raises(GeneratorLost, match=r"No vLLM server is left, after a wait of [1-9]"):
            await scene.generate()


@on_a_loop
async def test_a_request_that_fails_everywhere_is_not_repeated_for_ever():
    async def refuse(body, reply):
        return web.Response(status=500, text="poison") if body["prompt"] == [3] else None

    async with two_servers(max_retries=2) as scene:
        scene.first.interfere = refuse
        scene.second.interfere = refuse
        with pytest.raises(GeneratorLost, match=r"failed 3 times.*HTTP 500: poison"):
            await scene.generate()


@on_a_loop
async def test_a_request_that_is_wrong_is_not_repeated():
    async def refuse(body, reply):
        return web.Response(status=400, text="too long")

    async with two_servers() as scene:
        scene.second.interfere = refuse
        with pytest.raises(RunFailed, match="HTTP 400: too long"):
            await scene.generate()
        assert scene.generator.take_metrics()["repeated_requests"] == 0


@on_a_loop
async def test_a_request_times_out_only_while_the_servers_are_awake():
    async with two_servers(takes_turns=True, max_retries=0) as scene:
        scene.first.interfere = never
        await scene.generator.sleep()
        scene.pool.settings = scene.pool.settings.model_copy(update={"request_timeout_s": 0.05})
        request = asyncio.create_task(scene.generator.generate(Request((1,), 3, 1.0, seed=0)))
        await until(lambda: scene.first.requests)
        await asyncio.sleep(0.2)
        assert not request.done()
        await scene.generator.wake()
        with pytest.raises(GeneratorLost, match=r"no answer in 0\.05 s"):
            await request
