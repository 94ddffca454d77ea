"""Connects to MLflow, and builds the addresses at which a user can see a run."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit, urlunsplit

from filelock import FileLock

from rl_core.config.secrets import HIDDEN, scrub
from rl_core.errors import BadInput
from rl_core.store.manifest import MlflowLink
from rl_core.system.machine import home, program

if TYPE_CHECKING:
    from mlflow import MlflowClient

# With MLflow's own values, one call to a server that is down blocks for four minutes.
_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def embedded_folder() -> Path:
    return home() / "mlflow"


def embedded_uri() -> str:
    return f"sqlite:///{embedded_folder() / 'mlflow.db'}"


def tracking_uri(configured: str | None = None) -> str:
    return configured or os.environ.get("MLFLOW_TRACKING_URI") or embedded_uri()


def uri_of(link: MlflowLink) -> str:
    """Returns the address at which to reach a link's MLflow server.

    A run folder holds no password, so an address that needs one must come from the environment again.
    """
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

    if experiment := client.get_experiment_by_name(name):
        return str(experiment.experiment_id)
    artifacts = None
    if client.tracking_uri == embedded_uri():
        artifacts = (embedded_folder() / "artifacts").as_uri()
    try:
        return str(client.create_experiment(name, artifacts))
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return experiment_id(client, name)  # another process has just created it


def run_url(link: MlflowLink) -> str | None:
    """Returns the address of the run's MLflow page, or None if there is no server or no MLflow run yet."""
    base = _web_address(link.tracking_uri)
    if not base or not link.run_id:
        return None
    return f"{base}/#/experiments/{link.experiment_id}/runs/{link.run_id}"


def comparison_address(links: Sequence[MlflowLink | None]) -> str | None:
    """Returns the address of MLflow's page that compares these runs, or None if one of them is not in MLflow.

    For runs in a database, the address is the one at which `mlflow ui` and `winnow up` serve it by default.
    """
    known = [link for link in links if link and link.run_id]
    if len(known) < len(links):
        return None
    base = "http://127.0.0.1:5000"
    for link in known:
        if address := _web_address(link.tracking_uri):
            base = address
            break
    runs = [link.run_id for link in known]
    experiments = sorted({str(link.experiment_id) for link in known})
    return f"{base}/#/compare-runs?runs={quote(json.dumps(runs))}&experiments={quote(json.dumps(experiments))}"


def how_to_open(link: MlflowLink) -> str:
    """Returns the run's address on an MLflow server, or else the command that serves its database."""
    if base := _web_address(link.tracking_uri):
        return run_url(link) or base
    return shlex.join([program("mlflow"), "ui", "--backend-store-uri", link.tracking_uri])


def _web_address(uri: str) -> str | None:
    """Returns an HTTP tracking URI without its credentials, and None for any other kind of URI."""
    parts = urlsplit(uri)
    if parts.scheme not in ("http", "https"):
        return None
    host = parts.netloc.rpartition("@")[2]
    return urlunsplit((parts.scheme, host, parts.path.rstrip("/"), "", ""))
