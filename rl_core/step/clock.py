"""Measures where the time of a step goes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_STEP_PREFIX = "timing/train/"


class Clock:
    """Adds up durations by metric. A step's total runs from lap to lap, so it includes Prefect and the logging."""

    def __init__(self) -> None:
        self._timings: dict[str, float] = {}
        self._step_began = time.perf_counter()

    def add(self, metric: str, seconds: float) -> None:
        """Adds to a metric. Time under a name outside `timing/train/` is kept out of the step's total."""
        self._timings[metric] = self._timings.get(metric, 0) + seconds
        if not metric.startswith(_STEP_PREFIX):
            self._step_began += seconds

    def lap(self) -> dict[str, float]:
        """Returns the timings since the last lap, and starts the next."""
        timings = self._timings
        now = time.perf_counter()
        if any(name.startswith(_STEP_PREFIX) for name in timings):
            timings[f"{_STEP_PREFIX}total_step_time"] = now - self._step_began
        self._timings = {}
        self._step_began = now
        return timings


_CLOCK: ContextVar[Clock] = ContextVar("clock")


@contextmanager
def step_clock() -> Iterator[None]:
    """Starts the clock that `timed` and `lap` use inside the block."""
    token = _CLOCK.set(Clock())
    try:
        yield
    finally:
        _CLOCK.reset(token)


@contextmanager
def timed(metric: str) -> Iterator[None]:
    """Adds the duration of a block, or of each call to a function that it decorates, to the metric."""
    began = time.perf_counter()
    yield
    _CLOCK.get().add(metric, time.perf_counter() - began)


def lap() -> dict[str, float]:
    """Returns the timings of the step that has just ended."""
    return _CLOCK.get().lap()


def step_parts(metrics: Mapping[str, float]) -> dict[str, float]:
    """Splits a step's time into parts that add up to it. Metrics that are not those of a step give none."""
    if f"{_STEP_PREFIX}total_step_time" not in metrics:
        return {}

    def seconds(*stages: str) -> float:
        return sum(metrics.get(f"{_STEP_PREFIX}{stage}", 0) for stage in stages)

    parts = {
        "generation": seconds("generation") - seconds("generation_tail", "streaming_overrun"),
        "tail": seconds("generation_tail"),
        "training": seconds("streaming_overrun", "logprobs", "policy_training"),
        "sync": seconds("weight_sync"),
    }
    parts["other"] = seconds("total_step_time") - sum(parts.values())
    return {f"timing/parts/{name}": value for name, value in parts.items()}
