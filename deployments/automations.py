"""Rules that the Prefect server enforces itself, because a dead or absent flow can report nothing."""

from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectNotFound

from rl_core.errors import BadInput
from tasks.runtime.pools import TAG

SILENCE = timedelta(seconds=120)
"""Four missed heartbeats."""
LATENESS = timedelta(minutes=30)
_ENDINGS = ("Completed", "Failed", "TimedOut", "Crashed", "Cancelled")
_OUR_RUNS = {"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"}


def mark_silent_runs_crashed(client: SyncPrefectClient) -> None:
    trigger = _absence(["heartbeat"], ["heartbeat", *_ENDINGS], SILENCE) | {"match_related": _OUR_RUNS}
    action = {"type": "change-flow-run-state", "state": "CRASHED", "message": "Its heartbeats stopped."}
    _save(client, "winnow: a run without heartbeats has crashed", trigger, action)


def notify_of_bad_nights(client: SyncPrefectClient, deployment: UUID, block: UUID) -> None:
    ours = {"match_related": {"prefect.resource.id": f"prefect.deployment.{deployment}"}}
    triggers = {
        "failed or crashed": {"posture": "Reactive", "expect": _events("Failed", "TimedOut", "Crashed")},
        "has not started": _absence(["Late"], ["Running", *_ENDINGS], LATENESS),
    }
    body = "{{ flow_run.name }} is {{ flow_run.state.name }}. {{ flow_run.state.message }}\n{{ flow_run|ui_url }}"
    for what, trigger in triggers.items():
        action = {"type": "send-notification", "block_document_id": block, "body": body}
        _save(client, f"winnow: the nightly {what}", trigger | ours, action | {"subject": f"Winnow's nightly {what}"})


def find_block(client: SyncPrefectClient, name: str) -> UUID:
    kind, _, document = name.partition("/")
    try:
        block = client.read_block_document_by_name(document or "-", kind, include_secrets=False)
    except ObjectNotFound:
        raise BadInput(
            f"--notify: there is no block {name}. Write TYPE/NAME, as `prefect block ls` shows it."
        ) from None
    if block.block_schema and "notify" not in block.block_schema.capabilities:
        raise BadInput(f"--notify: the block {name} cannot send notifications.")
    return block.id


def _events(*names: str) -> list[str]:
    return [f"prefect.flow-run.{name}" for name in names]


def _absence(after: list[str], expected: list[str], within: timedelta) -> dict[str, Any]:
    events = {"after": _events(*after), "expect": _events(*expected)}
    return events | {"posture": "Proactive", "within": within, "for_each": ["prefect.resource.id"]}


def _save(client: SyncPrefectClient, name: str, trigger: dict[str, Any], action: dict[str, Any]) -> None:
    trigger = {"type": "event", "match": {"prefect.resource.id": "prefect.flow-run.*"}, "threshold": 1} | trigger
    automation = AutomationCore.model_validate({"name": name, "trigger": trigger, "actions": [action]})
    if existing := client.read_automations_by_name(name):
        client.update_automation(existing[0].id, automation)
    else:
        client.create_automation(automation)
