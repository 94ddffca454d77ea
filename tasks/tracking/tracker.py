"""Keeps MLflow, and the other trackers that a recipe turns on, up to date while a run trains."""

import time
from contextlib import suppress

from prefect.artifacts import create_link_artifact

from rl_core.config.operation.logger import Logger
from rl_core.store.folder import RunFolder
from tasks.runtime.messages import warn
from tasks.tracking.delivery import Delivery, undelivered
from tasks.tracking.extras import extra_sinks, missing_extras
from tasks.tracking.feeder import Feeder
from tasks.tracking.links import readable_link
from tasks.tracking.mlflow_client import run_url, tracking_uri

_CLOSE_TIMEOUT_SECONDS = 120
"""How long the end of a run waits for trackers that neither answer nor refuse."""


class Tracker:
    def __init__(self, folder: RunFolder, settings: Logger) -> None:
        self.folder = folder
        self.delivery = Delivery(folder, tracking_uri(settings.mlflow.tracking_uri))
        self.started = False
        self._settings = settings
        self._linked_url: str | None = None
        self._mlflow = Feeder(self.delivery, self._after_mlflow)
        self._feeders = [self._mlflow, *map(Feeder, extra_sinks(folder, settings))]

    def start(self) -> None:
        """Starts to deliver the run, whose manifest must exist. A resumed run keeps its MLflow run."""
        link = self.delivery.link
        stored = readable_link(self.folder)
        if stored and stored.tracking_uri == link.tracking_uri:
            link = stored.model_copy(update={"delivered": False})
        self.folder.write_mlflow(link)
        for warning in missing_extras(self._settings):
            warn(warning)
        for feeder in self._feeders:
            feeder.thread.start()
        self.started = True

    def wake(self) -> None:
        """Tells the trackers that the journal has a new step."""
        for feeder in self._feeders:
            feeder.wake()

    def close(self) -> None:
        """Sends the rest of the run and its last status, and warns of each tracker that did not get all of it."""
        status = self.folder.manifest.status
        if status == "running":  # The manifest could not be written.
            status = "failed"
        for feeder in self._feeders:
            feeder.end(status)
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        for feeder in self._feeders:
            feeder.thread.join(max(deadline - time.monotonic(), 0))
            if feeder.problem or feeder.thread.is_alive():
                command = "winnow deliver" if feeder is self._mlflow else f"winnow deliver {self.folder.path.name}"
                cause = feeder.problem or "It is slow."
                warn(f"{feeder.sink.name} lacks part of this run, which `{command}` will send. {cause}")

    def _after_mlflow(self, status: str) -> None:
        url = run_url(self.delivery.link)
        if url and url != self._linked_url:
            with suppress(Exception):  # It is tried again after the next step.
                create_link_artifact(url, "MLflow run", description="This run's metrics in MLflow")
                self._linked_url = url
        if status == "finished" and not self._mlflow.problem:
            self._deliver_earlier_runs()

    def _deliver_earlier_runs(self) -> None:
        """Sends what earlier runs could not, now that this MLflow answers."""
        for folder, link in undelivered():
            if link.tracking_uri == self.delivery.link.tracking_uri:
                with suppress(Exception):
                    Delivery(folder, self.delivery.uri).send(folder.status)
