"""Measures `winnow view`, by asking its server what the page asks."""

import json
import subprocess
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.measure import WINNOW, seconds_of
from benchmarks.synthetic import PLANTED_PHRASE
from rl_core.store.folder import RunFolder

_FILES = ("style.css", "main.js", "state.js", "parts.js", "passages.js", "views.js")


def view(run: RunFolder) -> dict[str, float]:
    """`seconds` is from the command's start to the first page's last answer. The peak includes all later questions."""
    start = time.perf_counter()
    with psutil.Popen([WINNOW, "view", run.path, "--port", "0", "--json"], stdout=subprocess.PIPE) as process:
        try:
            url = httpx.URL(json.loads(process.stdout.readline())["url"])
            figures = {"start_seconds": time.perf_counter() - start}
            figures |= _browse(url)
            figures["seconds"] = figures["start_seconds"] + figures["page_seconds"]
            return figures | {"peak_gib": _peak_gib(process.pid)}
        finally:
            process.terminate()


def _browse(url: httpx.URL) -> dict[str, float]:
    headers = {"Authorization": f"Bearer {url.params['token']}"}
    with httpx.Client(base_url=url.copy_with(query=None), headers=headers, timeout=None, trust_env=False) as client:

        def ask(route: str, **parameters: object) -> dict:
            return client.get(f"api/{route}", params=parameters).raise_for_status().json()

        start = time.perf_counter()
        for path in ("", *(f"static/{name}" for name in _FILES)):
            client.get(path).raise_for_status()
        ask("run")
        first = ask("list")["samples"][0]
        assert ask("sample", step=first["step"], id=first["id"])["passages"]
        return {
            "page_seconds": time.perf_counter() - start,
            "gate_seconds": seconds_of(lambda: ask("list", only="gate:overlong")),
            "search_seconds": seconds_of(lambda: ask("list", reply=PLANTED_PHRASE)),
            "sort_seconds": seconds_of(lambda: ask("list", order="lowest advantage")),
            "group_seconds": seconds_of(lambda: ask("group", step=first["step"], id=first["id"])),
            "prompt_seconds": seconds_of(lambda: ask("prompt", id=first["prompt_id"])),
        }


def _peak_gib(pid: int) -> float:
    """Reads the most resident memory that a process has had, as Linux recorded it."""
    (line,) = [line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM:")]
    return int(line.split()[1]) / 2**20
