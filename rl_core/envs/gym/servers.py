"""Starts the servers of a Gym configuration as plain processes. Gym's own launcher would start Ray."""

import json
import subprocess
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


def start_servers(settings: NemoGym, policy_url: str, logs: Path, monitor: ProcessMonitor) -> dict[str, str]:
    """Returns the agents' addresses by name, once every server answers."""
    assert settings.python
    package = _package_root(settings.python)
    config, roots = _configuration(settings, policy_url, package)
    servers = {}
    for name, section in config.items():
        for kind in set(_KINDS).intersection(section if isinstance(section, dict) else ()):
            ((implementation, server),) = section[kind].items()
            if "entrypoint" not in server:  # settings for a server that no file defines
                continue
            server.update(host="127.0.0.1", port=free_port(), num_workers=None)
            servers[name] = (
                kind,
                Path(kind, implementation, server["entrypoint"]),
                f"http://127.0.0.1:{server['port']}",
            )
    for name, (_, entrypoint, _) in servers.items():
        root = next((root for root in roots if (root / entrypoint).is_file()), None)
        if root is None:
            raise BadInput(f"env.nemo_gym: the server {name} needs {entrypoint}, which is not in {package}.")
        command = [settings.python, "-P", str(Path(__file__).with_name("without_ray.py")), str(root), str(entrypoint)]
        environment = {"NEMO_GYM_CONFIG_DICT": json.dumps(literal(config)), "NEMO_GYM_CONFIG_PATH": name}
        log, folder = logs / f"gym-{name}.log", root / entrypoint.parent
        monitor.add(Child(f"The Gym server {name}", command, log, environment, cwd=folder))
    for name, (_, _, url) in servers.items():
        monitor.wait_for(partial(answers, url), _STARTUP_SECONDS, f"the Gym server {name} to answer")
    agents = {name: url for name, (kind, _, url) in servers.items() if kind == "responses_api_agents"}
    if not agents:
        raise BadInput("env.nemo_gym.config_paths define no agent.")
    return agents


def _configuration(settings: NemoGym, policy_url: str, package: Path) -> tuple[dict[str, Any], list[Path]]:
    """The merged files, and the folders in which a server's code may be: above a file, or in the package."""
    draft, pending = Draft(), [_POLICY_MODEL, *settings.config_paths]
    roots, seen = [package], set()
    while pending:
        name = pending.pop(0)
        path = next((root / name for root in roots if (root / name).is_file()), None)
        if path is None:
            raise BadInput(f"env.nemo_gym.config_paths: there is no file {name}, here or in {package}.")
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
    try:
        found = subprocess.run([python, "-P", "-c", _FIND_GYM], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise BadInput(f"env.nemo_gym.python: {python} is not an interpreter that has nemo-gym installed.") from None
    return Path(found.stdout.strip()).parent.parent
