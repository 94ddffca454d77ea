"""Where Winnow keeps its state on this machine, and the environment that its processes run in."""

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
}


class Places(BaseSettings):
    """`WINNOW_HOME` holds runs, caches and databases. Relative paths resolve against `WINNOW_PROJECT`."""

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
    """Must run before Prefect, MLflow or the hub client is imported. Child processes inherit it."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def program(name: str) -> str:
    """How the user can call a program of this environment, which may not be activated."""
    path = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(path) or not path.exists():
        return name
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def python_module(module: str) -> list[str]:
    """The command that runs a module. -P keeps a user's own `flows/` or `tasks.py` off the import path."""
    return [sys.executable, "-P", "-m", module]
