import socket
import subprocess
import urllib.request

import httpx
import pytest
import requests

from rl_core.envs.workers.failures import Doubt, blame, blame_of_program, doubt_about
from tests.envs.judge import judge


def blame_for(function, *arguments):
    with pytest.raises(Exception) as raised:
        function(*arguments)
    return blame(raised.value)


def with_httpx(url):
    httpx.get(url, trust_env=False, timeout=0.2 if "silent" in url else 30).raise_for_status()


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=0.2 if "silent" in url else 30).raise_for_status()


def with_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=0.2 if "silent" in url else 30)


def wrapped(url):
    try:
        with_urllib(url)
    except OSError:
        raise RuntimeError("no verdict") from None


def grouped(url):
    with pytest.raises(OSError) as raised:
        with_urllib(url)
    raise ExceptionGroup("judges", [raised.value])


@pytest.mark.parametrize("ask", [with_httpx, with_requests, with_urllib, wrapped, grouped])
def test_an_outage_is_told_from_a_refusal(ask):
    with judge() as url, socket.socket() as deaf, socket.create_server(("127.0.0.1", 0)) as silent:
        deaf.bind(("127.0.0.1", 0))
        down = [f"{url}/429", f"{url}/503", f"http://127.0.0.1:{deaf.getsockname()[1]}"]
        down.append(f"http://127.0.0.1:{silent.getsockname()[1]}/silent")
        assert [blame_for(ask, address) for address in down] == ["outage"] * 4
        assert [blame_for(ask, f"{url}/{status}") for status in (401, 404)] == ["denied", "code"]


@pytest.mark.parametrize("reply", ["raise ConnectionError", "def f(): raise OSError('connection refused')\nf()"])
def test_generated_code_cannot_pass_for_an_outage(reply):
    assert blame_for(exec, reply, {}) == "reply"


def test_a_status_that_the_code_never_checked_is_found():
    def careless(url):
        response = httpx.get(url, trust_env=False)
        return response.json()["score"]

    with judge() as url:
        assert [blame_for(careless, f"{url}/{status}") for status in (502, 200)] == ["outage", "unknown"]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (subprocess.TimeoutExpired("tests", 1), "timeout"),
        (RuntimeError("the judge answered HTTP 503"), "outage"),
        (ValueError("expected 503 items"), "unknown"),
        (FileNotFoundError(2, "No such file"), "unknown"),
        (NameError("name 'rate_limit' is not defined"), "code"),
    ],
    ids=repr,
)
def test_other_errors(error, expected):
    assert blame(error) == expected


def test_a_reply_cannot_pass_its_error_off_as_an_outage():
    assert blame(ValueError("invalid literal: 'connection refused'"), "connection refused") == "reply"
    assert blame(ValueError(str({"status": 503})), '{"status": 503}') != "outage"


def test_only_the_words_that_no_reply_has_said_make_a_programs_failure_an_outage():
    last_words = "ValueError: 'ConnectionError' after HTTP 503"
    replies = ["", "ConnectionError", "ConnectionError\nhttp 503"]
    assert [blame_of_program(last_words, each) for each in replies] == ["outage", "outage", "unknown"]


def test_an_outage_is_in_doubt_only_if_it_rests_on_words():
    assert doubt_about(ValueError("rate limit"), "") == Doubt(["rate limit"], "unknown")
    assert doubt_about(ConnectionRefusedError("rate limit"), "").otherwise == "outage"
