"""Shows a run's progress and its time left on its page in Prefect."""

import time
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

import httpx
from prefect.artifacts import create_progress_artifact, update_progress_artifact

_UPDATE_SECONDS = 15


class ProgressBar:
    def __init__(self) -> None:
        self._artifact: UUID | None = None
        self._shown_at = -float("inf")
        self._first_step: tuple[int, float] | None = None
        """The first step that this process recorded, and when."""

    def show(self, step: int, total_steps: int) -> None:
        now = time.monotonic()
        self._first_step = self._first_step or (step, now)
        if now - self._shown_at < _UPDATE_SECONDS and step < total_steps:
            return
        self._shown_at = now
        description = f"Step {step:,} of {total_steps:,}"
        first_step, began = self._first_step
        if first_step < step < total_steps:
            seconds_left = (now - began) / (step - first_step) * (total_steps - step)
            description += f", about {timedelta(seconds=round(seconds_left))} left"
        percent = min(100.0, 100 * step / total_steps)
        with suppress(httpx.HTTPError):  # Training does not depend on it.
            if self._artifact:
                update_progress_artifact(self._artifact, percent, description, _sync=True)  # type: ignore[call-arg]
            else:
                self._artifact = create_progress_artifact(percent, description=description, _sync=True)  # type: ignore
