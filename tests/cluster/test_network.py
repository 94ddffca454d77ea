import asyncio
import os
from contextlib import closing
from types import SimpleNamespace

import httpx
import psutil
import pytest

from rl_core import RunFailed
from rl_core.cluster import jobs
from rl_core.cluster.children import ProcessMonitor, answers, free_port
from rl_core.cluster.jobs import Job, Jobs, job_environment
from rl_core.cluster.network import bypass_proxies_on_loopback
from rl_core.config.cluster import Cluster
from rl_core.config.environments import NemoGym
from rl_core.envs.gym import servers
from rl_core.envs.gym.environment import connect_gym
from tests.serving import serving

JOB = Job(name="vllm-0", role="generator", node=0, gpus=(), command=["sleep", "600"])


def test_gloo_gets_the_interface_that_has_the_jobs_address_unless_the_user_chose_one(monkeypatch):
    addresses = {"lo": ["127.0.0.1"], "eth0": ["192.0.2.70"], "ib0": ["fe80::1", "192.0.2.7"]}
    entries = {name: [SimpleNamespace(address=each) for each in own] for name, own in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    assert job_environment(JOB, "192.0.2.7")["GLOO_SOCKET_IFNAME"] == "ib0"
    assert job_environment(JOB, "127.0.0.1")["GLOO_SOCKET_IFNAME"] == "lo"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    assert job_environment(JOB, "192.0.2.7")["GLOO_SOCKET_IFNAME"] == "eth0"


def test_a_job_ends_at_once_if_the_flows_loopback_is_not_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "loopback_identity", lambda: "another host")
    with closing(ProcessMonitor()) as monitor, pytest.raises(RunFailed, match=r"another host.*Set cluster\.address"):
        started = Jobs(tmp_path / "exchange", tmp_path, Cluster(), monitor)
        started.start(JOB)
        started.address(JOB.name)


@pytest.fixture
def behind_proxy(monkeypatch):
    """Yields the address of a healthy server, while `http_proxy` names a proxy that answers 502."""
    with serving(lambda *_: (502, {})) as proxy, serving(lambda *_: (200, {})) as server:
        monkeypatch.setenv("http_proxy", proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "example.com")
        assert httpx.get(server).status_code == 502
        yield server


def test_health_checks_pass_a_proxy_by(behind_proxy):
    assert answers(behind_proxy)
    assert servers._answers(SimpleNamespace(url=behind_proxy), "token")


def test_gyms_agents_are_called_without_a_proxy(behind_proxy, tmp_path):
    settings = NemoGym(agents={"simple": behind_proxy}, token="a-long-enough-token", port=free_port())

    async def status():
        async with connect_gym(settings, tmp_path) as environment:
            return (await environment.client.post(f"{behind_proxy}/run")).status_code

    assert asyncio.run(status()) == 200


def test_the_clients_of_prefect_and_mlflow_reach_loopback_and_keep_the_users_exceptions(behind_proxy, cli):
    from mlflow.utils.rest_utils import MlflowHostCreds, http_request
    from prefect.client.orchestration import SyncPrefectClient

    assert cli("--version").status == 0
    with SyncPrefectClient(behind_proxy) as client:
        assert client.hello().status_code == 200
    assert http_request(MlflowHostCreds(behind_proxy), "/health", "GET", max_retries=0).status_code == 200
    bypass_proxies_on_loopback()
    assert os.environ["no_proxy"] == os.environ["NO_PROXY"] == "example.com,127.0.0.1,localhost"
