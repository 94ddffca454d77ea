"""Keeps the terminal for the run's own messages and its progress. Library noise goes to a log file."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from deployments.cli.output import console
from rl_core.errors import BadInput, RunFailed, WinnowError, describe
from rl_core.reports.formatting import printable
from rl_core.store.folder import new_id
from rl_core.system.machine import home


@contextmanager
def quiet(path: Path | None = None) -> Iterator[IO[str]]:
    """Yields the real standard error. An unexpected error becomes a message, with its traceback in the log."""
    path = path or home() / "logs" / f"{new_id()}.log"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        log = path.open("ab")
    except OSError as error:
        raise BadInput(f"Cannot write in {home()}: {error.strerror}. Set WINNOW_HOME to another folder.") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children are stopped in order
    with log, ExitStack() as stack:
        terminal = stack.enter_context(open(os.dup(2), "w", errors="replace"))  # noqa: PTH123
        for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            stack.callback(_restore, stream, os.dup(number), number)
            os.dup2(log.fileno(), number)
        try:
            yield terminal
        except WinnowError:
            raise
        except Exception as error:
            traceback.print_exc()
            where = f"\nThe traceback is in {path}." if path.is_file() else ""
            raise RunFailed(describe(error) + where) from error
    if path.is_file() and not path.stat().st_size:
        path.unlink()


@contextmanager
def running_flows(meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """`meanwhile` runs while Prefect starts."""
    with quiet() as terminal:
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(
            *columns,
            console=console(terminal),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
            disable=not terminal.isatty(),
        ) as progress:
            from deployments.prefect_server import prefect_api

            display = _Display(progress)
            with prefect_api(meanwhile):
                logger = logging.getLogger("prefect")
                logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
                logger.addHandler(display)
                try:
                    yield
                finally:
                    logger.removeHandler(display)


class _Display(logging.Handler):
    def __init__(self, progress: Progress) -> None:
        self.progress, self.bar = progress, progress.add_task("starting", total=None)
        self.step: int | None = None
        from tasks.runtime.messages import MARK  # after the bar is up, because it loads Prefect

        super().__init__()
        self.mark = MARK

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, self.mark):
            return
        text, warning = printable(record.getMessage()), record.levelno >= logging.WARNING
        if done := getattr(record, self.mark):
            if self.step is None or done.step <= self.step:  # another run begins
                self.progress.reset(self.bar, total=done.total, completed=done.step, description="training")
            self.step = done.step
            self.progress.update(self.bar, completed=done.step)
        self.progress.console.print(
            f"Warning: {text}" if warning else text, style="yellow" if warning else None, soft_wrap=True
        )


def _restore(stream: IO[str], saved: int, number: int) -> None:
    stream.flush()
    os.dup2(saved, number)
    os.close(saved)
