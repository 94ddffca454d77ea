"""Makes a function a Prefect task, without showing Prefect its arguments or its result.

Prefect would hash and walk them, which takes a second for a large batch, and keep every result until the flow ends.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Concatenate

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.runtime.run import Run

type Stage[**P, T] = Callable[Concatenate[Run, P], T]


def stage[**P, T](timing: str | None = None) -> Callable[[Stage[P, T]], Stage[P, T]]:
    """`timing` names the metric that gets the stage's duration."""

    def decorate(function: Stage[P, T]) -> Stage[P, T]:
        @task(name=function.__name__, description=function.__doc__, cache_policy=NO_CACHE, persist_result=False)
        def tracked(work: Callable[[], None]) -> None:
            work()

        @wraps(function)
        def call(run: Run, /, *arguments: P.args, **named: P.kwargs) -> T:
            pending, results = [lambda: function(run, *arguments, **named)], []

            def work() -> None:
                with run.clock.timing(timing) if timing else nullcontext():
                    results.append(pending.pop()())

            tracked(work)
            return results.pop()

        return call

    return decorate
