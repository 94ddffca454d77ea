"""Copies a run's journal to an event file for TensorBoard."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_core.config.operation.logger import TensorBoard
from rl_core.errors import describe
from rl_core.store.folder import RunFolder
from rl_core.store.journal import Entry

_FILE_NAME = "events.out.tfevents.{}.winnow"


class TensorBoardSink:
    """Writes the whole journal anew at each start and after each failure, so no step that was undone stays behind."""

    name = "TensorBoard"

    def __init__(self, folder: RunFolder, settings: TensorBoard) -> None:
        self._journal = folder.journal
        self._folder = Path(settings.log_dir, folder.path.name) if settings.log_dir else folder.path / "tensorboard"
        self._file: Path | None = None
        self._offset = 0
        self._last: Entry | None = None

    def send(self, status: str) -> None:
        try:
            self._file = self._file or self._begin_file()
            entries, offset = self._journal.read(self._offset)
            _append(self._file, list(self._events(entries)))
        except Exception:
            self._file = None  # It may end in half a record.
            raise
        self._offset = offset

    def explain(self, error: Exception) -> str:
        return f"TensorBoard's file cannot be written in {self._folder}. {describe(error)}"

    def _begin_file(self) -> Path:
        """Empties the earlier files. A start at step 0 makes a running TensorBoard forget what it read in them."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self._offset = 0
        self._last = None
        self._folder.mkdir(parents=True, exist_ok=True)
        for earlier in self._folder.glob(_FILE_NAME.format("*")):
            earlier.write_bytes(b"")  # A running TensorBoard never gets past a file that has vanished.
        file = self._folder / _FILE_NAME.format(time.time_ns())
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        start = Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START))
        _append(file, [version, start])
        return file

    def _events(self, entries: list[Entry]) -> Iterator[Any]:
        """Yields the values that the file lacks. The last entry is read again, because a resume may add to it."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        for entry in entries:
            sent = self._last.metrics if self._last and self._last.step == entry.step else {}
            news = [
                Summary.Value(tag=tag, simple_value=value) for tag, value in entry.metrics.items() if tag not in sent
            ]
            if news:
                yield Event(wall_time=entry.time, step=entry.step, summary=Summary(value=news))
            self._last = entry


def _append(file: Path, events: list[Any]) -> None:
    from tensorboard.summary.writer.record_writer import RecordWriter

    with file.open("ab") as stream:
        writer = RecordWriter(stream)
        for event in events:
            writer.write(event.SerializeToString())
