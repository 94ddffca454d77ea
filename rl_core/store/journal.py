"""Stores a run's metrics, as one JSON line for each step.

Training writes the journal, and MLflow is filled from it.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path

from rl_core.errors import BadInput
from rl_core.system.files import reporting_full_disk, write_text

_REFUSED_BY_MLFLOW = re.compile(r"[^\w .:-]")
_MAX_PART_LENGTH = 100
_MAX_NAME_LENGTH = 250


@dataclass(frozen=True)
class Entry:
    step: int
    time: float
    metrics: dict[str, float]


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        entry = Entry(step, time.time(), {metric_name(name): value for name, value in metrics.items()})
        with reporting_full_disk(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(_line(entry))
            file.flush()
            os.fsync(file.fileno())

    def add_to_last(self, metrics: Mapping[str, float]) -> None:
        """Gives the last entry more metrics. Its time and the offsets of all entries stay as they are."""
        *earlier, last = self._entries()
        added = {metric_name(name): value for name, value in metrics.items()}
        write_text(self.path, "".join(map(_line, [*earlier, replace(last, metrics=last.metrics | added)])))

    def read(self, offset: int = 0) -> tuple[list[Entry], int]:
        """Returns the entries from a byte offset on, and the offset of the last one, which may still grow.

        A partly written line is left out.
        """
        if not self.path.exists():
            return [], 0
        with self.path.open("rb") as file:
            file.seek(offset)
            lines = [line for line in file if line.endswith(b"\n")]
        try:
            entries = [Entry(**json.loads(line)) for line in lines]
        except (ValueError, TypeError) as error:
            raise BadInput(f"{self.path} has a line that cannot be read: {error}") from None
        return entries, offset + sum(map(len, lines[:-1]))

    def _entries(self) -> list[Entry]:
        entries, _ = self.read()
        return entries

    def history(self) -> list[dict[str, float]]:
        """Returns each entry's metrics, with its step under the key `step`."""
        return [{"step": entry.step, **entry.metrics} for entry in self._entries()]

    def series(self) -> dict[str, dict[int, float]]:
        """Returns each metric's values by step."""
        series: dict[str, dict[int, float]] = {}
        for entry in self._entries():
            for name, value in entry.metrics.items():
                series.setdefault(name, {})[entry.step] = value
        return series

    def forget_after(self, step: int) -> None:
        """Removes the entries of all steps after `step`."""
        write_text(self.path, "".join(_line(entry) for entry in self._entries() if entry.step <= step))


@lru_cache(maxsize=4096)
def metric_name(name: str) -> str:
    """Returns a name that MLflow accepts. A part that had to change ends in its own hash, so that no two collide."""
    return short_enough("/".join(_safe_part(part) for part in name.split("/")))


def short_enough(name: str) -> str:
    """Replaces the middle of a name that is too long for MLflow with the name's hash."""
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return f"{name[:160]}_{digest}_{name[-80:]}"


def _safe_part(part: str) -> str:
    safe = _REFUSED_BY_MLFLOW.sub("_", part)[:_MAX_PART_LENGTH]
    empty_or_only_dots = not part.strip(".")
    if safe == part and not empty_or_only_dots:
        return part
    digest = hashlib.sha256(part.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"{safe.lstrip('.')}_{digest}"


def _line(entry: Entry) -> str:
    return json.dumps(asdict(entry)) + "\n"
