"""Runs many trainers on the same few processes. Starting ranks costs far more than a tiny model's step does."""

import os
import pickle
import sys
import traceback
from pathlib import Path

from torch.distributed import FileStore, distributed_c10d
from torch.multiprocessing.spawn import start_processes

from tests.running import ROOT, command


def run_on_ranks(ranks, jobs, folder):
    """Has every rank call each `function(case, torchrun=True)` of `jobs`, a dict of such pairs.

    Returns a function that gives a job's results by rank, or fails with the ranks' log.
    """
    (folder / "jobs").write_bytes(pickle.dumps(list(jobs.values())))
    done = command(sys.executable, "-m", __name__, ranks, folder, cwd=ROOT, timeout=1800)

    def results(key):
        files = [folder / f"result-{list(jobs).index(key)}-{rank}" for rank in range(ranks)]
        assert all(map(Path.exists, files)), done.err[-6000:]
        return [pickle.loads(file.read_bytes()) for file in files]

    return results


def _run_rank(rank, ranks, jobs, folder):
    os.environ["LOCAL_RANK"] = "0"
    for number, (function, case) in enumerate(jobs):
        store = FileStore(str(folder / f"store-{number}"), ranks)
        # This replaces the meeting that torchrun would arrange.
        distributed_c10d.rendezvous = lambda *_, store=store, **__: iter([(store, rank, ranks)])
        try:
            result = function(case, torchrun=True)
        except Exception:
            traceback.print_exc()  # The other rank's error, which this one causes, may be the one that is raised.
            raise
        (folder / f"result-{number}-{rank}").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    ranks, folder = int(sys.argv[1]), Path(sys.argv[2])
    jobs = pickle.loads((folder / "jobs").read_bytes())
    # Forked ranks share this process's imports. If one fails, the others are ended.
    start_processes(_run_rank, (ranks, jobs, folder), ranks, start_method="fork")
