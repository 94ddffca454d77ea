from pathlib import Path

import pyarrow.parquet as pq
import pytest

from rl_core.model.tiny import tiny_model
from rl_core.store.folder import RunFolder
from tests.rollout.scripted import Scripted


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder, in which `project(name, text)` writes a file."""
    tiny_model()
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture
def winnow(cli, prefect_server, project, monkeypatch):
    """The `winnow` command in this process, for commands that start a flow."""
    monkeypatch.setenv("GLIBC_TUNABLES", "")  # Otherwise the command would start its process again.
    monkeypatch.setattr("rl_core.reports.report.run_charts", lambda *_: [])
    return cli


@pytest.fixture
def trained(winnow):
    """Runs `winnow train`, and returns the run. What it has printed is in `trained.said`."""

    def trained(*arguments):
        done = winnow("train", *arguments, "--json")
        assert done.status == 0, done.err
        trained.said = done.err
        return RunFolder(Path(done.json["run_dir"]))

    return trained


@pytest.fixture
def evaluated(winnow, home, monkeypatch):
    """Runs `winnow eval` on a generator that follows a script, and returns the stored replies.

    How the command ended is in `evaluated.done`.
    """

    def evaluated(script, *arguments):
        monkeypatch.setattr("rl_core.run.generator._open_embedded", lambda plan, _: Scripted(plan.chat, script))
        earlier = set(home.glob("evaluations/*"))
        evaluated.done = winnow("eval", *arguments, "--json")
        files = [file for folder in set(home.glob("evaluations/*")) - earlier for file in folder.glob("*/*.parquet")]
        assert len(files) == 1, evaluated.done.err
        return pq.read_table(files[0]).to_pylist()

    return evaluated
