"""The options that Winnow's tasks give to Prefect.

No task is cached and no result is stored: hashing a batch takes seconds, and a run resumes from its own folder.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypedDict

from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.runtime import task_run

_STEP: ContextVar[int | None] = ContextVar("step", default=None)


class TaskOptions(TypedDict, total=False):
    cache_policy: CachePolicy
    persist_result: bool
    task_run_name: Callable[[], str]
    retries: int
    retry_delay_seconds: float
    retry_condition_fn: Callable[[Any, Any, State[Any]], bool]


@contextmanager
def naming_tasks_by_step(step: int) -> Iterator[None]:
    token = _STEP.set(step)
    try:
        yield
    finally:
        _STEP.reset(token)


@contextmanager
def forgetting_task_results() -> Iterator[None]:
    """Makes Prefect forget, after the block, which task run each of the block's results came from.

    Prefect draws its graph from these links. It makes one for every sample, and would keep them until the flow ends.
    """
    context = FlowRunContext.get()
    links = context.run_results if context else {}
    earlier_links = dict(links)
    yield
    links.clear()
    links.update(earlier_links)


def _task_run_name() -> str:
    stage = str(task_run.task_name).replace("_", " ")
    step = _STEP.get()
    return stage if step is None else f"step {step}: {stage}"


def _may_pass(task: Any, task_run: Any, state: State[Any]) -> bool:
    """Tells whether an error may pass, as a network file system's does. A full disk arrives as `RunFailed`."""
    return isinstance(state.data, OSError)


RUN_ONCE: TaskOptions = {"cache_policy": NO_CACHE, "persist_result": False, "task_run_name": _task_run_name}
"""For a task that changes an engine or appends to a record, and for one that would only fail the same way again."""

SAFE_TO_REPEAT: TaskOptions = {**RUN_ONCE, "retries": 2, "retry_delay_seconds": 1.0, "retry_condition_fn": _may_pass}
"""For a task whose only effect is an atomic write."""
