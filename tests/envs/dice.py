"""An asynchronous tool that draws from every kind of random number generator."""

import asyncio
import random
from functools import cached_property

import numpy as np
import torch

own = random.Random()
modern = np.random.default_rng()
legacy = np.random.RandomState()


class Dice:
    generator = torch.Generator()

    def __init__(self, row):
        self.row = row

    @cached_property
    def _loop(self):
        return asyncio.get_running_loop()

    async def roll(self):
        """Draws seven numbers."""
        assert self._loop is asyncio.get_running_loop()
        draws = [source.random() for source in (random, np.random, own, modern, legacy)]
        return draws + [torch.rand((), generator=source).item() for source in (None, self.generator)]

    def reward(self, completion):
        return 1
