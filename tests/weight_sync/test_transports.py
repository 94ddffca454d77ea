"""The order of a sync's steps, and faults in the middle of one, with a real trainer and scripted servers."""

from concurrent.futures import wait
from contextlib import closing, contextmanager
from functools import partial

import pytest

from rl_core.cluster.event_loop import EventLoop
from rl_core.generator.protocol import Request
from rl_core.generator.vllm import client, supervision
from rl_core.run.engines import Engines
from rl_core.run.generator import open_generator
from rl_core.run.plan import plan_run
from rl_core.step.schedule import PLAIN
from rl_core.weight_sync.ipc import IpcTransport
from tests.builders import local_trainer, recipe
from tests.generator.vllm.scripted_server import ScriptedServer, running
from tests.generator.vllm.test_pool import Restartable
from tests.running import until


class Recording(ScriptedServer):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.fails_at = None

    async def _answer(self, request):
        self.calls.append(request.path)
        if request.path == self.fails_at:
            raise RuntimeError("out of memory")
        return await super()._answer(request)


class Stoppable(Restartable):
    is_stopped = False

    def stop(self):
        self.is_stopped = True

    def why_ended(self):
        return "it was stopped" if self.is_stopped else None

    def restart(self):
        self.server.forget_weights()
        self.server.fails_at = None
        self.is_stopped = False


@pytest.fixture(scope="module")
def trainer():
    with local_trainer(recipe()) as trainer:
        yield trainer


@pytest.fixture
def calls(trainer, monkeypatch):
    """A scripted server reports no parameters, so the trainer expects none."""
    calls = []
    monkeypatch.setattr(trainer, "checksums", lambda request: calls.append("checksums") or {})
    monkeypatch.setattr(supervision, "PERIOD_SECONDS", 0.01)
    monkeypatch.setattr(client, "RETRY_PAUSE_SECONDS", 0.01)
    return calls


@contextmanager
def engines_with(count, trainer, calls):
    async def process_of(server):
        return Stoppable(server)

    config = recipe()
    plan = plan_run(config)
    with closing(EventLoop()) as loop:
        servers = [loop.enter(running(Recording(calls))) for _ in range(count)]
        processes = [loop.run(partial(process_of, server)) for server in servers]
        generator = open_generator(config.policy, plan, processes, loop)
        engines = Engines(plan, PLAIN, loop, trainer, generator, IpcTransport(trainer, generator))
        engines.sync(0)
        yield engines, servers


def test_the_trainer_hashes_once_for_all_servers_and_before_they_pause(trainer, calls):
    with engines_with(4, trainer, calls) as (engines, _):
        calls.clear()
        engines.sync(1)
    assert [call for call in calls if call in ("checksums", "/pause")] == ["checksums", *["/pause"] * 4]


@pytest.mark.parametrize("route", ["/start_weight_update", "/update_weights", "/finish_weight_update"])
def test_the_only_server_fails_in_an_update_and_is_restarted_and_served_within_the_step(trainer, calls, route):
    with engines_with(1, trainer, calls) as (engines, (server,)):
        server.fails_at = route
        engines.sync(1)
        generating = engines.loop.submit(partial(engines.generator.generate, Request((5,), 1, 1.0, seed=0)))
        completion = engines.loop.wait(generating, engines.catch_up)
        metrics = engines.generator.take_metrics()
    assert (metrics["failed_syncs"], metrics["restarts"], metrics["rejoins"]) == (1, 1, 1)
    assert completion.weight_version == 1 and server.label.endswith("-1")
    assert calls.count("/init_weight_transfer_engine") == 2


def test_a_sync_does_not_wait_for_requests_that_wait_for_it_and_a_busy_trainer_is_no_outage(trainer, calls):
    with engines_with(1, trainer, calls) as (engines, (server,)):
        pool = engines.generator.pool
        server.fails_at = "/update_weights"
        engines.sync(1)
        until(lambda: engines.generator.awaits_sync)
        settings = pool.settings
        pool.settings = settings.model_copy(update={"outage_timeout_s": 1})
        generating = engines.loop.submit(partial(engines.generator.generate, Request((5,), 1, 1.0, seed=0)))
        assert not wait([generating], timeout=1.5).done
        pool.settings = settings
        engines.sync(2)
        assert engines.loop.wait(generating).token_ids and server.label.endswith("-2")
