"""Connects to MLflow, and builds the addresses at which a user can see a run."""

import json
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit, urlunsplit

from filelock import FileLock

from rl_core.cluster.children import answers
from rl_core.config.operation.logger import Mlflow
from rl_core.config.secrets import HIDDEN, scrub
from rl_core.errors import BadInput, RunFailed, WinnowError, describe
from rl_core.store.manifest import MlflowLink
from rl_core.system.machine import home, program
from tasks.runtime.up import running_address

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

# With MLflow's own values, one call to a server that is down blocks for four minutes.
_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
EXPECTED_SERVER_VARIABLE = "WINNOW_MLFLOW_SERVER"
"""A deployment whose MLflow address has credentials holds the address without them in this variable."""
# MLflow opens an experiment on its runs by this tag, unless the address or the browser's switch overrules it.
_EXPERIMENT_KIND = "mlflow.experimentKind", "custom_model_development"
TRAINING_VIEW = "workflowType=machine_learning"
_CURVES = ["train/reward", "train/masked_fraction"]


def embedded_folder() -> Path:
    return home() / "mlflow"


def embedded_uri() -> str:
    return f"sqlite:///{embedded_folder() / 'mlflow.db'}"


def tracking_uri(configured: str | None = None) -> str:
    """Returns the recipe's address, or the environment's, or else that of the embedded database."""
    if uri := configured or os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    if server := os.environ.get(EXPECTED_SERVER_VARIABLE):
        raise BadInput(
            f"This deployment logs to {server}, and MLFLOW_TRACKING_URI is not set here. That address has credentials, "
            "so it must come from the worker's environment or, on Kubernetes, from the pool's Secret."
        )
    return embedded_uri()


def uri_of(link: MlflowLink) -> str:
    """Returns the address at which to reach a link's MLflow server.

    A run folder holds no password, so an address that needs one must come from the environment again.
    """
    if link.tracking_uri.startswith("http://127.0.0.1:"):  # `winnow up` may have another port by now.
        return _server_of(link) or link.tracking_uri
    if HIDDEN not in link.tracking_uri:
        return link.tracking_uri
    if scrub(tracking_uri()) != link.tracking_uri:
        raise BadInput(f"Set MLFLOW_TRACKING_URI to {link.tracking_uri}, with its credentials.")
    return tracking_uri()


def connect(uri: str) -> "MlflowClient":
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient  # this import takes seconds, so a run connects on another thread

    if uri != embedded_uri():
        return MlflowClient(uri)
    embedded_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(embedded_folder() / "lock"):  # two runs must not both create the tables
        return MlflowClient(uri)


def experiment_id(client: "MlflowClient", name: str) -> str:
    """Returns the id of the named MLflow experiment, and creates the experiment if it does not exist."""
    from mlflow import MlflowException

    if experiment := find_experiment(client, name):
        if _EXPERIMENT_KIND[0] not in experiment.tags:
            with suppress(MlflowException):  # A user who may only log runs can do without it.
                client.set_experiment_tag(experiment.experiment_id, *_EXPERIMENT_KIND)
        return str(experiment.experiment_id)
    try:
        return str(client.create_experiment(name, _artifact_root(client.tracking_uri), dict([_EXPERIMENT_KIND])))
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return experiment_id(client, name)  # another process has just created it


