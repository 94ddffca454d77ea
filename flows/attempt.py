"""Runs the training flow as a subflow, and returns its failure instead of raising it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flows.grpo import grpo
from rl_core.config.secrets import scrub
from rl_core.errors import describe
from rl_core.store.folder import RunFolder
from tasks.runtime.run import run_of
from tasks.tracking.parent_run import naming_override


@dataclass(frozen=True)
class Attempt:
    """The outcome of one training subflow."""

    run: RunFolder | None
    """The run's folder, or None if the run failed in its preflight."""
    error: str | None


def attempt(
    name: str,
    recipe: str,
    overrides: Sequence[str],
    tags: Mapping[str, str],
    *,
    resume: RunFolder | None = None,
    timeout_s: float | None = None,
) -> Attempt:
    """Trains a recipe in a subflow. `name` names the Prefect run and the MLflow run, which also gets `tags`."""
    overrides = [*overrides, naming_override(name, tags)]
    flow_run_name = name.replace("{", "{{").replace("}", "}}")  # Prefect reads the name as a format string
    subflow = grpo.with_options(flow_run_name=flow_run_name, timeout_seconds=timeout_s)
    resume_path = str(resume.path) if resume else None
    state = subflow(recipe, overrides, resume_path, return_state=True)
    error = None
    if state.name == "TimedOut":
        error = f"It passed its time-out of {timeout_s:g} s."
    elif not state.is_completed():
        cause = state.result(raise_on_failure=False)
        error = scrub(describe(cause) if isinstance(cause, BaseException) else str(state.message))
    return Attempt(run_of(str(state.state_details.flow_run_id)), error)
