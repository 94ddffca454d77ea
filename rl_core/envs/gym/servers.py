"""Starts the servers of a Gym configuration as plain processes. Gym's own launcher would start Ray."""

import json
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rl_core.cluster.children import Child, ProcessMonitor, answers, free_port
from rl_core.config.data import NemoGym
from rl_core.config.loading import Draft, literal
from rl_core.envs.gym.endpoint import MODEL_NAME
from rl_core.errors import BadInput

_KINDS = ("responses_api_models", "resources_servers", "responses_api_agents")
_POLICY_MODEL = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"
_STARTUP_SECONDS = 600
_FIND_GYM = "import importlib.util; print(importlib.util.find_spec('nemo_gym').origin)"


@dataclass(frozen=True)
class _Server:
    name: str
    kind: str
    """One of `_KINDS`."""
    entrypoint: Path
    """The server's script, relative to one of the folders that hold Gym code."""
    url: str


def start_servers(settings: NemoGym, policy_url: str, logs: Path, monitor: ProcessMonitor) -> dict[str, str]:
    """Starts every server, waits until all answer, and returns the agents' URLs by name."""
    assert settings.python
    package = _package_root(settings.python)
    config, roots = _load_config(settings, policy_url, package)
    servers = _assign_ports(config)
    launcher = Path(__file__).with_name("without_ray.py")
    for server in servers:
        root = _find_root(roots, server.entrypoint)
        if root is None:
            raise BadInput(
                f"env.nemo_gym: the server {server.name} needs {server.entrypoint}, which is not in {package}."
            )
        command = [settings.python, "-P", str(launcher), str(root), str(server.entrypoint)]
        environment = {"NEMO_GYM_CONFIG_DICT": json.dumps(literal(config)), "NEMO_GYM_CONFIG_PATH": server.name}
        log = logs / f"gym-{server.name}.log"
        folder = root / server.entrypoint.parent
        monitor.add(Child(f"The Gym server {server.name}", command, log, environment, cwd=folder))
    for server in servers:
        monitor.wait_for(partial(answers, server.url), _STARTUP_SECONDS, f"the Gym server {server.name} to answer")
    agents = {server.name: server.url for server in servers if server.kind == "responses_api_agents"}
    if not agents:
        raise BadInput("env.nemo_gym.config_paths define no agent.")
    return agents


def _assign_ports(config: dict[str, Any]) -> list[_Server]:
    """Writes a free local port into the settings of each server in `config`, and returns the servers."""
    servers = {}
    for name, section in config.items():
        if not isinstance(section, dict):
            continue
        for kind in set(_KINDS).intersection(section):
            ((implementation, settings),) = section[kind].items()
            if "entrypoint" not in settings:  # settings for a server that no file defines
                continue
            port = free_port()
            settings.update(host="127.0.0.1", port=port, num_workers=None)
            entrypoint = Path(kind, implementation, settings["entrypoint"])
            servers[name] = _Server(name, kind, entrypoint, f"http://127.0.0.1:{port}")
    return list(servers.values())


def _find_root(roots: list[Path], file: str | Path) -> Path | None:
    """Returns the first of the folders that holds `file`."""
    for root in roots:
        if (root / file).is_file():
            return root
    return None


def _load_config(settings: NemoGym, policy_url: str, package: Path) -> tuple[dict[str, Any], list[Path]]:
    """Merges Gym's configuration files, and those that they include.

    It also returns the folders in which a server's code may be: those above each file, and Gym's package.
    """
    draft = Draft()
    pending = [_POLICY_MODEL, *settings.config_paths]
    roots = [package]
    seen = set()
    while pending:
        name = pending.pop(0)
        root = _find_root(roots, name)
        if root is None:
            raise BadInput(f"env.nemo_gym.config_paths: there is no file {name}, here or in {package}.")
        path = root / name
        if path not in seen:
            seen.add(path)
            draft.add_file(str(path), package)
            pending += draft.tree.pop("config_paths", [])
            roots = [*path.parents, *roots]
    draft.merge(settings.overrides)
    draft.merge({"policy_base_url": policy_url, "policy_api_key": "unused", "policy_model_name": MODEL_NAME})
    draft.merge({"head_server": {"host": "127.0.0.1", "port": free_port()}, "dry_run": False})
    return draft.resolve(), roots


def _package_root(python: str) -> Path:
    """Returns the folder in which the interpreter `python` has Gym installed."""
    try:
        found = subprocess.run([python, "-P", "-c", _FIND_GYM], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise BadInput(f"env.nemo_gym.python: {python} is not an interpreter that has nemo-gym installed.") from None
    return Path(found.stdout.strip()).parent.parent
