"""The documented way into the sandbox, and the probe without which it runs nothing."""

import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from rl_core.envs.workers.sandbox.command import MAIN
from rl_core.envs.workers.sandbox.limits import MIB, Limits, SandboxResult, SandboxUnavailable
from rl_core.envs.workers.sandbox.process import run_program
from rl_core.errors import BadInput

_INSTALL = "Install bubblewrap 0.8 or later: `apt-get install bubblewrap`, or conda-forge's `bubblewrap`."
_ALLOW = "It needs bubblewrap 0.8 or later, util-linux and the right to make user namespaces: see docs/rewards.md."
_PROBE_LIMITS = Limits(cpu_seconds=60, wall_seconds=300, processes=1)
_PROBE = """
import _socket, os

def works(attempt):
    try:
        attempt()
    except OSError:
        return False
    return True

file, port = input(), int(input())
attempts = dict(
    read_a_private_file=lambda: open(file),
    reach_a_server=lambda: _socket.socket().connect(("127.0.0.1", port)),
    exceed_its_processes=lambda: os.fork() or os._exit(0),
)
print(", ".join(name.replace("_", " ") for name, attempt in attempts.items() if works(attempt)))
"""


def run_sandboxed(
    code: str, *, stdin: str | bytes = "", files: Mapping[str, str | bytes] | None = None, **limits: Any
) -> SandboxResult:
    """Runs Python source as a script, in a folder that holds only `files`. `limits` are the fields of `Limits`.

    Whatever the program does is in the result. An exception means that it has not run.
    """
    checked = Limits(**limits)
    contents = {_file_name(name): _as_bytes(content) for name, content in (files or {}).items()}
    contents[MAIN] = _as_bytes(code)
    if sum(map(len, contents.values())) > checked.disk_mib * MIB:
        raise BadInput(f"The program and its files are larger than disk_mib, which is {checked.disk_mib}.")
    return run_program(require_sandbox(), contents, _as_bytes(stdin), checked)


@cache
def require_sandbox() -> str:
    """Returns bubblewrap's path, once a program in it has failed to get out. Otherwise it raises `BadInput`."""
    if sys.platform != "linux":
        raise BadInput("Generated code runs only in a sandbox, which needs Linux.")
    bwrap = shutil.which("bwrap") or shutil.which("bwrap", path=Path(sys.executable).parent)
    if bwrap is None:
        raise BadInput(f"Generated code runs only in a sandbox, and there is no `bwrap` on PATH. {_INSTALL}")
    with tempfile.NamedTemporaryFile() as private, socket.create_server(("127.0.0.1", 0)) as server:
        os.fchmod(private.fileno(), 0o644)  # Only the sandbox must hide it, and not its permissions.
        targets = f"{private.name}\n{server.getsockname()[1]}\n"
        try:
            result = run_program(bwrap, {MAIN: _PROBE.encode()}, targets.encode(), _PROBE_LIMITS)
        except SandboxUnavailable as error:
            raise BadInput(f"{str(error).rstrip('.')}. {_ALLOW}") from None
    if not result.ok:
        raise BadInput(f"Python does not run in the sandbox: {result.stderr.strip()[-200:]}. {_ALLOW}")
    if escapes := result.stdout.strip():
        raise BadInput(f"The sandbox is not safe here: a program in it could {escapes}. {_ALLOW}")
    return bwrap


def _file_name(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or path.parts[0] == MAIN:
        raise BadInput(f"A file for the sandbox needs a path inside its folder, other than {MAIN}, and not {name!r}.")
    return str(path)


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content
