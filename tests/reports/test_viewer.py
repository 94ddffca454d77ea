"""The viewer's server, without a browser."""

import json
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.reports.viewing import viewing
from tests.running import ROOT


@pytest.fixture(scope="module")
def url(gated_run):
    with viewing(gated_run) as url:
        yield httpx.URL(url)


def ask(url, route, **parameters):
    headers = {"Authorization": f"Bearer {url.params['token']}"}
    return httpx.get(url.join(f"/api/{route}"), params=parameters, headers=headers, timeout=None, trust_env=False)


@pytest.mark.parametrize("path", ["/", "/?token=wrong", "/api/run", "/api/list?token=é", "/api/none"])
def test_nothing_of_the_run_is_sent_without_the_token(gated_run, url, path):
    response = httpx.get(url.join(path), timeout=None, trust_env=False)
    assert response.status_code == 401 and gated_run.path.name not in response.text


@pytest.mark.parametrize(
    ("route", "parameters", "complaint"),
    [
        ("list", {"step": "x"}, "step should be a valid integer"),
        ("list", {"page": 10**30}, "page"),
        ("list", {"order": "any"}, "no order any, only newest"),
        ("sample", {"step": 9, "id": "a"}, "no step 9"),
        ("group", {"step": 1, "id": "a"}, "Step 1 has no sample a"),
        ("image", {"hash": "../manifest"}, "hash"),
        ("image", {"hash": "0" * 16}, "is not in"),
    ],
)
def test_a_bad_request_gets_its_cause(url, route, parameters, complaint):
    response = ask(url, route, **parameters)
    assert response.status_code == 400 and complaint in response.json()["error"]


def test_a_port_that_is_taken_is_refused(cli, gated_run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("view", gated_run.path, "--port", taken.getsockname()[1])
    assert done.status == 2 and "--port 0 picks a free one" in done.err


@pytest.mark.slow
def test_the_command_listens_on_loopback_changes_nothing_and_ends_on_ctrl_c(gated_run):
    def files():
        return {file: file.stat().st_mtime_ns for file in gated_run.path.rglob("*")}

    before = files()
    command = [sys.executable, "-m", "deployments.cli", "view", gated_run.path, "--port", "0", "--json"]
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            url = httpx.URL(json.loads(process.stdout.readline())["url"])
            assert ask(url, "list").json()["total"] == 192
            assert ask(url, "findings").json()["samples"] == 192
            assert "winnow up" in ask(url, "run").json()["mlflow"]
            listening = [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate() == (b"", b"") and process.returncode == 0
    assert listening == [("127.0.0.1", url.port)] and files() == before
