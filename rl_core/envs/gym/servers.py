"""Starts the servers of a Gym configuration as plain processes. Gym's own launcher would start Ray."""

import json
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from rl_core.cluster.children import Child, ProcessMonitor, free_port
from rl_core.config.environments import NemoGym
from rl_core.config.secrets import scrub, tracking_credentials
from rl_core.config.yaml_text import literal
from rl_core.envs.endpoint.protocol import MODEL_NAME
from rl_core.envs.endpoint.server import Endpoint
from rl_core.envs.gym.token_check import TOKEN_VARIABLE
from rl_core.errors import BadInput
from rl_core.system.files import hash_json
from rl_core.system.machine import Places

_KINDS = ("responses_api_models", "resources_servers", "responses_api_agents")
_POLICY_MODEL = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"
_STARTUP_SECONDS = 600
_QUOTED_CHARACTERS = 3000


@dataclass(frozen=True)
class _Server:
    name: str
    kind: str
    """One of `_KINDS`."""
    entrypoint: Path
    """The server's script, relative to one of the folders that hold Gym code."""
    url: str


def start_servers(settings: NemoGym, endpoint: Endpoint, logs: Path, monitor: ProcessMonitor) -> dict[str, str]:
    """Starts every server, waits until all answer, and returns the agents' URLs by name."""
    assert settings.python
    config, roots = load_config(settings, endpoint.url, endpoint.token)
    servers = _assign_ports(config)
    token = servers_token(endpoint)
    withheld = tracking_credentials()
    launcher = Path(__file__).with_name("without_ray.py")
    for server in servers:
        root = _find_root(roots, server.entrypoint)
        if root is None:
            searched = ", ".join(map(str, roots))
            raise BadInput(
                f"env.nemo_gym: the server {server.name} needs {server.entrypoint}. It is not in {searched}."
            )
        command = [settings.python, "-P", str(launcher), str(root), str(server.entrypoint)]
        environment = {"NEMO_GYM_CONFIG_DICT": json.dumps(literal(config)), "NEMO_GYM_CONFIG_PATH": server.name}
        environment[TOKEN_VARIABLE] = token
        log = logs / f"gym-{server.name}.log"
        folder = root / server.entrypoint.parent
        monitor.add(Child(f"The Gym server {server.name}", command, log, environment, cwd=folder, withheld=withheld))
    for server in servers:
        what = f"the Gym server {server.name} to answer"
        monitor.wait_for(partial(_answers, server, token), _STARTUP_SECONDS, what)
    agents = {server.name: server.url for server in servers if server.kind == "responses_api_agents"}
    if not agents:
        raise BadInput("env.nemo_gym.config_paths define no agent.")
    return agents


def servers_token(endpoint: Endpoint) -> str:
    """Returns the token that Gym's servers ask for. It follows from the endpoint's, and can be part of an address."""
    return hash_json(["gym", endpoint.token])


def _answers(server: _Server, token: str) -> bool:
    headers = {"Authorization": f"Bearer {token}"}
    try:
        return httpx.get(server.url, headers=headers, timeout=5, verify=False, trust_env=False).is_success
    except httpx.HTTPError:
        return False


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


def _find_root(roots: list[Path], file: Path) -> Path | None:
    """Returns the first of the folders that holds `file`."""
    for root in roots:
        if (root / file).is_file():
            return root
    return None


def load_config(settings: NemoGym, policy_url: str, token: str) -> tuple[dict[str, Any], list[Path]]:
    """Has Gym's own parser merge and resolve the configuration files.

    It also returns the folders in which a server's code may be: those above each local file, and Gym's own.
    """
    fixed = {
        "config_paths": [_POLICY_MODEL, *settings.config_paths],
        "policy_base_url": policy_url,
        "policy_api_key": token,
        "policy_model_name": MODEL_NAME,
        "head_server": {"host": "127.0.0.1", "port": free_port()},
        "dry_run": False,
    }
    local_files = [path for path in map(Path, reversed(settings.config_paths)) if path.is_absolute()]
    roots = [str(folder) for path in local_files for folder in path.parents]
    request = json.dumps({"settings": settings.overrides | fixed, "roots": roots})
    command = [str(settings.python), "-P", str(Path(__file__).with_name("resolve_config.py"))]
    no_gym = BadInput(f"env.nemo_gym.python: {settings.python} is not an interpreter that has nemo-gym installed.")
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, cwd=Places().project, check=False)
    except OSError:
        raise no_gym from None
    if "No module named 'nemo_gym'" in done.stderr:
        raise no_gym
    if done.returncode or not done.stdout:
        cause = scrub(done.stderr).strip()[-_QUOTED_CHARACTERS:]
        raise BadInput(f"env.nemo_gym: Gym cannot resolve config_paths and overrides.\n{cause}")
    result = json.loads(done.stdout.splitlines()[-1])
    return result["config"], [Path(root) for root in result["roots"]]
