"""Divides a long stream of items into batches, and works on them on several cores."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any

BATCH_ITEMS = 1024
BATCHES_ALONE = 16
"""So many batches are done in this process. A short stream then needs no fork, and a fork needs no import."""
_BATCH_BYTES = 2**22
_MOST_FORKS = 8

_work: Callable[[list[Any]], Any]
"""In a fork, the function that it has inherited."""


def map_batches[T, R](work: Callable[[list[T]], R], items: Iterable[T], *, may_fork: bool = True) -> Iterator[R]:
    """Yields `work` of each batch, in order. An earlier item's error is raised before a later one's.

    `work` may run in a fork, so only its result counts, and it must use neither torch nor another thread.
    """
    batches = _pickled_batches(items)
    forks = min(len(os.sched_getaffinity(0)), _MOST_FORKS) if may_fork and sys.platform == "linux" else 1
    for batch in islice(batches, BATCHES_ALONE if forks > 1 else None):
        yield work(list(map(pickle.loads, batch)))
    if first := next(batches, None):
        yield from _map_in_forks(work, chain([first], batches), forks)


def _pickled_batches(items: Iterable[Any]) -> Iterator[list[bytes]]:
    """Yields batches that are limited in items and in bytes. If `items` raises, the items before that come first."""
    batch = []
    size = 0
    try:
        for item in items:
            batch.append(pickle.dumps(item))
            size += len(batch[-1])
            if len(batch) == BATCH_ITEMS or size > _BATCH_BYTES:
                yield batch
                batch = []
                size = 0
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def _map_in_forks[R](work: Callable[[list[Any]], R], batches: Iterator[list[bytes]], forks: int) -> Iterator[R]:
    pending: deque[Future[R]] = deque()
    with ProcessPoolExecutor(forks, multiprocessing.get_context("fork"), _begin_fork, (work,)) as pool:
        while True:
            try:
                batch = next(batches, None)
            except Exception:
                yield from (future.result() for future in pending)
                raise
            if batch is None:
                break
            pending.append(pool.submit(_work_in_fork, batch))
            if len(pending) > 2 * forks:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _begin_fork(work: Callable[[list[Any]], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's threads are not in the fork.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends its forks.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A fork that outlived a killed parent would keep the parent's file locks."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _work_in_fork(batch: list[bytes]) -> Any:
    return _work(list(map(pickle.loads, batch)))
