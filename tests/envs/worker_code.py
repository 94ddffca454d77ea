"""Rewards and tools that depend on how a worker runs them."""

import asyncio
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import httpx
from pydantic import Field

client = httpx.AsyncClient(trust_env=False)


async def ask_judge(completion, row):
    return float((await client.get(row["url"])).text)


async def touch_later(completion, row):
    asyncio.get_running_loop().call_later(0.05, Path(row["path"]).touch)
    return 1


def start_programs(completion, row):
    """Starts a child and an orphan. Before it hangs, it also starts one of each in a session of its own."""
    if completion not in ("hang", "crash"):
        return 1
    for new_session in (False, True) if completion == "hang" else (False,):
        for script in ('echo $$ >> "$0"; echo; exec sleep 600', 'sleep 600 & echo $! >> "$0"; echo'):
            shell = subprocess.Popen(
                ["sh", "-c", script, row["path"]], stdout=subprocess.PIPE, start_new_session=new_session
            )
            shell.stdout.readline()
    if completion == "hang":
        time.sleep(600)
    os._exit(3)


def is_wanted(completion, row):
    return completion == row["wanted"]


class Wanted:
    def __init__(self, row):
        self.row = row

    def idle(self):
        """Does nothing."""

    def reward(self, completion):
        return is_wanted(completion, self.row)


@dataclass
class Point:
    x: int


class Typed:
    def use(
        self,
        count: Annotated[int, Field(gt=0)],
        scale: float = None,  # noqa: RUF013
        mode: Literal["fast", "slow"] = "slow",
        point: Point | None = None,
        pair: tuple[int, str] = (0, ""),
        free=0,
        **others,
    ):
        """Takes an argument of each kind."""
