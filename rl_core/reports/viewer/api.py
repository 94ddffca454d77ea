"""Answers the page's questions about one run."""

from collections.abc import Callable
from functools import cache, partial
from threading import Lock
from typing import Any

from pydantic import BaseModel, Field

from rl_core.analysis.audit.finding import Audit, stored_audit
from rl_core.analysis.reading.listing import Filter, Page, PromptStep, list_samples, prompt_history
from rl_core.analysis.reading.overview import Split, overview
from rl_core.analysis.reading.samples import Group, Reader, Reading
from rl_core.store.folder import RunFolder


class Nothing(BaseModel):
    pass


class SampleName(BaseModel):
    split: Split = "train"
    step: int
    id: str


class PromptName(BaseModel):
    split: Split = "train"
    id: str


class ImageName(BaseModel):
    hash: str = Field(pattern="^[0-9a-f]{16}$")


class Api:
    def __init__(self, run: RunFolder, mlflow: Callable[[], str | None]) -> None:
        """`mlflow` returns the address of the run's page there, or the command that would serve it."""
        self._run = run
        self._mlflow = mlflow
        self._reader = cache(partial(Reader, run))
        self._querying = Lock()  # One query at a time keeps the memory within DuckDB's limit.
        self._auditing = Lock()
        self._audit: tuple[str | None, Audit] | None = None
        self.routes: dict[str, tuple[type[BaseModel], Callable[[Any], object]]] = {
            "run": (Nothing, self._overview),
            "list": (Filter, self._list),
            "sample": (SampleName, self._sample),
            "group": (SampleName, self._group),
            "prompt": (PromptName, self._prompt),
            "image": (ImageName, self._image),
            "findings": (Nothing, self._findings),
        }
        """For each route, the type of its parameters and the function that answers."""

    def _overview(self, _: Nothing) -> dict[str, Any]:
        audit = stored_audit(self._run)
        return vars(overview(self._run)) | {"mlflow": self._mlflow(), "findings": audit and len(audit.findings)}

    def _list(self, wanted: Filter) -> Page:
        with self._querying:
            return list_samples(self._run, wanted)

    def _sample(self, name: SampleName) -> Reading:
        return self._reader(name.split).sample(name.step, name.id)

    def _group(self, name: SampleName) -> Group:
        return self._reader(name.split).group(name.step, name.id)

    def _prompt(self, name: PromptName) -> list[PromptStep]:
        with self._querying:
            return prompt_history(self._run, name.split, name.id)

    def _image(self, name: ImageName) -> str:
        return self._run.images.data_url(name.hash)

    def _findings(self, _: Nothing) -> Audit:
        """Returns the audit from the run's end, or else audits the steps so far, once for each new step."""
        from rl_core.analysis.audit.examine import audit  # It loads SciPy, which the first page does not need.

        with self._auditing:
            revision = overview(self._run).revisions["train"]
            if self._audit is None or self._audit[0] != revision:
                self._audit = revision, stored_audit(self._run) or audit(self._run)
            return self._audit[1]
