"""Finds how much more main memory this process may use."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class _Hierarchy:
    """The names of the memory controller's files, in one version of Linux's control groups."""

    mount: str
    limit: str
    usage: str
    statistic_prefix: str


_BY_CONTROLLER = {
    "": _Hierarchy("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": _Hierarchy("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_bytes(root: Path = Path("/")) -> int:
    """Returns the host's available memory, or less if a container's or a Slurm job's limit is nearer."""
    amounts = [psutil.virtual_memory().available]
    for folder, hierarchy in _control_groups(root):
        with suppress(OSError, ValueError, KeyError):  # A group without a limit has no such file, or says "max".
            amounts.append(_room_in(folder, hierarchy))
    return max(min(amounts), 0)


def _control_groups(root: Path) -> Iterator[tuple[Path, _Hierarchy]]:
    """Yields the folders of this process's groups, and those of the groups that contain them."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controller, path = line.split(":", 2)
        if hierarchy := _BY_CONTROLLER.get(controller):
            own = Path(path.lstrip("/"))
            for group in [own, *own.parents]:
                yield root / hierarchy.mount / group, hierarchy


def _room_in(folder: Path, hierarchy: _Hierarchy) -> int:
    """Counts the page cache as room, because the kernel reclaims it before it ends a process."""
    limit = int((folder / hierarchy.limit).read_text())
    usage = int((folder / hierarchy.usage).read_text())
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    cache = sum(int(statistics[hierarchy.statistic_prefix + name]) for name in ("active_file", "inactive_file"))
    return limit - usage + cache
