"""Makes MLflow mirror a run's folder. Any attempt may be cut off or repeated, and no step arrives twice."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_core.config.base import flatten
from rl_core.config.secrets import scrub
from rl_core.store.folder import RunFolder, all_runs
from rl_core.store.journal import metric_name
from rl_core.store.manifest import Manifest, MlflowLink
from tasks.tracking.mlflow_client import connect, experiment_id

if TYPE_CHECKING:
    from mlflow import MlflowClient

RUN_TAG, FOLDER_TAG, HOST_TAG, HARDWARE_TAG = "winnow.run_id", "winnow.run_dir", "winnow.host", "winnow.hardware"
PARENT_TAG = "mlflow.parentRunId"
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "cancelled": "KILLED", "interrupted": "KILLED"}
_MARKER = "step"  # sent last, so a step that has it is whole


class Delivery:
    def __init__(self, folder: RunFolder, uri: str) -> None:
        self.folder, self.uri = folder, uri
        self.link = MlflowLink(tracking_uri=scrub(uri))
        self._steps: set[int] | None = None
        self._offset = 0

    @cached_property
    def client(self) -> "MlflowClient":
        return connect(self.uri)

    def send(self, status: str = "running") -> None:
        """Sends what MLflow lacks. Any other status than `running` also closes the MLflow run."""
        try:
            self._steps = self._open() if self._steps is None else self._steps
            entries, offset = self.folder.journal.read(self._offset)
            for entry in entries:
                if entry.step not in self._steps:
                    self._log(entry.metrics | {_MARKER: entry.step}, entry.step, entry.time)
                    self._steps.add(entry.step)
            self._offset = offset
            if status != "running":
                self._close(status)
        except Exception:
            self._steps = None  # ask MLflow again what it has
            raise

    @property
    def _id(self) -> str:
        return str(self.link.run_id)

    def _open(self) -> set[int]:
        from mlflow.entities import Param, RunTag

        manifest, settings = self.folder.manifest, self.folder.settings
        logger = settings.pop("logger")["mlflow"]  # differs between runs that are otherwise alike
        self._find_or_create(manifest, logger)
        self.client.update_run(self._id, status="RUNNING")
        params = {metric_name(key): _text(value) for key, value in flatten(settings).items()}
        known = self.client.get_run(self._id).data.params
        tags = self._tags(manifest) | {metric_name(key): value for key, value in logger["tags"].items()}
        tags |= {f"resumed_with.{key}": value for key, value in params.items() if known.get(key, value) != value}
        for part in batched([Param(key, value) for key, value in params.items() if key not in known], 100):
            self.client.log_batch(self._id, params=part)
        for labels in batched([RunTag(key, value) for key, value in tags.items()], 100):
            self.client.log_batch(self._id, tags=labels)
        self.client.log_artifact(self._id, str(self.folder.recipe_file))
        for report in manifest.datasets:
            self._log({metric_name(n): v for n, v in report.metrics().items()}, 0, manifest.created.timestamp())
        return {metric.step for metric in self.client.get_metric_history(self._id, _MARKER)}

    def _find_or_create(self, manifest: Manifest, logger: Mapping[str, Any]) -> None:
        stored = self.folder.mlflow
        if stored and stored.run_id and stored.tracking_uri == self.link.tracking_uri:
            self.link = stored.model_copy(update={"delivered": False})
            return
        experiment = experiment_id(self.client, logger["experiment_name"])
        found = self.client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{manifest.run_id}'")  # an answer was lost
        began, name = int(manifest.created.timestamp() * 1000), logger["run_name"] or manifest.run_id
        run = found[0] if found else self.client.create_run(experiment, began, {RUN_TAG: manifest.run_id}, name)
        self.link = self.link.model_copy(update={"run_id": run.info.run_id, "experiment_id": experiment})
        self.folder.write_mlflow(self.link)

    def _tags(self, manifest: Manifest) -> dict[str, str]:
        tags = {FOLDER_TAG: str(self.folder.path), HOST_TAG: manifest.host, HARDWARE_TAG: manifest.hardware}
        tags |= {f"winnow.{key}": getattr(manifest, key) for key in ("name", "precision", "backend", "parent")}
        tags |= {"prefect.flow_run_id": manifest.prefect_run_id or "", "prefect.url": manifest.prefect_url or ""}
        tags |= {f"version.{name}": version for name, version in manifest.versions.items()}
        tags |= {f"data_hash.{d.split}.{d.name}": d.content_hash for d in manifest.datasets}
        tags |= {f"reward_hash.{name}": digest for name, digest in manifest.reward_hashes.items()}
        if manifest.prefect_url:
            tags["mlflow.note.content"] = f"[The Prefect flow run]({manifest.prefect_url})"
        if manifest.parent and (parent := RunFolder(self.folder.path.with_name(manifest.parent)).mlflow):
            tags[PARENT_TAG] = parent.run_id or ""
        return {metric_name(key): value for key, value in tags.items() if value}

    def _log(self, metrics: Mapping[str, float], step: int, time: float) -> None:
        log_metrics(self.client, self._id, metrics.items(), step, time)

    def _close(self, status: str) -> None:
        files = [self.folder.report, *self.folder.artifacts.glob("*")]
        log_files(self.client, self._id, [file for file in files if file.exists()])
        self.client.set_tag(self._id, "winnow.outcome", (self.folder.manifest.error or status)[:5000])
        self.client.set_terminated(self._id, _STATUS[status])
        self.folder.write_mlflow(self.link.model_copy(update={"delivered": True}))


def undelivered() -> Iterator[tuple[RunFolder, MlflowLink]]:
    for folder in all_runs():
        if (link := folder.mlflow) and not link.delivered and folder.status != "running":
            yield folder, link


def log_files(client: "MlflowClient", run_id: str, files: Sequence[Path]) -> None:
    """The JSON files among them are tables, which MLflow shows as such."""
    for file in files:
        client.log_artifact(run_id, str(file))
    if tables := [{"path": file.name, "type": "table"} for file in files if file.suffix == ".json"]:
        client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(tables))


def log_metrics(
    client: "MlflowClient", run_id: str, metrics: Iterable[tuple[str, float]], step: int, time: float
) -> None:
    """MLflow keeps one copy of a value that comes again with the same step and time."""
    from mlflow.entities import Metric

    for part in batched([Metric(name, float(value), int(time * 1000), step) for name, value in metrics], 1000):
        client.log_batch(run_id, metrics=part)


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:6000]
