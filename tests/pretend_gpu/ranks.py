"""Two ranks on a pretend GPU each: `python -m tests.pretend_gpu.ranks FILE` runs a pickled list of cases."""

import os
import pickle
import sys
from pathlib import Path

from torch.distributed import FileStore, distributed_c10d
from torch.multiprocessing.spawn import start_processes

from tests.pretend_gpu.cases import run_case

RANKS = 2


def run_rank(rank, cases):
    os.environ["LOCAL_RANK"] = "0"
    for case in cases:
        store = FileStore(str(case.folder / "store"), RANKS)
        # This replaces the meeting that torchrun would arrange.
        distributed_c10d.rendezvous = lambda *_, store=store, **__: iter([(store, rank, RANKS)])
        outcome = run_case(case, torchrun=True)
        (case.folder / f"outcome-{rank}").write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    # Forked ranks share this process's imports. If one fails, the other is ended.
    start_processes(run_rank, (pickle.loads(Path(sys.argv[1]).read_bytes()),), RANKS, start_method="fork")
