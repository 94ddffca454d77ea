"""Shows a run's own messages and its progress in the terminal, and sends the libraries' output to a log file."""

import logging
import os
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from deployments.cli.output import console, discard
from rl_core.cluster import slurm
from rl_core.errors import BadInput, Interrupted, RunFailed, WinnowError, describe
from rl_core.reports.formatting import printable
from rl_core.store.folder import new_id
from rl_core.system.files import DISK_IS_FULL, reporting_full_disk
from rl_core.system.machine import home

_DATABASE_IS_FULL = "database or disk is full"  # SQLite says so, and frees what it had written.


@contextmanager
def quiet(path: Path | None = None) -> Iterator[IO[str]]:
    """Redirects standard output and standard error to a log file, and yields the real standard error.

    An unexpected error in the block becomes a `RunFailed` message, and its traceback goes to the log.
    """
    path = path or home() / "logs" / f"{new_id()}.log"
    try:
        with reporting_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            log = path.open("ab")
    except OSError as error:
        raise BadInput(f"Cannot write in {home()}: {error.strerror}. Set WINNOW_HOME to another folder.") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children are stopped in order
    with log, ExitStack() as stack:
        terminal = stack.enter_context(open(os.dup(2), "w", errors="replace"))  # noqa: PTH123
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            stack.callback(_restore, stream, os.dup(descriptor), descriptor)
            os.dup2(log.fileno(), descriptor)
        try:
            with reporting_full_disk():
                yield terminal
        except RunFailed as error:
            is_full = not shutil.disk_usage(path.parent).free or _DATABASE_IS_FULL in str(error)
            if not is_full or DISK_IS_FULL in str(error):
                raise
            raise RunFailed(f"{DISK_IS_FULL} at {path.parent}. {error}") from error  # A child could not log its cause.
        except WinnowError:
            raise
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            where = f"\nThe traceback is in {path}." if path.is_file() else ""
            raise RunFailed(describe(error) + where) from error
    if path.is_file() and not path.stat().st_size:
        path.unlink()


@contextmanager
def running_flows(meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Connects to a Prefect server, and shows the messages and progress of the flows that run in the block.

    `meanwhile` is called while Prefect starts.
    """
    with _requeuing_slurm_job(), quiet() as terminal:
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

            handler = _ProgressHandler(progress)
            with prefect_api(meanwhile):
                logger = logging.getLogger("prefect")
                logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
                logger.addHandler(handler)
                try:
                    yield
                finally:
                    logger.removeHandler(handler)


@contextmanager
def _requeuing_slurm_job() -> Iterator[None]:
    """Has Slurm start this job again if its run stopped for lack of time."""
    try:
        yield
    except Interrupted as interrupted:
        if interrupted.wants_restart and slurm.is_in_job():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm answers with it, and the message is still to come.
            slurm.requeue()
        raise


class _ProgressHandler(logging.Handler):
    """Prints the log records that are meant for the user, and advances the progress bar."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.bar = progress.add_task("starting", total=None)
        self.step: int | None = None
        from tasks.runtime.messages import MARK  # imported after the bar is shown, because it loads Prefect

        super().__init__()
        self.mark = MARK

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, self.mark):
            return
        text = printable(record.getMessage())
        if finished := getattr(record, self.mark):
            is_new_run = self.step is None or finished.step <= self.step
            if is_new_run:
                self.progress.reset(self.bar, total=finished.total, completed=finished.step, description="training")
            self.step = finished.step
            self.progress.update(self.bar, completed=finished.step)
        if record.levelno >= logging.WARNING:
            self.progress.console.print(f"Warning: {text}", style="yellow", soft_wrap=True)
        else:
            self.progress.console.print(text, soft_wrap=True)


def _restore(stream: IO[str], saved_descriptor: int, descriptor: int) -> None:
    try:
        stream.flush()
    except OSError:  # The log's disk is full. What is left would otherwise reach the terminal.
        discard(stream)
        stream.flush()
    os.dup2(saved_descriptor, descriptor)
    os.close(saved_descriptor)
