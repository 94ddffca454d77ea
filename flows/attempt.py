"""Runs the training flow as a subflow, and returns its failure instead of raising it."""

import secrets
from collections.abc import Mapping, Sequence

import prefect
from prefect.context import FlowRunContext

from flows.grpo import grpo
from rl_core.config.secrets import scrub
from rl_core.errors import describe
from rl_core.store.folder import RunFolder
from tasks.runtime.pools import TAG
from tasks.runtime.run import Attempt, run_of
from tasks.tracking.parent_run import naming_override


def attempt(
    name: str, recipe: str, overrides: Sequence[str], tags: Mapping[str, str], *, resume: RunFolder | None = None
) -> Attempt:
    """Trains a recipe in a subflow. `name` names the Prefect run and the MLflow run, which also gets `tags`."""
    overrides = [*overrides, naming_override(name, tags)]
    flow_run_name = name.replace("{", "{{").replace("}", "}}")  # Prefect reads the name as a format string
    subflow = grpo.with_options(flow_run_name=flow_run_name)
    _forget_call_order()
    with prefect.tags(TAG):  # The automation that watches heartbeats looks for this tag.
        state = subflow(recipe, overrides, str(resume.path) if resume else None, return_state=True)
    error = None
    if not state.is_completed():
        cause = state.result(raise_on_failure=False)
        error = scrub(describe(cause) if isinstance(cause, BaseException) else str(state.message))
    return Attempt(run_of(str(state.state_details.flow_run_id)), error)


def _forget_call_order() -> None:
    """Makes the next subflow a new flow run.

    On a retry, Prefect gives the nth subflow the flow run of the earlier attempt's nth. Finished trials are skipped,
    so that would be another trial's.
    """
    context = FlowRunContext.get()
    assert context
    context.task_run_dynamic_keys[prefect.Task(grpo.fn).task_key] = secrets.randbits(48)
