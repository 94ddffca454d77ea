"""Copies a run's records from its folder to MLflow. An attempt may be cut off or repeated; no step arrives twice."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_core.config.objectives.sections import settings_in_effect
from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed, describe
from rl_core.store.folder import RunFolder, all_runs
from rl_core.store.journal import Entry, metric_name, short_enough
from rl_core.store.manifest import Manifest, MlflowLink
from tasks.tracking.description import (
    NAME_TAG,
    RUN_TAG,
    SENT_NAME_TAG,
    editable_tags,
    log_datasets,
    log_model,
    log_name_and_description,
    log_params_and_tags,
    own_tags,
)
from tasks.tracking.links import link_damage, readable_link
from tasks.tracking.mlflow_client import connect, experiment_id, explain_failure, tracking_uri
from tasks.tracking.traces import Traces

if TYPE_CHECKING:
    from mlflow import MlflowClient

_MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED", "cancelled": "KILLED", "interrupted": "KILLED"}
_STEP_MARKER = "step"  # This metric is sent last, so a step that has it in MLflow is complete.
# If a step that a resume has repeated has the same values of these, it is the same step.
_FINGERPRINT = (_STEP_MARKER, "train/reward", "train/loss", "train/grad_norm", "validation/accuracy", "validation/loss")
# MLflow's comparison page opens on a plot of the metric that it got first.
_HEADLINE = ("train/reward", "validation/loss", "validation/accuracy")
_LARGEST = 1e300  # MLflow stores infinity as the largest number.


class DeletedInMlflow(RunFailed):
    """Somebody has deleted the run in MLflow."""


class Delivery:
    """Sends one run's parameters, tags, metrics, traces and files to one MLflow server or database."""

    name = "MLflow"

    def __init__(self, folder: RunFolder, uri: str) -> None:
        self.folder = folder
        self.uri = uri
        self.link = MlflowLink(tracking_uri=scrub(uri))
        self._sent_steps: dict[int, dict[str, float]] | None = None
        """The fingerprint of each step that MLflow has."""
        self._sent_tags: dict[str, str] = {}
        self._inherited_tags: dict[str, str] = {}
        """The name and the description of the MLflow run that was set aside."""
        self._has_sent_recipe = False
        self._has_sent_row_counts = False
        self._journal_offset = 0
        self._untraced: dict[int, Entry] = {}

    @cached_property
    def client(self) -> "MlflowClient":
        return connect(self.uri)

    @cached_property
    def _traces(self) -> Traces:
        return Traces(self.folder, self.uri)

    def send(self, status: str = "running") -> None:
        """Sends whatever MLflow does not have yet. A status other than `running` also closes the MLflow run.

        The metrics and the status go first, so that they never wait for a trace or a file that MLflow cannot take.
        """
        try:
            self._send_metrics(has_ended=status != "running")
            if status != "running":
                self._close(status)
        except Exception:
            self._sent_steps = None  # the next attempt asks MLflow which steps it has
            raise
        self._send_attachments(status)
        if status != "running":
            self._update_link(delivered=True)

    def explain(self, error: Exception) -> str:
        return explain_failure(error)

    @property
    def _run_id(self) -> str:
        return str(self.link.run_id)

    def _update_link(self, **changes: Any) -> None:
        self.link = self.link.model_copy(update=changes)
        self.folder.write_mlflow(self.link)

    def _send_metrics(self, *, has_ended: bool) -> None:
        manifest = self.folder.manifest
        tags = own_tags(self.folder, manifest)
        if self._sent_steps is None or tags != self._sent_tags:  # Engines add to the manifest.
            self._sent_tags = tags
            self._sent_steps = self._open(manifest)
        entries, offset = self.folder.journal.read(self._journal_offset)
        if self._has_undone_steps(self._sent_steps, entries, has_ended):
            self._set_run_aside()
            self._send_metrics(has_ended=has_ended)
            return
        for entry in entries:
            if self._sent_steps.get(entry.step) != _fingerprint(entry):  # A resume may add a step's validation.
                headline = {name: entry.metrics[name] for name in _HEADLINE if name in entry.metrics}
                metrics = headline | entry.metrics | {_STEP_MARKER: entry.step}
                log_metrics(self.client, self._run_id, metrics.items(), entry.step, entry.time)
                self._sent_steps[entry.step] = _fingerprint(entry)
        if not self._has_sent_row_counts and (self._sent_steps or has_ended):
            self._log_row_counts(manifest)
        self._untraced |= {entry.step: entry for entry in entries if entry.step > self.link.traced_step}
        self._journal_offset = offset

    def _log_row_counts(self, manifest: Manifest) -> None:
        for report in manifest.datasets:
            counts = [(metric_name(name), value) for name, value in report.metrics().items()]
            log_metrics(self.client, self._run_id, counts, 0, manifest.created.timestamp())
        self._has_sent_row_counts = True

    def _has_undone_steps(self, sent: Mapping[int, dict[str, float]], entries: list[Entry], has_ended: bool) -> bool:
        """Tells whether MLflow has a step that a resume has undone, and that has not come out the same again."""
        if not all(sent.get(entry.step, {}).items() <= _fingerprint(entry).items() for entry in entries):
            return True
        return has_ended and not sent.keys() <= {entry["step"] for entry in self.folder.journal.history()}

    def _set_run_aside(self) -> None:
        """MLflow cannot take a value back, so a new MLflow run gets the steps that counted.

        The old run's traces stay, because people may have assessed them and MLflow could not restore them.
        """
        from mlflow import MlflowException

        self._inherited_tags = editable_tags(self.client, self._run_id)
        self.client.set_tag(self._run_id, RUN_TAG, f"{self.folder.path.name} (superseded)")
        self.client.set_terminated(self._run_id, "KILLED")
        with suppress(MlflowException):  # This user may not be allowed to. A deleted run can be restored.
            self.client.delete_run(self._run_id)
        self._update_link(run_id=None, traced_step=0)
        self._sent_steps = None
        self._has_sent_recipe = False
        self._has_sent_row_counts = False
        self._journal_offset = 0
        self._untraced = {}

    def _open(self, manifest: Manifest) -> dict[int, dict[str, float]]:
        """Opens the MLflow run, sends what describes the run, and returns the steps that MLflow already has."""
        settings = settings_in_effect(self.folder.settings)
        # The logger's settings are not sent as parameters, because they differ between runs that are otherwise alike.
        mlflow_settings = settings.pop("logger")["mlflow"]
        self._find_or_create(manifest, mlflow_settings)
        self.client.update_run(self._run_id, status="RUNNING")
        log_name_and_description(self.client, self._run_id, manifest)
        user_tags = {metric_name(key): value for key, value in mlflow_settings["tags"].items()}
        log_params_and_tags(self.client, self._run_id, settings, self._sent_tags | user_tags)
        log_datasets(self.client, self._run_id, manifest.datasets)

        steps: dict[int, dict[str, float]] = {}
        for name in _FINGERPRINT:
            for point in self.client.get_metric_history(self._run_id, name):
                if abs(point.value) < _LARGEST:
                    steps.setdefault(point.step, {})[name] = point.value
        return {step: values for step, values in steps.items() if _STEP_MARKER in values}

    def _find_or_create(self, manifest: Manifest, mlflow_settings: Mapping[str, Any]) -> None:
        """Points `link` at the run's MLflow run, and creates that run if it does not exist."""
        stored = readable_link(self.folder)
        if stored and stored.run_id and stored.tracking_uri == self.link.tracking_uri:
            self.link = stored.model_copy(update={"delivered": False})
            if _is_deleted(self.client, self._run_id):
                name = self.folder.path.name
                raise DeletedInMlflow(f"The run {name} was deleted in MLflow. `winnow deliver {name}` sends it anew.")
            return
        experiment = experiment_id(self.client, mlflow_settings["experiment_name"])
        # An earlier attempt may have created the run and then lost MLflow's answer.
        found = self.client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{manifest.run_id}'")
        if found:
            run = found[0]
        else:
            start_ms = int(manifest.created.timestamp() * 1000)
            name = manifest.run_name or mlflow_settings["run_name"] or manifest.run_id
            tags = {RUN_TAG: manifest.run_id, NAME_TAG: name, SENT_NAME_TAG: name} | self._inherited_tags
            run = self.client.create_run(experiment, start_ms, tags)
        self._update_link(run_id=run.info.run_id, experiment_id=experiment)

    def _close(self, status: str) -> None:
        """Sends the run's outcome, and ends the MLflow run at the time when the run ended."""
        manifest = self.folder.manifest
        entries, _ = self.folder.journal.read()
        last_sign_of_life = entries[-1].time if entries else manifest.created.timestamp()
        ended = manifest.ended.timestamp() if manifest.ended else last_sign_of_life
        self.client.set_tag(self._run_id, "winnow.outcome", (manifest.error or status)[:5000])
        self.client.set_terminated(self._run_id, _MLFLOW_STATUS[status], int(ended * 1000))

    def _send_attachments(self, status: str) -> None:
        """Sends the traces, the model and the files. Each kind is tried, even if another fails."""
        problems: list[str] = []
        with _noting_problem("traces", problems):
            for step in sorted(self._untraced):
                self._traces.send(self.link, self._untraced[step])
                self._update_link(traced_step=step)
                del self._untraced[step]
        if status == "finished" and self.folder.final.exists():
            with _noting_problem("model", problems):
                log_model(self.client, self._run_id, self.folder)
        with _noting_problem("files", problems):
            files = [] if self._has_sent_recipe else [self.folder.recipe_file]
            if status != "running":
                files += [self.folder.report, *self.folder.artifacts.glob("*")]
            log_files(self.client, self._run_id, [file for file in files if file.exists()])
            self._has_sent_recipe = True
        if problems:
            raise RunFailed(f"MLflow has the run's metrics, but not {', nor '.join(problems)}.")


