"""A run's metrics, a line a step. Training writes here, and MLflow is filled from here."""

import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from rl_core.errors import BadInput
from rl_core.system.files import reporting_full_disk, write_text

_REFUSED = re.compile(r"[^\w .:-]")
_LONGEST_PART = 100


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

    def read(self, offset: int = 0) -> tuple[list[Entry], int]:
        """The entries from a byte offset on, and where they end. A line that is still being written is left."""
        if not self.path.exists():
            return [], 0
        with self.path.open("rb") as file:
            file.seek(offset)
            lines = [line for line in file if line.endswith(b"\n")]
        try:
            return [Entry(**json.loads(line)) for line in lines], offset + sum(map(len, lines))
        except (ValueError, TypeError) as error:
            raise BadInput(f"{self.path} has a line that cannot be read: {error}") from None

    def history(self) -> list[dict[str, float]]:
        return [{"step": entry.step, **entry.metrics} for entry in self.read()[0]]

    def series(self) -> dict[str, dict[int, float]]:
        """Each metric's values by step."""
        series: dict[str, dict[int, float]] = {}
        for entry in self.read()[0]:
            for name, value in entry.metrics.items():
                series.setdefault(name, {})[entry.step] = value
        return series

    def forget_after(self, step: int) -> None:
        write_text(self.path, "".join(_line(entry) for entry in self.read()[0] if entry.step <= step))


def metric_name(name: str) -> str:
    """A name that MLflow takes. A part that had to change ends in a hash of itself, so that no two collide."""
    parts = []
    for part in name.split("/"):
        safe = _REFUSED.sub("_", part)[:_LONGEST_PART]
        fine = safe == part and part.strip(".")
        parts.append(part if fine else f"{safe.lstrip('.')}_{hashlib.sha256(part.encode()).hexdigest()[:6]}")
    return "/".join(parts)


def _line(entry: Entry) -> str:
    return json.dumps(asdict(entry)) + "\n"
