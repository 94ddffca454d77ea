"""Creates the automations that the Prefect server runs itself, because a dead or absent flow can report nothing."""

from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectNotFound

from rl_core.errors import BadInput
from tasks.runtime.events import RUN_INTERRUPTED
from tasks.runtime.pools import HEARTBEAT_SECONDS, TAG

SILENCE = timedelta(seconds=4 * HEARTBEAT_SECONDS)
"""A run counts as crashed after this long without a heartbeat, which is four missed heartbeats."""
LATENESS = timedelta(minutes=30)
"""How long a nightly run may be late before a notification is sent."""
_FINAL_STATES = ("Completed", "Failed", "TimedOut", "Crashed", "Cancelled")
_WINNOW_RUNS = {"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"}


def mark_silent_runs_crashed(client: SyncPrefectClient) -> None:
    """Saves the automation that marks a Winnow run as crashed when its heartbeats stop."""
    # Any change of state answers a heartbeat, so a run that waits for its retry is left alone.
    trigger = _absence_trigger(after=["heartbeat"], expected=["*"], within=SILENCE)
    trigger["expect"].append(RUN_INTERRUPTED)
    trigger["match_related"] = _WINNOW_RUNS
    action = {"type": "change-flow-run-state", "state": "CRASHED", "message": "Its heartbeats stopped."}
    _save(client, "winnow: a run without heartbeats has crashed", trigger, action)


def notify_of_bad_nights(client: SyncPrefectClient, deployment: UUID, block: UUID) -> None:
    """Saves the automations that notify `block` when a run of the deployment fails, crashes or does not start."""
    deployment_filter = {"match_related": {"prefect.resource.id": f"prefect.deployment.{deployment}"}}
    triggers = {
        "failed or crashed": {"posture": "Reactive", "expect": _events("Failed", "TimedOut", "Crashed")},
        "has not started": _absence_trigger(after=["Late"], expected=["Running", *_FINAL_STATES], within=LATENESS),
    }
    body = "{{ flow_run.name }} is {{ flow_run.state.name }}. {{ flow_run.state.message }}\n{{ flow_run|ui_url }}"
    for problem, trigger in triggers.items():
        action = {
            "type": "send-notification",
            "block_document_id": block,
            "body": body,
            "subject": f"Winnow's nightly {problem}",
        }
        _save(client, f"winnow: the nightly {problem}", trigger | deployment_filter, action)


def find_block(client: SyncPrefectClient, name: str) -> UUID:
    """Returns the id of the notification block that `name` gives as TYPE/NAME."""
    block_type, _, document_name = name.partition("/")
    try:
        block = client.read_block_document_by_name(document_name or "-", block_type, include_secrets=False)
    except ObjectNotFound:
        raise BadInput(
            f"--notify: there is no block {name}. Write TYPE/NAME, as `prefect block ls` shows it."
        ) from None
    if block.block_schema and "notify" not in block.block_schema.capabilities:
        raise BadInput(f"--notify: the block {name} cannot send notifications.")
    return block.id


def _events(*names: str) -> list[str]:
    return [f"prefect.flow-run.{name}" for name in names]


def _absence_trigger(after: list[str], expected: list[str], within: timedelta) -> dict[str, Any]:
    """Builds a trigger that fires when none of the `expected` events follows an `after` event in time."""
    events = {"after": _events(*after), "expect": _events(*expected)}
    return events | {"posture": "Proactive", "within": within, "for_each": ["prefect.resource.id"]}


def _save(client: SyncPrefectClient, name: str, trigger: dict[str, Any], action: dict[str, Any]) -> None:
    """Creates the automation, or updates the one that has this name. One that was turned off stays off."""
    trigger = {"type": "event", "match": {"prefect.resource.id": "prefect.flow-run.*"}, "threshold": 1} | trigger
    automation = AutomationCore.model_validate({"name": name, "trigger": trigger, "actions": [action]})
    if existing := client.read_automations_by_name(name):
        automation.enabled = existing[0].enabled
        client.update_automation(existing[0].id, automation)
    else:
        client.create_automation(automation)
