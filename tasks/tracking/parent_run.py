"""Starts and finishes an MLflow run that holds one result. The runs of an experiment or a suite are nested under it."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rl_core.config.operation.logger import Mlflow
from rl_core.config.secrets import scrub
from rl_core.config.yaml_text import as_override
from rl_core.store.journal import metric_name
from rl_core.store.manifest import NESTING_TAG, MlflowLink
from tasks.runtime.messages import warn
from tasks.tracking.delivery import log_files, log_metrics
from tasks.tracking.mlflow_client import connect, experiment_id, explain_failure, tracking_uri


@contextmanager
def unless_mlflow_is_down(what: str) -> Iterator[None]:
    """Turns any error in the block into a warning that MLflow did not take `what`."""
    try:
        yield
    except Exception as error:
        logging.getLogger(__name__).debug("MLflow failed.", exc_info=True)
        warn(f"MLflow did not take {what}. {explain_failure(error)}")


def start_parent(name: str, settings: Mlflow) -> MlflowLink | None:
    """Creates a parent run and returns its link, or None if MLflow fails."""
    with unless_mlflow_is_down("the parent run"):
        uri = tracking_uri(settings.tracking_uri)
        client = connect(uri)
        experiment = experiment_id(client, settings.experiment_name)
        run = client.create_run(experiment, run_name=name)
        return MlflowLink(tracking_uri=scrub(uri), run_id=run.info.run_id, experiment_id=experiment)
    return None


def nesting_tag(parent: MlflowLink | None) -> dict[str, str]:
    """Returns the tag that nests a run under `parent`, or no tag if there is no parent run."""
    return {NESTING_TAG: parent.run_id} if parent and parent.run_id else {}


def naming_override(name: str, tags: Mapping[str, str]) -> str:
    """Returns the override that gives a training run its name and its tags in MLflow."""
    return as_override("logger.mlflow", {"run_name": name, "tags": dict(tags)})


def finish_parent(
    parent: MlflowLink | None,
    settings: Mlflow,
    *,
    failed: bool,
    tags: Mapping[str, str],
    metrics: Mapping[str, float],
    files: Iterable[Path],
) -> None:
    """Sends the result to the parent run, if there is one, and ends that run."""
    if parent and parent.run_id:
        with unless_mlflow_is_down("the result"):
            client = connect(tracking_uri(settings.tracking_uri))
            for name, value in tags.items():
                client.set_tag(parent.run_id, name, value[:5000])
            named_metrics = [(metric_name(name), value) for name, value in metrics.items()]
            log_metrics(client, parent.run_id, named_metrics, 0, time.time())
            log_files(client, parent.run_id, list(files))
            client.set_terminated(parent.run_id, "FAILED" if failed else "FINISHED")
