"""Where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_STEP = "timing/train/"


class Clock:
    """A step's total runs from one lap to the next, so it includes what Prefect and the logging cost."""

    def __init__(self) -> None:
        self._timings: dict[str, float] = {}
        self.restart()

    def restart(self) -> None:
        self._began = time.perf_counter()

    @contextmanager
    def timing(self, metric: str) -> Iterator[None]:
        """Time under another name than `timing/train/…` is kept out of the step's total."""
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self._timings[metric] = self._timings.get(metric, 0) + seconds
        if not metric.startswith(_STEP):
            self._began += seconds

    def lap(self) -> dict[str, float]:
        timings, self._timings = self._timings, {}
        if any(name.startswith(_STEP) for name in timings):
            timings[f"{_STEP}total_step_time"] = time.perf_counter() - self._began
        self.restart()
        return timings
