"""A real rank whose buckets travel over gloo. The file `fault` in the exchange folder spoils one of them."""

import sys
from pathlib import Path

from rl_core.trainer.ranks import rank
from rl_core.trainer.state import broadcast
from tests.weight_sync import gloo

FOLDER = Path(sys.argv[1])


class Faulty(gloo.GlooCommunicator):
    def broadcast(self, tensor, src):
        fault = FOLDER / "fault"
        if src == self.rank and fault.exists():
            kind = fault.read_text()
            fault.unlink()
            if kind == "raise":
                raise OSError("the link is down")
            tensor[0] ^= 1  # This is the lowest bit of one weight.
        super().broadcast(tensor, src)


def open_engine(*arguments, real=broadcast.open_engine, **options):
    gloo.install(Faulty)
    return real(*arguments, **options)


broadcast.open_engine = open_engine
sys.exit(rank.serve(FOLDER, sys.argv[2]))
