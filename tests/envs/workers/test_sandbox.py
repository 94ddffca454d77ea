"""Every program here is bounded, and aims only at files and servers that its test has made."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from rl_core.envs.workers.failures import blame
from rl_core.envs.workers.sandbox import command as sandbox_command
from rl_core.envs.workers.sandbox import process, run
from rl_core.envs.workers.sandbox.limits import SandboxResult, SandboxUnavailable
from rl_core.errors import BadInput
from tests.running import ROOT, alive, until

sandbox = pytest.mark.sandbox
ORDINARY_USER = 60123
PATIENT = {"cpu_seconds": 120, "wall_seconds": 240}
CALLER = """
import dataclasses, json, sys
from rl_core import run_sandboxed
print(json.dumps(dataclasses.asdict(run_sandboxed(**json.loads(sys.argv[1])))))
"""


def as_ordinary_user():
    """Returns a prefix that drops root's privileges, in a view of the files where Python and the checkout are open."""
    if os.getuid():
        return []
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)]
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 1}
    prefix = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL", "--die-with-parent"]
    for folder in sorted(closed):
        prefix += ["--tmpfs", str(folder)]
    for path in needed:
        if closed.intersection(path.parents):
            prefix += sandbox_command._read_only(path, path)
    drop = [f"--reuid={ORDINARY_USER}", f"--regid={ORDINARY_USER}", "--clear-groups", "--inh-caps=-all"]
    return [*prefix, "setpriv", *drop]


class User:
    def __init__(self, prefix):
        self.prefix = prefix

    def start(self, *arguments):
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "SOME_API_KEY": "planted-by-the-test"}
        command = [*self.prefix, sys.executable, "-c", *arguments]
        return subprocess.Popen(command, env=environment, cwd="/", stdout=subprocess.PIPE, text=True)

    def unprotected(self, code):
        return self.start(code).communicate()[0]

    def sandboxed(self, code, **options):
        output, _ = self.start(CALLER, json.dumps(PATIENT | options | {"code": code})).communicate()
        return SandboxResult(**json.loads(output))


@pytest.fixture(params=["root", "ordinary"])
def user(request):
    if request.param == "root" and os.getuid():
        pytest.skip("only root can run the tests as root")
    return User([] if request.param == "root" else as_ordinary_user())


@pytest.fixture
def open_folder():
    """Anyone may write here, so that only the sandbox keeps a program out."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


@pytest.fixture
def fresh_probe():
    run.require_sandbox.cache_clear()
    yield
    run.require_sandbox.cache_clear()


def attempts(**expressions):
    """Returns a program that prints the names of the expressions that work."""
    tries = (f"try: {code}; print({name!r})\nexcept (OSError, KeyError): pass" for name, code in expressions.items())
    return "\n".join(["import os, socket", *tries])


def processes_with(mark):
    return alive(each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or []))


def leaves_a_child(mark, then):
    child = ["-c", "import time; time.sleep(300)", mark]
    return f"import subprocess, sys, time\nsubprocess.Popen([sys.executable, *{child}], start_new_session=True)\n{then}"


@sandbox
def test_a_program_reaches_no_file_server_or_variable_that_it_could_reach_outside(user, open_folder):
    private = open_folder / "private"
    private.write_text("secret")
    private.chmod(0o666)
    written = open_folder / "written"
    abstract = f"\0winnow-test-{uuid.uuid4()}"
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(abstract)
        local.listen()
        program = attempts(
            read=f"open({str(private)!r}).read()",
            read_project=f"open({str(ROOT / 'pyproject.toml')!r}).read()",
            write=f"open({str(written)!r}, 'w').close()",
            tcp=f"socket.create_connection({server.getsockname()})",
            unix=f"socket.socket(socket.AF_UNIX).connect({abstract!r})",
            variable="os.environ['SOME_API_KEY']",
            process=f"os.stat('/proc/{os.getpid()}')",
        )
        result = user.sandboxed(program)
        assert (result.ok, result.stdout, written.exists()) == (True, "", False)
        assert len(user.unprotected(program).split()) == 7


@sandbox
def test_a_program_is_not_root_and_can_write_only_to_its_two_folders(user):
    program = """
