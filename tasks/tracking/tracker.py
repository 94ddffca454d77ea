"""Keeps MLflow up to date from a thread of its own, so that training never waits for it."""

import contextvars
import logging
import threading
from contextlib import suppress

from prefect.artifacts import create_link_artifact

from rl_core.config.secrets import scrub
from rl_core.errors import describe
from rl_core.store.folder import RunFolder
from tasks.runtime.messages import warn
from tasks.tracking.delivery import Delivery, undelivered
from tasks.tracking.mlflow_client import run_url, tracking_uri

_RETRY_SECONDS = 5
_PATIENCE_SECONDS = 120
"""How long the end of a run waits for an MLflow that neither answers nor refuses."""


class Tracker:
    def __init__(self, folder: RunFolder, configured_uri: str | None) -> None:
        self.folder, self.delivery = folder, Delivery(folder, tracking_uri(configured_uri))
        stored, fresh = folder.mlflow, self.delivery.link
        same = stored and stored.tracking_uri == fresh.tracking_uri
        folder.write_mlflow(stored.model_copy(update={"delivered": False}) if stored and same else fresh)
        self._news, self._ending = threading.Event(), threading.Event()
        self._problem: str | None = None
        self._linked = False
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._work], name="mlflow", daemon=True
        )
        self._thread.start()

    def wake(self) -> None:
        self._news.set()

    def close(self) -> None:
        self._ending.set()
        self._news.set()
        self._thread.join(_PATIENCE_SECONDS)
        if self._problem or self._thread.is_alive():
            warn(f"MLflow lacks part of this run ({self._problem or 'it is slow'}). `winnow deliver` will send it.")

    def _work(self) -> None:
        while not self._ending.is_set():
            self._news.clear()
            self._attempt("running")
            self._news.wait(_RETRY_SECONDS if self._problem else None)
        status = self.folder.manifest.status
        self._attempt("failed" if status == "running" else status)  # the manifest could not be written
        if not self._problem and status == "finished":
            self._catch_up()

    def _attempt(self, status: str) -> None:
        try:
            self.delivery.send(status)
        except Exception as error:
            logging.getLogger(__name__).debug("MLflow failed.", exc_info=True)
            problem = scrub(describe(error))[:300]
            if not self._problem and status == "running":
                warn(f"MLflow cannot be reached, so metrics wait in the run folder. {problem}")
            self._problem = problem
            return
        self._problem = None
        if not self._linked and (url := run_url(self.delivery.link)):
            with suppress(Exception):  # tried again after the next step
                create_link_artifact(url, "MLflow run", description="This run's metrics in MLflow")
                self._linked = True

    def _catch_up(self) -> None:
        """Sends what earlier runs could not, now that this MLflow answers."""
        for folder, link in undelivered():
            if link.tracking_uri == self.delivery.link.tracking_uri:
                with suppress(Exception):
                    Delivery(folder, self.delivery.uri).send(folder.status)
