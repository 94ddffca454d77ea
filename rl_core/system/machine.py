"""Finds where Winnow keeps its state, and sets up the environment that its processes run in."""

import os
import shutil
import sys
from pathlib import Path

from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}
PID_FILE_VARIABLE = "WINNOW_PID_FILE"
"""In a pod, this variable names the file by which `deployments.pod` finds the process that it must warn."""


class Places(BaseSettings):
    """Reads Winnow's two folders from the environment.

    `WINNOW_HOME` holds runs, caches and databases. Relative paths resolve against `WINNOW_PROJECT`.
    """

    model_config = SettingsConfigDict(env_prefix="WINNOW_", env_ignore_empty=True)

    home: Path = Path(".winnow")
    project: Path = Field(default_factory=Path.cwd)

    @field_validator("home", "project")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()


def home() -> Path:
    return Places().home


def turn_telemetry_off() -> None:
    """Turns off the telemetry of the libraries that Winnow uses, here and in child processes.

    It must run before Prefect, MLflow or the hub client is imported.
    """
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def program(name: str) -> str:
    """Returns what the user can type to run a program of this Python environment, which may not be activated."""
    path = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(path) or not path.exists():
        return name
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(path)


def python_module(module: str) -> list[str]:
    """Returns the command that runs a module. -P keeps a user's own `flows/` or `tasks.py` off the import path."""
    return [sys.executable, "-P", "-m", module]
