"""What a sandboxed program may use, and what came of running it."""

import math
from dataclasses import dataclass
from typing import Literal

from rl_core.errors import BadInput, RunFailed

MIB = 2**20

type Limit = Literal["time", "memory", "output"]


class SandboxUnavailable(RunFailed):
    """The sandbox did not start, which says nothing about the program. In a reward, it counts as an outage."""


@dataclass(frozen=True)
class Limits:
    cpu_seconds: float = 5
    """For all of the program's processes together."""
    wall_seconds: float = 20
    memory_mib: int = 1024
    """For the address space of each process, and for the memory that all of them use together."""
    processes: int = 16
    """Threads count too."""
    output_mib: int = 16
    """For standard output, for standard error and for each file."""
    disk_mib: int = 64
    """For each of the two folders that can be written."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_time = name.endswith("seconds")
            if not isinstance(value, int | float if is_time else int) or not 0 < value < math.inf:
                raise BadInput(f"{name} should be a positive {'number' if is_time else 'integer'}, not {value!r}.")


@dataclass(frozen=True)
class SandboxResult:
    status: int
    """The exit status. After a signal, it is 128 plus the signal's number."""
    stdout: str
    stderr: str
    exceeded: Limit | None = None
    """The limit that the program ran into, if that ended it."""

    @property
    def ok(self) -> bool:
        return self.status == 0 and self.exceeded is None
