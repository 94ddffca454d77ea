"""What `winnow up` listens on, and who gets its password. This file runs last, after the runs that it searches."""

import json
import socket
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from deployments.prefect_server import PrefectApi, find_api
from tests.listeners import open_routes
from tests.running import alive

pytestmark = pytest.mark.deployed


def test_beside_the_servers_only_the_workers_listen_and_they_hang_up_on_a_wrong_token(up):
    family = alive(psutil.Process(up.process.pid).children(recursive=True))
    idle = [process for process in family if "PREFECT__FLOW_RUN_ID" not in process.environ()]
    listening = {each.laddr for process in idle for each in process.net_connections() if each.status == "LISTEN"}
    workers = listening - {("127.0.0.1", urlsplit(url).port) for url in (up.api, up.mlflow_url)}
    assert {address.ip for address in listening} == {"127.0.0.1"} and len(workers) <= 4
    for address in workers:
        with socket.create_connection(address, timeout=60) as connection:
            connection.sendall(b"wrong\n")
            assert connection.recv(1) == b""


def test_prefect_needs_its_password_and_answers_only_its_own_pages(up):
    schema = up.client._client.get("/openapi.json").json()
    assert len(schema["paths"]) > 100 and open_routes(up.api, schema) == {"GET /health", "GET /ready"}
    with connect(f"{up.api.replace('http', 'ws')}/events/in", subprotocols=["prefect"]) as events:
        events.send(json.dumps({"type": "auth", "token": None}))
        with pytest.raises(ConnectionClosed, match="Auth required"):
            events.recv(60)
    for origin, status in ((up.api.removesuffix("/api"), 200), ("https://example.com", 400)):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert httpx.options(f"{up.api}/flow_runs/", headers=headers).status_code == status


def test_commands_find_the_password_and_send_it_to_no_other_server(up, monkeypatch):
    monkeypatch.setenv("WINNOW_HOME", str(up.home))
    for configured in (None, up.api, up.api.replace("127.0.0.1", "localhost")):
        with temporary_settings({PREFECT_API_URL: configured}):
            assert find_api() == PrefectApi(up.api, up.password)
    with temporary_settings({PREFECT_API_URL: up.mlflow_url}):
        assert find_api() == PrefectApi(up.mlflow_url, None)


def test_mlflow_answers_only_its_own_pages_and_runs_no_commands(up):
    def search(**headers):
        url = f"{up.mlflow_url}/api/2.0/mlflow/experiments/search"
        return httpx.post(url, json={"max_results": 1}, headers=headers).status_code

    assert search() == search(Origin=up.mlflow_url) == search(Host="localhost:8", Origin="http://localhost:8") == 200
    assert search(Origin="https://example.com") == search(Origin="http://127.0.0.1:8") == 403
    assert search(Host="example.com") == search(Host="10.0.0.1") == 403
    assert httpx.post(f"{up.mlflow_url}/ajax-api/3.0/mlflow/assistant/message", json={}).status_code == 403


def test_only_a_private_file_holds_the_password(up):
    """It searches the folders, logs and rows in Prefect's database that the runs and child runs have left."""
    secret = up.password.partition(":")[2].encode()
    files = [file for file in up.home.rglob("*") if file.is_file() and not file.is_relative_to(up.home / "prefect/ui")]
    (holder,) = [file for file in files if secret in file.read_bytes()]
    assert holder == up.home / "prefect/password" and holder.stat().st_mode & 0o777 == 0o600
