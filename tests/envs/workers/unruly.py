"""A reward that does what its reply names, and then answers with the reply's number."""

import asyncio
import os
import signal
import sys
import threading
import time


def fork(child):
    if os.fork() == 0:
        child()


def fork_and_die():
    fork(lambda: time.sleep(600))
    os._exit(1)


def write_everywhere():
    for _ in range(3):
        print('{"result": {"reward": -1}, "number": 1}', flush=True)
        print("noise", file=sys.stderr)


def throw(error):
    raise error


SUCCEEDS = {
    "nothing": lambda: None,
    "prints": write_everywhere,
    "forks a child that returns": lambda: fork(lambda: None),
    "forks a child that exits": lambda: fork(sys.exit),
    "forks a child that raises": lambda: fork(lambda: 1 / 0),
    "leaves an alarm": lambda: signal.setitimer(signal.ITIMER_REAL, 0.05),
    "leaves a thread that ends the worker": lambda: threading.Timer(0.05, os._exit, [1]).start(),
    "dawdles": lambda: time.sleep(0.1),
}
FAILS = {
    "raises": (lambda: 1 / 0, "ZeroDivisionError"),
    "exits": (lambda: sys.exit(3), "SystemExit"),
    "is cancelled": (lambda: throw(asyncio.CancelledError()), "CancelledError"),
    "raises a group": (lambda: throw(BaseExceptionGroup("tasks", [asyncio.CancelledError()])), "BaseExceptionGroup"),
    "crashes": (lambda: os._exit(3), "died"),
    "forks and dies": (fork_and_die, "died"),
    "answers late": (lambda: time.sleep(1.5), "timed out"),
    "hangs": (lambda: time.sleep(600), "timed out"),
}


def reward(completion, row):
    action, _, number = completion.rpartition(" ")
    if action in SUCCEEDS:
        SUCCEEDS[action]()
    elif action in FAILS:
        FAILS[action][0]()
    return float(number) if number.isdigit() else 0


async def async_reward(completion, row):
    await asyncio.sleep(0)
    return reward(completion, row)


def trl_reward(completions, **_):
    return [reward(completion, None) for completion in completions]