import ctypes, os
mounts = [line.split() for line in open("/proc/self/mounts")]
print(sorted(place for _, place, _, flags, *_ in mounts if os.path.isdir(place) and os.access(place, os.W_OK)))
print(os.getuid() != 0, [line.split()[1] for line in open("/proc/self/status") if line.startswith("CapPrm")])
libc = ctypes.CDLL(None)
print(libc.unshare(0x10000000), libc.memfd_create(b"x", 0), libc.shmget(0, 4096, 0o600))
"""
    assert user.sandboxed(program).stdout.splitlines() == ["['/dev/shm', '/tmp']", f"True {['0' * 16]}", "-1 -1 -1"]


@sandbox
@pytest.mark.parametrize(
    ("program", "limits", "exceeded"),
    [
        ("import time\nwhile time.process_time() < 30: pass", {"cpu_seconds": 0.2}, "time"),
        ("import time; time.sleep(120)", {"wall_seconds": 0.3}, "time"),
        ("data = bytearray(200 * 2**20)", {"memory_mib": 100}, "memory"),
        (
            "import os, time; os.fork(); os.fork(); data = b'x' * 40 * 2**20; time.sleep(120)",
            {"memory_mib": 100},
            "memory",
        ),
        ("for _ in range(4096): print('x' * 1023)", {"output_mib": 1}, "output"),
    ],
    ids=["cpu", "wall", "memory", "memory of all", "output"],
)
def test_a_program_ends_at_its_limit(user, program, limits, exceeded):
    result = user.sandboxed(program, **limits)
    assert (result.ok, result.exceeded) == (False, exceeded) and len(result.stdout) <= 2**20


@sandbox
def test_processes_and_files_are_capped(user):
    program = """
import os, time
def count(attempt):
    for done in range(12):
        try:
            attempt(done)
        except OSError:
            return done
def write(number):
    with open(str(number), "wb") as file:
        file.write(bytes(2**20))
print(count(lambda _: os.fork() or time.sleep(120) or os._exit(0)), count(write))
"""
    assert user.sandboxed(program, processes=4, disk_mib=3).stdout == "3 2\n"


@sandbox
def test_a_detached_child_has_ended_when_the_call_returns(user):
    mark = str(uuid.uuid4())
    assert user.sandboxed(leaves_a_child(mark, "print('started')")).stdout == "started\n"
    assert not processes_with(mark)


@sandbox
def test_a_program_ends_when_its_caller_is_killed(user):
    mark = str(uuid.uuid4())
    request = json.dumps({"code": leaves_a_child(mark, "time.sleep(300)"), "wall_seconds": 300})
    with user.start(f"import os; print(os.getpid(), flush=True){CALLER}", request) as caller:
        pid = int(caller.stdout.readline())
        until(lambda: processes_with(mark))
        psutil.Process(pid).kill()
    until(lambda: not processes_with(mark), timeout=120)


@sandbox
def test_a_program_gets_its_input_files_and_packages_and_leaves_no_descriptor_open():
    program = "import numpy, sys; print(input(), open('a/b.txt').read(), numpy.arange(3).sum()); sys.exit('é')"
    run.require_sandbox()
    before = psutil.Process().num_fds()
    result = run.run_sandboxed(program, stdin="ü\n", files={"a/b.txt": b"text"}, **PATIENT)
    assert result == SandboxResult(1, "ü text 3\n", "é\n") and psutil.Process().num_fds() <= before


@sandbox
def test_a_sandbox_that_fails_to_start_is_an_outage_and_not_the_programs_fault(monkeypatch, tmp_path):
    run.require_sandbox()
    missing = ["--ro-bind", str(tmp_path / "missing"), "/missing"]
    arguments = process.sandbox_arguments
    monkeypatch.setattr(process, "sandbox_arguments", lambda *given: [*missing, *arguments(*given)])
    with pytest.raises(SandboxUnavailable, match="missing") as caught:
        run.run_sandboxed("print(1)", **PATIENT)
    assert blame(caught.value) == "outage"


@sandbox
def test_the_probe_notices_a_sandbox_that_shows_private_files(monkeypatch, open_folder, fresh_probe):
    shown = sandbox_command._read_only(open_folder, open_folder)
    arguments = process.sandbox_arguments
    monkeypatch.setattr(tempfile, "tempdir", str(open_folder))
    monkeypatch.setattr(process, "sandbox_arguments", lambda *given: [*shown, *arguments(*given)])
    with pytest.raises(BadInput, match="could read a private file"):
        run.require_sandbox()


@pytest.mark.parametrize(
    ("bwrap", "message"),
    [(None, "apt-get install bubblewrap"), ("echo 'bwrap: No permissions' >&2; exit 1", "No permissions.*namespaces")],
)
def test_nothing_runs_without_a_working_bubblewrap(monkeypatch, tmp_path, fresh_probe, bwrap, message):
    refusing = tmp_path / "bwrap"
    refusing.write_text(f"#!/bin/sh\n{bwrap}\n")
    refusing.chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: bwrap and str(refusing))
    with pytest.raises(BadInput, match=message):
        run.run_sandboxed(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("example", ["code", "sandbox"])
def test_check_refuses_a_recipe_that_needs_a_missing_sandbox(cli, monkeypatch, tmp_path, fresh_probe, example):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = cli("check", ROOT / "examples" / example / "recipe.yaml", "--offline", "--json")
    assert done.status == 2 and "apt-get install bubblewrap" in done.json["error"]


@pytest.mark.parametrize(
    "options",
    [{"files": {"../up": ""}}, {"files": {"/etc/x": ""}}, {"files": {"./main.py": ""}}, {"cpu_seconds": 0}],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(BadInput, match=r"inside its folder|positive"):
        run.run_sandboxed("", **options)
