from pathlib import Path

import pytest

from rl_core.model.tiny import tiny_model
from rl_core.store.folder import RunFolder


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