@contextmanager
def _noting_problem(what: str, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problems.append(f"its {what} ({scrub(describe(error))[:300]})")


def _fingerprint(entry: Entry) -> dict[str, float]:
    metrics = entry.metrics | {_STEP_MARKER: entry.step}
    return {name: metrics[name] for name in _FINGERPRINT if abs(metrics.get(name, math.nan)) < _LARGEST}


def _is_deleted(client: "MlflowClient", run_id: str) -> bool:
    from mlflow import MlflowException

    try:
        return bool(client.get_run(run_id).info.lifecycle_stage == "deleted")
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return True


def send_anew(folder: RunFolder, uri: str) -> None:
    """Sends a run that has ended. If its MLflow run was deleted, it gets a new one."""
    link = folder.mlflow
    if link and link.run_id and _is_deleted(connect(uri), link.run_id):
        experiment_id(connect(uri), folder.settings["logger"]["mlflow"]["experiment_name"])  # It must not be deleted.
        folder.write_mlflow(MlflowLink(tracking_uri=link.tracking_uri))
    Delivery(folder, uri).send(folder.status)


def mend_link(folder: RunFolder) -> None:
    """Replaces a link that cannot be read. The next delivery finds the MLflow run by its tag."""
    if link_damage(folder):
        uri = tracking_uri(folder.settings["logger"]["mlflow"]["tracking_uri"])
        folder.write_mlflow(MlflowLink(tracking_uri=scrub(uri)))


def undelivered() -> Iterator[tuple[RunFolder, MlflowLink]]:
    """Yields the runs that have ended and that MLflow does not have in full."""
    for folder in all_runs():
        link = readable_link(folder)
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

    points = [Metric(short_enough(name), float(value), int(time * 1000), step) for name, value in metrics]
    for batch in batched(points, 1000):
        client.log_batch(run_id, metrics=batch)
