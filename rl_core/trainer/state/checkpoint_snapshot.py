"""A copy of one rank's part of a checkpoint in main memory, which another thread writes while training goes on."""

import socket
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import UntypedStorage
from torch.distributed import ProcessGroup

from rl_core.system.memory import available_bytes
from rl_core.trainer.state.checkpoint_files import Contents, without_duplicates, write_contents

MEMORY_SHARE = 0.5
"""A host's snapshots may take this share of its available memory. The next step needs some of the rest."""


@dataclass(frozen=True)
class Need:
    """The bytes of one rank's snapshot, and those that its host has available."""

    host: str
    needed: int
    available: int


class Snapshot:
    """Shares no memory with the trainer, so that neither an update nor an offload can change what is written."""

    def __init__(self) -> None:
        self._held: tuple[Contents, ProcessGroup] | None = None
        self._using_group = threading.Lock()

    def take(self, contents: Contents, group: ProcessGroup) -> str | None:
        """Copies what this rank is to write, unless any host lacks the memory. It then returns the reason."""
        with self.discarded():
            own = without_duplicates(contents, group)
            need = Need(socket.gethostname(), sum(piece.data.nbytes for piece in own.pieces), available_bytes())
            needs: list[Any] = [None] * group.size()
            dist.all_gather_object(needs, need, group)
            if reason := shortage(needs):
                return reason
            copies = [replace(piece, data=piece.data.to("cpu", copy=True)) for piece in own.pieces]
            self._held = replace(own, pieces=copies), group
        return None

    def write(self, folder: Path) -> None:
        """Returns when the checkpoint is complete, and frees the copy. After an error, it can be called again."""
        with self._using_group:
            assert self._held, "No snapshot has been taken."
            contents, group = self._held
            write_contents(folder, contents, group)
            self._free()

    @contextmanager
    def discarded(self) -> Iterator[None]:
        """Waits for a write that is under way, frees the copy, and leaves the ranks' group to the block."""
        with self._using_group:
            self._free()
            yield

    def _free(self) -> None:
        """Empties the tensors, because the traceback of a failed write may still refer to them."""
        for piece in self._held[0].pieces if self._held else []:
            piece.data.set_(UntypedStorage())
        self._held = None


def shortage(needs: Iterable[Need]) -> str | None:
    """Describes the first host on which the ranks' snapshots do not fit together, if there is one."""
    by_host = defaultdict(list)
    for need in needs:
        by_host[need.host].append(need)
    for host, ranks in by_host.items():
        needed = sum(rank.needed for rank in ranks)
        available = min(rank.available for rank in ranks)
        if needed > MEMORY_SHARE * available:
            return (
                f"a snapshot needs {needed / 2**30:.3g} GiB on {host}, "
                f"which is over {MEMORY_SHARE:.0%} of the {available / 2**30:.3g} GiB available there"
            )
    return None
