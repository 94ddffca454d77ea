"""What a run tells its user. It goes to Prefect's log, where the command line picks it out from library noise."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prefect import get_run_logger

from rl_core.config.secrets import scrub

MARK = "winnow"
"""The attribute of the log records that are meant for the user. It holds a `StepDone`, or None."""


@dataclass(frozen=True)
class StepDone:
    step: int
    total: int


def say(text: str, *, done: StepDone | None = None) -> None:
    get_run_logger().info(scrub(text), extra={MARK: done})


def warn(text: str) -> None:
    get_run_logger().warning(scrub(text), extra={MARK: None})


class _Scrubbing(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return scrub(super().format(record))


@contextmanager
def copy_log_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8", errors="replace")
    handler.setFormatter(_Scrubbing("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        handler.close()
