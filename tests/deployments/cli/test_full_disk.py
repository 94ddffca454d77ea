"""A disk that has no room for the log either."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from deployments.cli.display import quiet
from rl_core.errors import RunFailed

FULL = Path("/dev/full")


def test_a_log_that_cannot_be_written_means_a_full_disk_and_does_not_spill_into_the_result(capfd, monkeypatch):
    with open(1, "w", closefd=False) as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        with pytest.raises(RunFailed, match=r"^The disk is full"), quiet(FULL):
            print("a library's chatter", flush=True)
        print("the result")
    assert capfd.readouterr().out == "the result\n"


def test_a_child_that_ends_without_a_word_is_blamed_on_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(RunFailed, match=r"^The disk is full at .* The server ended"), quiet(tmp_path / "log"):
        raise RunFailed("The server ended with status 3.")
