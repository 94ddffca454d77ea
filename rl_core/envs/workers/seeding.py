"""Seeds the random number generators of a worker, which it otherwise shares with every other fork."""

import inspect
import random
import sys
from collections.abc import Callable
from typing import Any


def seed_generators(seed: int, target: Callable[..., Any]) -> None:
    """Seeds `random`, NumPy and torch if they are imported, and the generators in a class or in its module."""
    numpy = sys.modules.get("numpy")
    torch = sys.modules.get("torch")
    seeds = random.Random(seed)
    random.seed(seeds.getrandbits(63))
    if numpy:
        numpy.random.seed(divmod(seeds.getrandbits(64), 2**32))  # it takes words of 32 bits
    if torch:
        torch.manual_seed(seeds.getrandbits(63))

    for value in _shared_values(target):
        if isinstance(value, random.Random):
            value.seed(seeds.getrandbits(63))
        elif numpy and isinstance(value, numpy.random.RandomState):
            value.seed(divmod(seeds.getrandbits(64), 2**32))
        elif numpy and isinstance(value, numpy.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seeds.getrandbits(63)).state
        elif torch and isinstance(value, torch.Generator):
            value.manual_seed(seeds.getrandbits(63))


def _shared_values(target: Callable[..., Any]) -> list[object]:
    """Returns the attributes of a function, or of a class and its bases, and the globals of their modules."""
    values: list[object] = []
    for base in target.__mro__[:-1] if inspect.isclass(target) else [target]:
        values += getattr(base, "__dict__", {}).values()
        if module := inspect.getmodule(base):
            values += vars(module).values()
    return values
