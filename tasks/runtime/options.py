"""The options that Winnow's tasks give to Prefect.

No task is cached and no result is stored: hashing a batch takes seconds, and a run resumes from its own folder.
"""

from collections.abc import Callable
from typing import Any, TypedDict

from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.client.schemas.objects import State


class TaskOptions(TypedDict, total=False):
    cache_policy: CachePolicy
    persist_result: bool
    retries: int
    retry_delay_seconds: float
    retry_condition_fn: Callable[[Any, Any, State[Any]], bool]


def _may_pass(task: Any, task_run: Any, state: State[Any]) -> bool:
    """Tells whether an error may pass, as a network file system's does. A full disk arrives as `RunFailed`."""
    return isinstance(state.data, OSError)


RUN_ONCE: TaskOptions = {"cache_policy": NO_CACHE, "persist_result": False}
"""For a task that changes an engine or appends to a record, and for one that would only fail the same way again."""

SAFE_TO_REPEAT: TaskOptions = {**RUN_ONCE, "retries": 2, "retry_delay_seconds": 1.0, "retry_condition_fn": _may_pass}
"""For a task whose only effect is an atomic write."""
