"""Runs the training flow inside another flow."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import prefect
from prefect import Flow
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_FLOWS_HEARTBEAT_FREQUENCY, get_current_settings, temporary_settings

from tasks.runtime.pools import HEARTBEAT_SECONDS, TAG


@contextmanager
def as_new_subflow(flow: Flow[..., str], name: str) -> Iterator[Any]:
    """Yields the flow to call. It gets the tag that the automation looks for, and the heartbeats that that expects."""
    _forget_call_order(flow)
    are_turned_off = get_current_settings().flows.heartbeat_frequency is None  # Then the automation ignores the run.
    frequency = None if are_turned_off else HEARTBEAT_SECONDS
    flow_run_name = name.replace("{", "{{").replace("}", "}}")  # Prefect reads the name as a format string
    with prefect.tags(TAG), temporary_settings({PREFECT_FLOWS_HEARTBEAT_FREQUENCY: frequency}):
        yield flow.with_options(flow_run_name=flow_run_name)


def _forget_call_order(flow: Flow[..., str]) -> None:
    """Makes the next subflow a new flow run.

    On a retry, Prefect gives the nth subflow the flow run of the earlier attempt's nth. Finished runs are skipped,
    so that would be another run's.
    """
    context = FlowRunContext.get()
    assert context
    context.task_run_dynamic_keys[prefect.Task(flow.fn).task_key] = secrets.randbits(48)