def find_experiment(client: "MlflowClient", name: str) -> "Experiment | None":
    experiment = client.get_experiment_by_name(name)
    if experiment and experiment.lifecycle_stage == "deleted":
        raise RunFailed(
            f"The MLflow experiment {name} was deleted, and MLflow keeps its name. Choose another "
            f"logger.mlflow.experiment_name, or run `mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return experiment


def _artifact_root(uri: str) -> str | None:
    """A server has a place for artifacts. For a database, MLflow would take the working folder, which may not last."""
    from mlflow.store.db.db_types import DATABASE_ENGINES
    from sqlalchemy import make_url

    engine = urlsplit(uri).scheme.partition("+")[0]
    if engine not in DATABASE_ENGINES:
        return None
    folder = Path(make_url(uri).database or "").absolute().parent if engine == "sqlite" else embedded_folder()
    return (folder / "artifacts").as_uri()


def explain_failure(error: Exception) -> str:
    """Says in a sentence or two why a call to MLflow failed."""
    import requests

    if isinstance(error, WinnowError):
        return str(error)
    detail = scrub(describe(error))[:300]
    if getattr(error, "error_code", None) in ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED"):
        variables = "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
        return f"MLflow refuses these credentials. Check {variables}. {detail}"
    if isinstance(error.__context__, requests.RequestException) and not isinstance(
        error.__context__, requests.HTTPError
    ):
        return f"MLflow cannot be reached. {detail}"
    return f"MLflow failed. {detail}"


def tracking_warnings(settings: Mlflow) -> list[str]:
    """Asks the recipe's MLflow for its experiment, and returns what would keep a run from being logged there."""
    uri = tracking_uri(settings.tracking_uri)
    if uri.startswith("sqlite") and not Path(uri.partition(":///")[2]).exists():  # Connecting would create it.
        return []
    try:
        find_experiment(connect(uri), settings.experiment_name)
    except Exception as error:
        return [explain_failure(error)]
    return []


def run_url(link: MlflowLink) -> str | None:
    """Returns the address of the run's MLflow page, or None if there is no server or no MLflow run yet."""
    base = _server_of(link)
    if not base or not link.run_id:
        return None
    return f"{base}/#/experiments/{link.experiment_id}/runs/{link.run_id}?{TRAINING_VIEW}"


def comparison_address(links: Sequence[MlflowLink | None]) -> str | None:
    """Returns the address of MLflow's page that sets these runs' settings and last metrics side by side."""
    return _page_of_runs("compare-runs", links)


def curves_address(links: Sequence[MlflowLink | None]) -> str | None:
    """Returns the address of MLflow's page that plots these runs' reward and masking by step."""
    page = _page_of_runs("metric", links)
    if page is None:
        return None
    return f"{page}&metric={quote(json.dumps(_CURVES[0]))}&plot_metric_keys={quote(json.dumps(_CURVES))}&x_axis=step"


def _page_of_runs(page: str, links: Sequence[MlflowLink | None]) -> str | None:
    """Returns the address of a page about several runs, or None if one of them is not in MLflow.

    For runs in a database that nothing serves, the address is the default one of `mlflow ui` and `winnow up`.
    """
    known = [link for link in links if link and link.run_id]
    if len(known) < len(links):
        return None
    base = "http://127.0.0.1:5000"
    for link in known:
        if address := _server_of(link):
            base = address
            break
    runs = [link.run_id for link in known]
    experiments = sorted({str(link.experiment_id) for link in known})
    query = f"runs={quote(json.dumps(runs))}&experiments={quote(json.dumps(experiments))}"
    return f"{base}/#/{page}?{query}&{TRAINING_VIEW}"


def how_to_open(link: MlflowLink) -> str:
    """Returns the run's address on an MLflow server, or else the command that serves its database."""
    if base := _server_of(link):
        return run_url(link) or base
    if link.tracking_uri == embedded_uri():
        return shlex.join([program("winnow"), "up"])
    return shlex.join([program("mlflow"), "ui", "--backend-store-uri", link.tracking_uri])


def _server_of(link: MlflowLink) -> str | None:
    """Returns the server that shows a run. `winnow up` also shows those made without it, or on an earlier port."""
    stored = _web_address(link.tracking_uri)
    running = running_address("mlflow")
    if running and running != stored and answers(f"{running}/api/2.0/mlflow/runs/get?run_id={link.run_id}"):
        return running
    return stored


def _web_address(uri: str) -> str | None:
    """Returns an HTTP tracking URI without its credentials, and None for any other kind of URI."""
    parts = urlsplit(uri)
    if parts.scheme not in ("http", "https"):
        return None
    host = parts.netloc.rpartition("@")[2]
    return urlunsplit((parts.scheme, host, parts.path.rstrip("/"), "", ""))
