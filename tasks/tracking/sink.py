"""The interface of a tracker that is filled from a run's folder."""

from typing import Protocol


class Sink(Protocol):
    """Keeps its own position in the journal. A call that fails may be repeated."""

    name: str

    def send(self, status: str) -> None:
        """Sends whatever the tracker does not have yet. A status other than `running` also closes its run."""

    def explain(self, error: Exception) -> str:
        """Says in a sentence or two why `send` failed."""
