"""Starts one sandbox, watches its limits, and ends all of its processes."""

import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

from rl_core.envs.workers.sandbox.command import NOBODY, is_root, sandbox_arguments
from rl_core.envs.workers.sandbox.limits import MIB, Limit, Limits, SandboxResult, SandboxUnavailable
from rl_core.envs.workers.sandbox.syscalls import seccomp_filter

_POLL_SECONDS = 0.1
_KILLED = 128 + signal.SIGKILL


def run_program(bwrap: str, files: Mapping[str, bytes], stdin: bytes, limits: Limits) -> SandboxResult:
    """Runs `MAIN` among the files. When it returns or raises, no process of the program is left."""
    try:
        with ExitStack() as stack:
            in_memory = partial(_memory_file, stack)
            streams = [in_memory(stdin), in_memory(), in_memory()]
            report = in_memory()
            descriptors = {name: in_memory(content) for name, content in files.items()}
            rules = in_memory(seccomp_filter())
            command = [bwrap, "--seccomp", str(rules), "--json-status-fd", str(report)]
            with ExitStack() as running:
                arguments = sandbox_arguments(descriptors, limits)
                process = _start(command, arguments, streams, [rules, report, *descriptors.values()], running)
                exceeded = _watch(process, streams[1:], limits, running)
            stdout, stderr = (_text(stream, limits.output_mib * MIB) for stream in streams[1:])
            has_run = "exit-code" in _text(report, MIB)  # Bubblewrap reports it only for a program that it started.
    except OSError as error:
        raise SandboxUnavailable(f"The sandbox did not start: {error}") from None
    if exceeded:
        return SandboxResult(_KILLED, stdout, stderr, exceeded)
    if not has_run:
        raise SandboxUnavailable(f"The sandbox did not start: {stderr.strip()[-200:]}")
    is_out_of_memory = process.returncode == 1 and "MemoryError" in stderr.rstrip().rpartition("\n")[2]
    return SandboxResult(process.returncode, stdout, stderr, "memory" if is_out_of_memory else None)


def _start(
    command: list[str], arguments: list[str], streams: list[int], inherited: list[int], stack: ExitStack
) -> subprocess.Popen[bytes]:
    """Starts bubblewrap, which waits until the stack is sure to end the sandbox's first process, and so all."""
    info_reader, info_writer = os.pipe()
    gate_reader, gate_writer = os.pipe()
    gate = stack.enter_context(os.fdopen(gate_writer, "wb", buffering=0))
    info = stack.enter_context(os.fdopen(info_reader, "rb"))
    handshake = ["--info-fd", str(info_writer), "--userns-block-fd" if is_root() else "--block-fd", str(gate_reader)]
    stdin, stdout, stderr = streams
    try:
        process = subprocess.Popen(
            [*command, *handshake, *arguments],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[*inherited, info_writer, gate_reader],
            env={},  # With `--clearenv`, the variables would stay in the memory of bubblewrap's own process.
        )
    finally:
        os.close(info_writer)
        os.close(gate_reader)
    stack.callback(process.wait)
    stack.callback(process.kill)
    if not (started := info.read()):  # It has failed, and says why on standard error.
        process.wait()
        return process
    first = json.loads(started)["child-pid"]
    with suppress(ProcessLookupError, BrokenPipeError):
        stack.callback(_end, os.pidfd_open(first), process)
        if is_root():
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{first}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
        gate.write(b"1")
    return process


def _end(first: int, bwrap: subprocess.Popen[bytes]) -> None:
    """Kills the sandbox's first process. The kernel lets it end only after every other one has."""
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(first, signal.SIGKILL)
    _has_ended(first, seconds=None)
    bwrap.kill()
    bwrap.wait()
    with suppress(ChildProcessError):  # A worker adopts it, and would collect a zombie with each program.
        os.waitid(os.P_PIDFD, first, os.WEXITED)
    os.close(first)


def _watch(process: subprocess.Popen[bytes], outputs: list[int], limits: Limits, stack: ExitStack) -> Limit | None:
    """Waits until the program ends or exceeds a limit. The kernel limits each process, and this limits their sum."""
    if process.returncode is not None:
        return None
    deadline = time.monotonic() + limits.wall_seconds
    ending = os.pidfd_open(process.pid)
    stack.callback(os.close, ending)
    while True:
        has_ended = _has_ended(ending, _POLL_SECONDS)
        if any(os.fstat(output).st_size > limits.output_mib * MIB for output in outputs):
            return "output"
        if has_ended:
            return None
        cpu_seconds, memory = _usage(process.pid)
        if cpu_seconds > limits.cpu_seconds or time.monotonic() > deadline:
            return "time"
        if memory > limits.memory_mib * MIB:
            return "memory"


def _usage(pid: int) -> tuple[float, int]:
    """Returns the CPU time and the bytes of memory of a process's descendants. Shared pages count in each."""
    cpu_seconds = 0.0
    memory = 0
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            memory += process.memory_info().rss
    return cpu_seconds, memory


def _has_ended(process_descriptor: int, seconds: float | None) -> bool:
    poll = select.poll()
    poll.register(process_descriptor, select.POLLIN)
    return bool(poll.poll(None if seconds is None else 1000 * seconds))


def _memory_file(stack: ExitStack, content: bytes = b"") -> int:
    file = stack.enter_context(os.fdopen(os.memfd_create("sandbox"), "r+b"))
    file.write(content)
    file.seek(0)
    return file.fileno()


def _text(descriptor: int, most_bytes: int) -> str:
    size = min(os.fstat(descriptor).st_size, most_bytes)
    return os.pread(descriptor, size, 0).decode(errors="replace")
