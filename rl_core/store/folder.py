"""A run's folder, and how to find one."""

import fcntl
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from rl_core.config.recipe import Recipe
from rl_core.config.secrets import redact
from rl_core.errors import BadInput, nearest
from rl_core.store.checkpoints import Checkpoints
from rl_core.store.journal import Journal
from rl_core.store.ledger import Ledger
from rl_core.store.manifest import Manifest, MlflowLink, read_versioned
from rl_core.system.files import write_text
from rl_core.system.machine import home


class NoSuchRun(BadInput):
    pass


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = Ledger(path / "ledger")
        self.journal = Journal(path / "metrics.jsonl")
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.recipe_file, self.report = path / "recipe.yaml", path / "report.html"
        self.final, self.tokenizer, self.logs = path / "final", path / "tokenizer", path / "logs"
        self.artifacts = path / "artifacts"
        """Further files for MLflow."""

    @property
    def manifest(self) -> Manifest:
        return read_versioned(Manifest, self.path / "manifest.json")

    def write_manifest(self, manifest: Manifest) -> None:
        write_text(self.path / "manifest.json", manifest.model_dump_json(indent=1))

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved recipe, with credentials hidden."""
        try:
            return dict(yaml.load(self.recipe_file.read_text(encoding="utf-8"), yaml.CSafeLoader))
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise BadInput(f"{self.recipe_file} cannot be read: {error}") from None

    def write_recipe(self, recipe: Recipe) -> None:
        write_text(self.recipe_file, yaml.safe_dump(stored_settings(recipe), sort_keys=False, allow_unicode=True))

    @property
    def mlflow(self) -> MlflowLink | None:
        file = self.path / "mlflow.json"
        return MlflowLink.model_validate_json(file.read_text()) if file.exists() else None

    def write_mlflow(self, link: MlflowLink) -> None:
        write_text(self.path / "mlflow.json", link.model_dump_json(indent=1))

    @property
    def status(self) -> str:
        """The manifest's, or `interrupted` if the process that was running it is gone."""
        status = self.manifest.status
        if status != "running":
            return status
        try:
            with (self.path / "lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return status
        except FileNotFoundError:
            pass
        return "interrupted"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Only one process may write a run. The lock ends with the process, however that dies."""
        with (self.path / "lock").open("ab") as file:
            for _ in range(10):  # a reader holds it for an instant
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.1)
            else:
                raise BadInput(f"The run {self.path.name} is still going, on {self.manifest.host}.")
            yield


def stored_settings(recipe: Recipe) -> dict[str, Any]:
    return dict(redact(recipe.model_dump(mode="json")))


def new_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def new_run() -> RunFolder:
    path = home() / "runs" / new_id()
    path.mkdir(parents=True)
    return RunFolder(path)


def all_runs() -> list[RunFolder]:
    """Oldest first. A folder that cannot be read is left out, and says why when it is asked for by name."""
    runs = []
    for file in (home() / "runs").glob("*/manifest.json"):
        with suppress(BadInput):
            runs.append((read_versioned(Manifest, file).created, RunFolder(file.parent)))
    return [run for _, run in sorted(runs, key=lambda pair: pair[0])]


def find_run(name: str) -> RunFolder:
    """By folder, by `latest`, by id or a prefix of one, or by MLflow's id."""
    paths = sorted(file.parent for file in (home() / "runs").glob("*/manifest.json"))
    if (Path(name).expanduser() / "manifest.json").is_file():
        matches = [RunFolder(Path(name).expanduser().resolve())]
    elif name == "latest":
        matches = all_runs()[-1:]
    else:
        matches = [RunFolder(path) for path in paths if name and path.name.startswith(name)]
        matches = matches or [run for run in map(RunFolder, paths) if run.mlflow and run.mlflow.run_id == name]
    if len(matches) > 1:
        raise BadInput(f"{name} could be any of {len(matches)} runs: {', '.join(r.path.name for r in matches[-5:])}.")
    if not matches:
        raise NoSuchRun(
            f"There is no run {name} in {home() / 'runs'}.{nearest(name, [path.name for path in paths[-5:]])}"
        )
    _ = matches[0].manifest  # refuses a newer format
    return matches[0]
