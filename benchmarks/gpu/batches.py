"""Random prompts for whole steps, and random batches for a trainer alone."""

import random
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rl_core.algorithm.updates import Denominators, Row, Tokens, Update
from rl_core.config.algorithm import Loss
from rl_core.samples.arrays import TokenArrays
from rl_core.samples.sample import Ints

LOSS = Loss(reference_policy_kl_penalty=0.0)
_TEMPLATE_TOKENS = 3


@dataclass(frozen=True)
class Group:
    """The lengths of a prompt and of its replies."""

    prompt: int
    replies: Sequence[int]


def random_questions(count: int, prompt_tokens: int) -> list[str]:
    """Returns texts that have this many tokens with the chat template. A letter is a token."""
    letters = random.Random(0)
    return ["".join(letters.choices(string.ascii_letters, k=prompt_tokens - _TEMPLATE_TOKENS)) for _ in range(count)]


def random_update(
    groups: Sequence[Group], vocabulary: int, routes: Callable[[Ints], TokenArrays] | None = None
) -> Update:
    """`routes` gives a sequence the routes that the trainer is to replay."""
    numbers = np.random.default_rng(0)
    rows: dict[int, Row] = {}
    for name, group in enumerate(groups):
        prompt = numbers.integers(vocabulary, size=group.prompt)
        for length in group.replies:
            ids = np.concatenate([prompt, numbers.integers(vocabulary, size=length)])
            tokens = Tokens(ids, np.arange(group.prompt, len(ids)), str(name), routes(ids) if routes else {})
            advantages = np.full(length, numbers.normal(), dtype=np.float32)
            generation = np.full(length, -np.log(vocabulary), dtype=np.float32)
            rows[len(rows)] = Row(tokens, advantages, generation, previous=None, reference=None)
    return Update(rows, Denominators(sum(len(row.advantages) for row in rows.values()), len(rows)))
