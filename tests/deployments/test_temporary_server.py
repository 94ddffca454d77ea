"""The Prefect server that a command starts for itself. The session's server is one."""

import os

import httpx
import pytest
from prefect import flow, get_client
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings
from prefect.states import Running, Suspended

from deployments.prefect_server import find_api
from tasks.runtime import interruption
from tests.listeners import open_routes


def test_it_needs_a_password_that_is_in_no_file(prefect_server, home):
    user, _, secret = os.environ["PREFECT_API_AUTH_STRING"].partition(":")
    for route in ("/flows/", "/deployments/", "/flow_runs/", "/block_documents/"):
        assert not open_routes(prefect_server, {"paths": {route: ["post"]}})
    assert httpx.get(f"{prefect_server}/hello", auth=(user, secret)).is_success
    files = [*home.glob("prefect/*"), *home.glob("logs/*")]
    assert not [file for file in files if file.is_file() and secret.encode() in file.read_bytes()]


def test_a_wrong_password_is_bad_input(prefect_server, cli):
    with temporary_settings({PREFECT_API_AUTH_STRING: "winnow:wrong"}):
        done = cli("deploy")
    assert done.status == 2 and "Set PREFECT_API_AUTH_STRING" in done.err


def test_a_suspension_is_noticed_without_its_event(prefect_server, monkeypatch):
    monkeypatch.setattr(interruption, "_POLL_SECONDS", 0.05)
    with get_client(sync_client=True) as client:
        flow_run = client.create_flow_run(flow(lambda: None, name="suspended"), state=Running())
        monkeypatch.setenv("PREFECT__FLOW_RUN_ID", str(flow_run.id))
        with interruption.polling_suspension() as seen:
            assert not seen.wait(0.2)
            client.set_flow_run_state(flow_run.id, Suspended(), force=True)
            assert seen.wait(60)


@pytest.mark.parametrize("files", [(), ("up.lock",)])
def test_a_server_at_the_address_of_an_ended_stack_is_not_taken_for_it(prefect_server, tmp_path, monkeypatch, files):
    monkeypatch.setenv("WINNOW_HOME", str(tmp_path))
    (tmp_path / "prefect").mkdir()
    for name in ("prefect/address", "prefect/password", *files):
        (tmp_path / name).write_text(prefect_server)
    with temporary_settings({PREFECT_API_URL: None}):
        assert find_api() is None
