"""Checks out a user's project from a git URL, under `WINNOW_HOME`."""

import os
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from rl_core.config.secrets import scrub
from rl_core.errors import BadInput
from rl_core.system.machine import home

_HISTORY_DEPTH = 500


def is_git_url(project: str) -> bool:
    """Tells whether `project` looks like `scheme://...` or `user@host:...`."""
    return bool(re.match(r"\w[\w+]*://|[\w.-]+@[\w.-]+:", project))


def check_out(project: str, flow_run_id: str) -> Path:
    """Checks out `project`, which is `URL` or `URL#REF`, and returns its folder.

    A flow run that is retried gets the commit that it had the first time.
    """
    projects = home() / "projects"
    link = projects / "by-flow-run" / flow_run_id
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        commit = _fetch(project, projects)
        link.symlink_to(Path("..", commit))
    return link.resolve()


def commit_of(project: Path) -> str | None:
    """Returns the commit that a project's folder has checked out, or None if it is in no repository."""
    with suppress(BadInput, OSError):
        return _git(project, "rev-parse", "HEAD")
    return None


def commits_between(project: Path, url: str | None, good: str, bad: str) -> list[str]:
    """Returns the hash and subject of each commit after `good` up to `bad`, or none if they cannot be had.

    A checkout from `url` holds a single commit, so the history is fetched into a scratch repository.
    """
    log = ("log", "--format=%h %s", "--end-of-options", f"{good}..{bad}")
    with suppress(BadInput, OSError), tempfile.TemporaryDirectory() as scratch:
        if url is None:
            return _git(project, *log).splitlines()
        address, _, reference = url.partition("#")
        _git(scratch, "init", "--bare")
        _git(scratch, "fetch", f"--depth={_HISTORY_DEPTH}", "--no-tags", "--", address, reference or "HEAD")
        return _git(scratch, *log).splitlines()
    return []


def _fetch(project: str, projects: Path) -> str:
    """Fetches one commit into a folder of `projects` that is named by its hash, and returns the hash."""
    url, _, reference = project.partition("#")
    with tempfile.TemporaryDirectory(dir=projects) as scratch:
        _git(scratch, "init", "tree")
        tree = Path(scratch, "tree")
        _git(tree, "fetch", "--depth=1", "--no-tags", "--", url, reference or "HEAD")
        _git(tree, "checkout", "FETCH_HEAD")
        commit = _git(tree, "rev-parse", "HEAD")
        (tree / ".git" / "FETCH_HEAD").unlink()  # it holds the URL, which may hold a credential
        with suppress(OSError):  # another run has this commit already
            tree.rename(projects / commit)
    return commit


def _git(folder: str | Path, *arguments: str) -> str:
    try:
        environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        result = subprocess.run(
            ["git", *arguments], cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise BadInput("The project is a git URL, and git is not installed here.") from None
    if result.returncode:
        raise BadInput(scrub(f"The project cannot be checked out: {result.stderr.strip()}"))
    return result.stdout.strip()
