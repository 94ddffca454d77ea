"""Keeps MLflow up to date from a thread of its own, so that training never waits for it."""

import contextvars
import logging
import threading
from contextlib import suppress

from prefect.artifacts import create_link_artifact

from rl_core.store.folder import RunFolder
from tasks.runtime.messages import warn
from tasks.tracking.delivery import Delivery, undelivered
from tasks.tracking.links import readable_link
from tasks.tracking.mlflow_client import explain_failure, run_url, tracking_uri

_RETRY_SECONDS = 5
_CLOSE_TIMEOUT_SECONDS = 120
"""How long the end of a run waits for an MLflow that neither answers nor refuses."""


class Tracker:
    def __init__(self, folder: RunFolder, configured_uri: str | None) -> None:
        self.folder = folder
        self.delivery = Delivery(folder, tracking_uri(configured_uri))
        self.started = False
        self._has_news = threading.Event()
        self._ending = threading.Event()
        self._problem: str | None = None
        self._linked_url: str | None = None
        # The thread gets the flow's context, so that its warnings and its link belong to the flow run.
        flow_context = contextvars.copy_context()
        self._thread = threading.Thread(target=flow_context.run, args=[self._work], name="mlflow", daemon=True)

    def start(self) -> None:
        """Starts to deliver the run, whose manifest must exist. A resumed run keeps its MLflow run."""
        link = self.delivery.link
        stored = readable_link(self.folder)
        if stored and stored.tracking_uri == link.tracking_uri:
            link = stored.model_copy(update={"delivered": False})
        self.folder.write_mlflow(link)
        self._thread.start()
        self.started = True

    def wake(self) -> None:
        """Tells the thread that the journal has a new step."""
        self._has_news.set()

    def close(self) -> None:
        """Sends the rest of the run and its last status, and warns if MLflow did not get all of it."""
        self._ending.set()
        self._has_news.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)
        if self._problem or self._thread.is_alive():
            warn(f"MLflow lacks part of this run, which `winnow deliver` will send. {self._problem or 'It is slow.'}")

    def _work(self) -> None:
        while not self._ending.is_set():
            self._has_news.clear()
            self._attempt("running")
            self._has_news.wait(_RETRY_SECONDS if self._problem else None)
        status = self.folder.manifest.status
        if status == "running":  # The manifest could not be written.
            status = "failed"
        self._attempt(status)
        if not self._problem and status == "finished":
            self._deliver_earlier_runs()

    def _attempt(self, status: str) -> None:
        try:
            self.delivery.send(status)
        except Exception as error:
            logging.getLogger(__name__).debug("MLflow failed.", exc_info=True)
            problem = explain_failure(error)
            if not self._problem and status == "running":
                warn(f"What MLflow lacks waits in the run folder. {problem}")
            self._problem = problem
        else:
            self._problem = None
        url = run_url(self.delivery.link)
        if url and url != self._linked_url:
            with suppress(Exception):  # It is tried again after the next step.
                create_link_artifact(url, "MLflow run", description="This run's metrics in MLflow")
                self._linked_url = url

    def _deliver_earlier_runs(self) -> None:
        """Sends what earlier runs could not, now that this MLflow answers."""
        for folder, link in undelivered():
            if link.tracking_uri == self.delivery.link.tracking_uri:
                with suppress(Exception):
                    Delivery(folder, self.delivery.uri).send(folder.status)
