"""Builds bubblewrap's arguments: what a program sees, who it is, and the limits that the kernel enforces."""

import math
import os
import site
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePath, PurePosixPath

from rl_core.envs.workers.sandbox.limits import MIB, Limits

MAIN = "main.py"
NOBODY = 65534
"""Root's programs run as this user, because root may read any file and has no limit on processes."""

_FOLDER = PurePosixPath("/tmp")
_PACKAGES = PurePosixPath("/packages")
_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share/zoneinfo")
_LINKER_FILES = ("/etc/ld.so.cache", "/etc/alternatives")
_ISOLATION = ("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--new-session")
_OPEN_FILES = 256
_SPARE_CPU_SECONDS = 10
"""The kernel ends a process only if its watcher has not, which can say why."""


def is_root() -> bool:
    return os.getuid() == 0


def sandbox_arguments(files: Mapping[str, int], limits: Limits) -> list[str]:
    """Returns the arguments that run `MAIN`. `files` has a descriptor for each file of the working folder."""
    arguments = [*_ISOLATION, "--hostname", "sandbox", *_python_and_libraries(), "--proc", "/proc", *_devices()]
    for folder in (str(_FOLDER), "/dev/shm"):
        arguments += ["--perms", "0777", "--size", str(limits.disk_mib * MIB), "--tmpfs", folder]
    for name, descriptor in files.items():
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            arguments += ["--perms", "0777", "--dir", str(_FOLDER / parent)]
        arguments += ["--perms", "0666", "--file", str(descriptor), str(_FOLDER / name)]
    arguments += ["--remount-ro", "/", "--chdir", str(_FOLDER)]
    if is_root():
        arguments += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        arguments += ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"]
    return [*arguments, *_prlimit(limits), str(_interpreter()), MAIN]


def _prlimit(limits: Limits) -> list[str]:
    own_processes = 0 if is_root() else 1  # Bubblewrap's first process then has the program's user.
    return [
        "prlimit",
        f"--as={limits.memory_mib * MIB}",
        f"--cpu={math.ceil(limits.cpu_seconds) + _SPARE_CPU_SECONDS}",
        f"--nproc={limits.processes + own_processes}",
        f"--fsize={limits.output_mib * MIB + 1}",  # One byte more shows that the limit was exceeded.
        f"--nofile={_OPEN_FILES}",
        "--core=0",
    ]


def _devices() -> list[str]:
    """Bubblewrap's own `/dev` would let a program use up the machine's terminals."""
    arguments = ["--dir", "/dev", "--symlink", "/proc/self/fd", "/dev/fd"]
    for name in ("null", "zero", "random", "urandom"):
        arguments += ["--dev-bind", f"/dev/{name}", f"/dev/{name}"]
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        arguments += ["--symlink", f"/proc/self/fd/{number}", f"/dev/{name}"]
    return arguments


def _interpreter() -> Path:
    return Path(sys.executable).resolve()


@cache
def _python_and_libraries() -> list[str]:
    """Shows this Python and its packages. No prefix is shown whole, because a project or a home may be one."""
    prefix = Path(sys.base_prefix).resolve()
    own = [_interpreter().parent, prefix / "lib", prefix / "lib64"]
    shown = [*map(Path, _SYSTEM + _LINKER_FILES), *(path for path in own if not any(map(path.is_relative_to, _SYSTEM)))]
    arguments = []
    for path in filter(Path.exists, shown):
        arguments += _read_only(path, path)

    # Where Python would look for packages, it would also run their `.pth` files, which can triple the time to start.
    for path in filter(Path.exists, map(Path, site.getsitepackages([str(prefix)]))):
        arguments += [*_parents(path), "--tmpfs", str(path), "--remount-ro", str(path)]
    places = []
    for index, path in enumerate(filter(Path.exists, map(Path, site.getsitepackages()))):
        places.append(_PACKAGES / str(index))
        arguments += _read_only(path, places[-1])

    variables = {
        "PATH": f"{_interpreter().parent}:/usr/bin:/bin",
        "HOME": str(_FOLDER),
        "LANG": "C.UTF-8",
        "PYTHONPATH": ":".join(map(str, places)),
        "PYTHONHASHSEED": "0",  # The same program prints a set in the same order, and so gets the same reward.
        "OMP_NUM_THREADS": "1",
    }
    for name, value in variables.items():
        arguments += ["--setenv", name, value]
    return arguments


def _read_only(source: Path, place: PurePath) -> list[str]:
    return [*_parents(place), "--ro-bind", str(source), str(place)]


def _parents(place: PurePath) -> list[str]:
    """Makes the folders above a place. Left to itself, bubblewrap would make them for their owner alone."""
    return [argument for parent in reversed(place.parents[:-1]) for argument in ("--dir", str(parent))]
