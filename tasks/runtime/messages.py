"""Sends a run's messages to Prefect's log, marked so that the command line can tell them from libraries' output."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path

from prefect import get_run_logger

from rl_core.config.secrets import scrub

MARK = "winnow"
"""The attribute of the log records that are meant for the user. It holds a `StepDone`, or None."""


@dataclass(frozen=True)
class StepDone:
    """A finished step and the run's total number of steps, for the progress bar."""

    step: int
    total: int


def say(text: str, *, done: StepDone | None = None) -> None:
    """Logs a message for the user, with its secrets hidden. `done` also advances the progress bar."""
    get_run_logger().info(scrub(text), extra={MARK: done})


def warn(text: str) -> None:
    get_run_logger().warning(scrub(text), extra={MARK: None})


def warn_from_any_thread() -> Callable[[str], None]:
    """Returns a `warn` that also works where Prefect has no context, and after the calling task has ended."""
    context = copy_context()  # Without it, Prefect's log handler would start a server of its own.
    return lambda text: context.copy().run(warn, text)


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Finished in state Completed")


def leave_out_finished_tasks() -> None:
    """Keeps Prefect from logging a line for each task that succeeds. The run's page shows every task anyway."""
    logging.getLogger("prefect.task_runs").addFilter(_is_news)


class _ScrubbingFormatter(logging.Formatter):
    """Formats log records with their secrets hidden."""

    def format(self, record: logging.LogRecord) -> str:
        return scrub(super().format(record))


@contextmanager
def copy_log_to(path: Path) -> Iterator[None]:
    """Appends the log records of the block to a file, with their secrets hidden."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8", errors="replace")
    handler.setFormatter(_ScrubbingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with suppress(OSError):  # A full disk must not hide how the run ended.
            handler.close()
