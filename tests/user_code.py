"""Rewards and tools as users write them."""

import math
import os
import time


def varied_if_odd(completion, row):
    return sum(completion.encode()) / 1000 * int(row["answer"])


def digit(completion, row):
    return float(completion.endswith(row["answer"]))


def picky(completion, row):
    if row["answer"] == "17" and completion.endswith("17"):
        raise ValueError("not this one")
    return digit(completion, row)


def constant(completion, row):
    return 1.0


def by_length(completion, row):
    return len(completion) / 10


def flags_nothing(completion, row):
    return {"reward": digit(completion, row), "mask_sample": False}


def flags_everything(completion, row):
    return {"reward": digit(completion, row), "mask_sample": True}


def slow(completion, row):
    time.sleep(0.05)
    return digit(completion, row)


def as_told(completion, row):
    match completion:
        case "hang":
            time.sleep(600)
        case "raise":
            raise ValueError("no grader today")
        case "exit":
            os._exit(3)
        case "nan":
            return math.nan
        case "text":
            return "good"
        case "misspelt":
            return {"reward": 1, "mask": True}
        case "flag":
            return {"reward": 0.5, "mask_sample": True}
    return float(row["Bonus"])


class Counter:
    def __init__(self, row):
        self.total, self.goal = 0, int(row["answer"])

    def add(self, amount: int) -> int:
        """Adds to the total."""
        self.total += amount
        return self.total

    def dump(self) -> str:
        """Says far too much."""
        return "x" * 5000

    def wait(self) -> None:
        """Never returns."""
        time.sleep(600)

    def reward(self, completion):
        return float(self.total == self.goal)
