"""A run's folder, and how to find one."""

import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rl_core.config.recipe import Recipe
from rl_core.config.references import stored_settings
from rl_core.errors import BadInput, nearest
from rl_core.store.checkpoints import Checkpoints
from rl_core.store.code import KeptCode
from rl_core.store.journal import Journal
from rl_core.store.ledger import Ledger
from rl_core.store.manifest import Manifest, MlflowLink, read_versioned
from rl_core.store.migrations import with_automatic_sizes, with_original_rules
from rl_core.system.files import write_text
from rl_core.system.machine import home


class NoSuchRun(BadInput):
    """No run has the given name."""


class RunFolder:
    """The files of one run, and the means to read and write them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = Ledger(path / "ledger")
        self.validation = Ledger(path / "validation")
        self.images = self.ledger.images
        self.regraded = Ledger(path / "regraded")
        """What the last `replay --regrade` made of the samples, without their tokens."""
        self.code = KeptCode(path / "code")
        self.journal = Journal(path / "metrics.jsonl")
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.recipe_file = path / "recipe.yaml"
        self.report = path / "report.html"
        self.final = path / "final"
        self.final_adapter = path / "final-adapter"
        self.earlier_finals = path / "earlier-finals"
        """It has the final weights, by step, that the run had each time before it was made longer."""
        self.tokenizer = path / "tokenizer"
        self.logs = path / "logs"
        self.artifacts = path / "artifacts"
        """The folder of further files to upload to MLflow."""

    @property
    def manifest(self) -> Manifest:
        return read_versioned(Manifest, self.path / "manifest.json")

    def write_manifest(self, manifest: Manifest) -> None:
        write_text(self.path / "manifest.json", manifest.model_dump_json(indent=1))

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved recipe. It has references in the place of variables' values, and no credentials."""
        try:
            return with_automatic_sizes(
                with_original_rules(yaml.load(self.recipe_file.read_text(encoding="utf-8"), yaml.CSafeLoader))
            )
        except (OSError, ValueError, TypeError, LookupError, yaml.YAMLError) as error:
            raise BadInput(f"{self.recipe_file} cannot be read: {error}") from None

    def write_recipe(self, recipe: Recipe) -> None:
        write_text(self.recipe_file, yaml.safe_dump(stored_settings(recipe), sort_keys=False, allow_unicode=True))

    @property
    def mlflow(self) -> MlflowLink | None:
        file = self.path / "mlflow.json"
        try:
            return MlflowLink.model_validate_json(file.read_bytes()) if file.exists() else None
        except (OSError, ValueError):
            raise BadInput(f"{file} is damaged. Delete it to go on without the run's link to MLflow.") from None

    def write_mlflow(self, link: MlflowLink) -> None:
        write_text(self.path / "mlflow.json", link.model_dump_json(indent=1))

    @property
    def status(self) -> str:
        """The manifest's status, or `interrupted` if the process that was running the run is gone."""
        status = self.manifest.status
        if status == "running" and not self.has_writer():
            return "interrupted"
        return status

    @property
    def last_step(self) -> int:
        """The last step that the journal or the ledger has."""
        journaled = [entry["step"] for entry in self.journal.history()]
        return int(max([*journaled, *self.ledger.steps()], default=0))

    def missing_steps(self) -> list[int]:
        """Returns the steps that the run trained, and whose ledger files are gone."""
        return sorted(set(range(self.manifest.first_step, self.last_step + 1)) - set(self.ledger.steps()))

    def has_writer(self) -> bool:
        """Returns whether some process holds the run's lock for writing."""
        try:
            with (self.path / "lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the run's lock, so that only this process writes it.

        The lock is released however the process ends.
        """
        try:  # A reader of `status` holds the lock for an instant, so this waits a little.
            lock = FileLock(self.path / "lock").acquire(timeout=1)
        except Timeout:
            raise BadInput(f"The run {self.path.name} is still going, on {self.manifest.host}.") from None
        with lock:
            yield


def new_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def new_run() -> RunFolder:
    path = home() / "runs" / new_id()
    path.mkdir(parents=True)
    return RunFolder(path)


def all_runs() -> list[RunFolder]:
    """Returns the runs, oldest first. A folder that cannot be read is left out, and `find_run` says why."""
    created = {}
    for file in (home() / "runs").glob("*/manifest.json"):
        with suppress(BadInput):
            created[file.parent] = read_versioned(Manifest, file).created
    oldest_first = sorted(created, key=lambda path: created[path])
    return [RunFolder(path) for path in oldest_first]


def find_run(name: str) -> RunFolder:
    """Finds one run by its folder, by `latest`, by its id or a prefix of its id, or by its MLflow id."""
    paths = sorted(file.parent for file in (home() / "runs").glob("*/manifest.json"))
    matches = _matching_runs(name, paths)
    if len(matches) > 1:
        examples = ", ".join(run.path.name for run in matches[-5:])
        raise BadInput(f"{name} could be any of {len(matches)} runs: {examples}.")
    if not matches:
        latest_ids = [path.name for path in paths[-5:]]
        raise NoSuchRun(f"There is no run {name} in {home() / 'runs'}.{nearest(name, latest_ids)}")
    _ = matches[0].manifest  # Reading the manifest refuses a newer format.
    return matches[0]


def _matching_runs(name: str, paths: list[Path]) -> list[RunFolder]:
    folder = Path(name).expanduser()
    if (folder / "manifest.json").is_file():
        return [RunFolder(folder.resolve())]
    if name == "latest":
        return all_runs()[-1:]
    runs = [RunFolder(path) for path in paths]
    if by_prefix := [run for run in runs if name and run.path.name.startswith(name)]:
        return by_prefix
    return [run for run in runs if _mlflow_id(run) == name]


def _mlflow_id(run: RunFolder) -> str | None:
    with suppress(BadInput):  # One damaged run must not hide the others.
        return run.mlflow.run_id if run.mlflow else None
    return None
