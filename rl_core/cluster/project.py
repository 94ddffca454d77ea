"""A user's project from a git URL, checked out under `WINNOW_HOME`."""

import os
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from rl_core.config.secrets import scrub
from rl_core.errors import BadInput
from rl_core.system.machine import home


def is_git_url(project: str) -> bool:
    return bool(re.match(r"\w[\w+]*://|[\w.-]+@[\w.-]+:", project))


def check_out(project: str, flow_run_id: str) -> Path:
    """`project` is `URL` or `URL#REF`. A flow run that is retried gets the commit that it had the first time."""
    projects = home() / "projects"
    pin = projects / "by-flow-run" / flow_run_id
    if not pin.exists():
        pin.parent.mkdir(parents=True, exist_ok=True)
        url, _, reference = project.partition("#")
        with tempfile.TemporaryDirectory(dir=projects) as scratch:
            _git(scratch, "init", "tree")
            tree = Path(scratch, "tree")
            _git(tree, "fetch", "--depth=1", "--no-tags", "--", url, reference or "HEAD")
            _git(tree, "checkout", "FETCH_HEAD")
            commit = _git(tree, "rev-parse", "HEAD")
            (tree / ".git" / "FETCH_HEAD").unlink()  # it holds the URL
            with suppress(OSError):  # another run has this commit already
                tree.rename(projects / commit)
        pin.symlink_to(Path("..", commit))
    return pin.resolve()


def _git(folder: str | Path, *arguments: str) -> str:
    try:
        environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        done = subprocess.run(["git", *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    except FileNotFoundError:
        raise BadInput("The project is a git URL, and git is not installed here.") from None
    if done.returncode:
        raise BadInput(scrub(f"The project cannot be checked out: {done.stderr.strip()}"))
    return done.stdout.strip()
