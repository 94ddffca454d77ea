"""A disk that has no room for the log either."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from deployments.cli.display import quiet
from rl_core.errors import RunFailed
from rl_core.model.tiny import tiny_model
from tests.running import NO_REWARD, WINNOW, command

FULL = Path("/dev/full")
ON_A_SMALL_DISK = 'mount -t tmpfs -o "size=$0" tmpfs "$WINNOW_HOME" && exec "$@"'
FILLING = """
import contextlib, os

def reward(completions, trainer_state, **_):
    if trainer_state.global_step == 1:
        with contextlib.suppress(OSError), open(os.environ["WINNOW_HOME"] + "/filler", "ab", buffering=0) as file:
            for _ in range(2**14):
                file.write(bytes(4096))
    return [len(one) for one in completions]
"""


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


@pytest.mark.verify
@pytest.mark.parametrize("size", ["128k", "64m"], ids=["as Prefect's server starts", "in the second step"])
def test_a_run_on_a_disk_that_really_fills_says_so(project, tmp_path, size):
    """The disk is a tmpfs that only this command sees. The command starts its own Prefect server on it."""
    project("filling.py", FILLING)
    (tmp_path / "home").mkdir()
    settings = *NO_REWARD, "env.own.function=filling.py:reward", f"policy.model_name={tiny_model()}"
    on_disk = "unshare", "-rm", "sh", "-c", ON_A_SMALL_DISK, size
    done = command(*on_disk, WINNOW, "train", "smoke", *settings, WINNOW_HOME=tmp_path / "home", PREFECT_API_URL="")
    assert done.status == 1 and "The disk is full" in done.err and "Traceback" not in done.err, done.err
