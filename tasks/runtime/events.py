"""Emits the events to which a team's Prefect automations can react."""

from typing import Any
from uuid import UUID

from prefect.events import emit_event
from prefect.runtime import flow_run

GUARD_TRIPPED = "winnow.guard.tripped"
REGRESSION = "winnow.nightly.regression"
RUN_INTERRUPTED = "winnow.run.interrupted"


def emit(event: str, payload: dict[str, Any], about: UUID | None = None) -> None:
    """Emits an event about a flow run, which is the current one unless another is named."""
    emit_event(event, {"prefect.resource.id": f"prefect.flow-run.{about or flow_run.id}"}, payload=payload)
