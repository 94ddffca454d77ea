"""Copies a run's records from its folder to MLflow. An attempt may be cut off or repeated; no step arrives twice."""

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

RUN_TAG = "winnow.run_id"
FOLDER_TAG = "winnow.run_dir"
HOST_TAG = "winnow.host"
HARDWARE_TAG = "winnow.hardware"
PARENT_TAG = "mlflow.parentRunId"
_MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED", "cancelled": "KILLED", "interrupted": "KILLED"}
_MANIFEST_TAGS = ("name", "precision", "backend", "parent", "model_commit", "tokenizer_commit")
_STEP_MARKER = "step"  # This metric is sent last, so a step that has it in MLflow is complete.


class Delivery:
    """Sends one run's parameters, tags, metrics and files to one MLflow server or database."""

    def __init__(self, folder: RunFolder, uri: str) -> None:
        self.folder = folder
        self.uri = uri
        self.link = MlflowLink(tracking_uri=scrub(uri))
        self._sent_steps: set[int] | None = None
        self._sent_tags: dict[str, str] = {}
        self._journal_offset = 0

    @cached_property
    def client(self) -> "MlflowClient":
        return connect(self.uri)

    def send(self, status: str = "running") -> None:
        """Sends whatever MLflow does not have yet. A status other than `running` also closes the MLflow run."""
        try:
            manifest = self.folder.manifest
            if self._sent_steps is None or self._tags(manifest) != self._sent_tags:  # Engines add to the manifest.
                self._sent_tags = self._tags(manifest)
                self._sent_steps = self._open()
            entries, offset = self.folder.journal.read(self._journal_offset)
            for entry in entries:
                if entry.step not in self._sent_steps:
                    self._log(entry.metrics | {_STEP_MARKER: entry.step}, entry.step, entry.time)
                    self._sent_steps.add(entry.step)
            self._journal_offset = offset
            if status != "running":
                self._close(status)
        except Exception:
            self._sent_steps = None  # the next attempt asks MLflow which steps it has
            raise

    @property
    def _run_id(self) -> str:
        return str(self.link.run_id)

    def _open(self) -> set[int]:
        """Opens the MLflow run, sends what describes the run, and returns the steps that MLflow already has."""
        manifest = self.folder.manifest
        settings = self.folder.settings
        # The logger's settings are not sent as parameters, because they differ between runs that are otherwise alike.
        mlflow_settings = settings.pop("logger")["mlflow"]
        self._find_or_create(manifest, mlflow_settings)
        self.client.update_run(self._run_id, status="RUNNING")
        self._log_params_and_tags(manifest, settings, mlflow_settings["tags"])
        self.client.log_artifact(self._run_id, str(self.folder.recipe_file))
        for report in manifest.datasets:
            metrics = {metric_name(name): value for name, value in report.metrics().items()}
            self._log(metrics, 0, manifest.created.timestamp())
        return {metric.step for metric in self.client.get_metric_history(self._run_id, _STEP_MARKER)}

    def _log_params_and_tags(self, manifest: Manifest, settings: dict[str, Any], user_tags: Mapping[str, str]) -> None:
        """Sends the settings as parameters, and the tags.

        An MLflow parameter cannot change, so a setting that changed on resume becomes a `resumed_with.*` tag.
        """
        from mlflow.entities import Param, RunTag

        params = {metric_name(key): _param_text(value) for key, value in flatten(settings).items()}
        sent_params = self.client.get_run(self._run_id).data.params
        tags = self._tags(manifest)
        tags |= {metric_name(key): value for key, value in user_tags.items()}
        new_params = []
        for key, value in params.items():
            if key not in sent_params:
                new_params.append(Param(key, value))
            elif sent_params[key] != value:
                tags[f"resumed_with.{key}"] = value
        for param_batch in batched(new_params, 100):
            self.client.log_batch(self._run_id, params=param_batch)
        run_tags = [RunTag(key, value) for key, value in tags.items()]
        for tag_batch in batched(run_tags, 100):
            self.client.log_batch(self._run_id, tags=tag_batch)

    def _find_or_create(self, manifest: Manifest, mlflow_settings: Mapping[str, Any]) -> None:
        """Points `link` at the run's MLflow run, and creates that run if it does not exist."""
        stored = self.folder.mlflow
        if stored and stored.run_id and stored.tracking_uri == self.link.tracking_uri:
            self.link = stored.model_copy(update={"delivered": False})
            return
        experiment = experiment_id(self.client, mlflow_settings["experiment_name"])
        # An earlier attempt may have created the run and then lost MLflow's answer.
        found = self.client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{manifest.run_id}'")
        if found:
            run = found[0]
        else:
            start_ms = int(manifest.created.timestamp() * 1000)
            name = mlflow_settings["run_name"] or manifest.run_id
            run = self.client.create_run(experiment, start_ms, {RUN_TAG: manifest.run_id}, name)
        self.link = self.link.model_copy(update={"run_id": run.info.run_id, "experiment_id": experiment})
        self.folder.write_mlflow(self.link)

    def _tags(self, manifest: Manifest) -> dict[str, str]:
        """Returns Winnow's own tags for the run, without those that have no value."""
        tags = {FOLDER_TAG: str(self.folder.path), HOST_TAG: manifest.host, HARDWARE_TAG: manifest.hardware}
        tags |= {f"winnow.{key}": getattr(manifest, key) for key in _MANIFEST_TAGS}
        tags |= {"prefect.flow_run_id": manifest.prefect_run_id or "", "prefect.url": manifest.prefect_url or ""}
        tags |= {f"data_commit.{data.split}.{data.name}": data.revision or "" for data in manifest.datasets}
        tags |= {f"kernel.{name}": choice for name, choice in manifest.kernels.items()}
        tags |= {f"kernel_fallback.{name}": reason[:5000] for name, reason in manifest.kernel_fallbacks.items()}
        tags |= {f"version.{name}": version for name, version in manifest.versions.items()}
        tags |= {f"data_hash.{dataset.split}.{dataset.name}": dataset.content_hash for dataset in manifest.datasets}
        tags |= {f"reward_hash.{name}": digest for name, digest in manifest.reward_hashes.items()}
        if manifest.prefect_url:
            tags["mlflow.note.content"] = f"[The Prefect flow run]({manifest.prefect_url})"
        if manifest.parent:
            parent = RunFolder(self.folder.path.with_name(manifest.parent))
            if parent_link := parent.mlflow:
                tags[PARENT_TAG] = parent_link.run_id or ""
        return {metric_name(key): value for key, value in tags.items() if value}

    def _log(self, metrics: Mapping[str, float], step: int, time: float) -> None:
        log_metrics(self.client, self._run_id, metrics.items(), step, time)

    def _close(self, status: str) -> None:
        """Sends the run's files and outcome, ends the MLflow run, and marks the folder as delivered."""
        files = [self.folder.report, *self.folder.artifacts.glob("*")]
        log_files(self.client, self._run_id, [file for file in files if file.exists()])
        outcome = self.folder.manifest.error or status
        self.client.set_tag(self._run_id, "winnow.outcome", outcome[:5000])
        self.client.set_terminated(self._run_id, _MLFLOW_STATUS[status])
        self.folder.write_mlflow(self.link.model_copy(update={"delivered": True}))


def undelivered() -> Iterator[tuple[RunFolder, MlflowLink]]:
    """Yields the runs that have ended and that MLflow does not have in full."""
    for folder in all_runs():
        link = folder.mlflow
        if link and not link.delivered and folder.status != "running":
            yield folder, link


def log_files(client: "MlflowClient", run_id: str, files: Sequence[Path]) -> None:
    """Attaches files to an MLflow run. The JSON files among them are tables, and are tagged for MLflow to show so."""
    for file in files:
        client.log_artifact(run_id, str(file))
    tables = [{"path": file.name, "type": "table"} for file in files if file.suffix == ".json"]
    if tables:
        client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(tables))


def log_metrics(
    client: "MlflowClient", run_id: str, metrics: Iterable[tuple[str, float]], step: int, time: float
) -> None:
    """Sends one step's metrics. MLflow keeps one copy of a value that is sent again with the same step and time."""
    from mlflow.entities import Metric

    points = [Metric(name, float(value), int(time * 1000), step) for name, value in metrics]
    for batch in batched(points, 1000):
        client.log_batch(run_id, metrics=batch)


def _param_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:6000]
