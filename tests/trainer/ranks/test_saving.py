from multiprocessing import Pipe

import pytest

from rl_core import RunFailed
from rl_core.trainer.ranks import saving, wire
from rl_core.trainer.ranks.saving import save_on_ranks


def test_a_rank_that_dies_is_named_although_another_still_writes(tmp_path):
    (first, _still_writing), (second, dead) = Pipe(), Pipe()
    dead.close()
    with pytest.raises(RunFailed, match="Trainer rank 1 died"):
        save_on_ranks({0: first, 1: second}, tmp_path, hang_timeout_s=600)


def test_a_folder_that_stops_growing_is_a_hang(tmp_path):
    line, _silent = Pipe()
    with pytest.raises(RunFailed, match=r"wrote nothing for 0.01 s \(cluster.hang_timeout_s\)"):
        save_on_ranks({0: line}, tmp_path, hang_timeout_s=0.01)


def test_a_folder_that_grows_is_no_hang(tmp_path, monkeypatch):
    line, rank = Pipe()

    def wait_while_a_file_is_written(lines, timeout):
        files = len(list(tmp_path.iterdir()))
        if files == 3:
            wire.send(rank, error=None)
            return lines
        (tmp_path / f"{files}.distcp").write_text("data")
        return []

    monkeypatch.setattr(saving, "wait", wait_while_a_file_is_written)
    save_on_ranks({0: line}, tmp_path, hang_timeout_s=1)
    assert wire.receive(rank) == {"path": str(tmp_path)} and not line.poll()
