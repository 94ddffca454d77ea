"""Runs coroutines side by side."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any


async def gather[T](work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the coroutines at once. The first error cancels the others, and is raised as it is."""
    tasks = list(map(asyncio.create_task, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
