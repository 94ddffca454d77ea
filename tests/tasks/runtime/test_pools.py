"""A job on a work pool, with a Prefect server that a script stands in for."""

import threading
import uuid
from types import SimpleNamespace

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from rl_core import RunFailed
from rl_core.cluster.jobs import Job
from tasks.runtime import pools
from tests.running import until
from tests.serving import serving

FLOW_RUN = {"id": str(uuid.uuid4()), "flow_id": str(uuid.uuid4())}


class Prefect:
    def __init__(self):
        self.reply = 200, FLOW_RUN | {"state": {"type": "RUNNING"}}
        self.answered = 0
        self.is_up = threading.Event()
        self.is_up.set()
        self.has_stalled = threading.Event()

    def answer(self, method, path, body):
        if not self.is_up.is_set():
            self.has_stalled.set()
        self.is_up.wait()
        self.answered += 1
        return self.reply

    def await_polls(self):
        earlier = self.answered
        until(lambda: self.answered > earlier + 2, pause=0.01)


@pytest.fixture
def prefect():
    return Prefect()


@pytest.fixture
def job(prefect, tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(pools, "_engine_deployment", lambda *_: None)
    monkeypatch.setattr(pools, "run_deployment", lambda *_, **__: SimpleNamespace(id=FLOW_RUN["id"]))
    trainer = Job(name="trainer-0", role="trainer", node=0, gpus=(), command=[])
    with serving(prefect.answer) as url, temporary_settings({PREFECT_API_URL: url}):
        job = pools.PoolJob(trainer, tmp_path / "trainer-0.json", tmp_path / "log", "nodes")
        yield job
        prefect.reply = 404, {}
        prefect.is_up.set()
        job.stop()


def await_failure(job, message):
    with pytest.raises(RunFailed, match=message):
        until(job.check, pause=0.01)


def test_a_check_does_not_wait_for_prefect_and_reports_an_end_once_that_is_back(job, prefect):
    prefect.await_polls()
    prefect.is_up.clear()
    until(prefect.has_stalled.is_set, pause=0.01)
    prefect.reply = 500, {}
    job.check()  # Prefect answers nothing until this has returned.
    prefect.is_up.set()
    prefect.await_polls()
    job.check()
    prefect.reply = 200, FLOW_RUN | {"state": {"type": "CRASHED", "name": "Crashed", "message": "Its pod is gone."}}
    await_failure(job, "trainer-0 on the pool nodes is Crashed. Its pod is gone.")


def test_a_deleted_child_run_fails_the_run(job, prefect):
    prefect.reply = 404, {}
    await_failure(job, "trainer-0 on the pool nodes was deleted")
