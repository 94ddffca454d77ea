"""Stored samples, and recipes that train on them."""

import numpy as np

from rl_core.samples.sample import Sample, Turn
from tests.builders import recipe
from tests.random_models import random_model


def stored(name, group, prompt, reply, **facts):
    turns = (Turn(len(prompt), len(prompt) + len(reply)),) if len(reply) else ()
    return Sample(name, group, np.array([*prompt, *reply], dtype=np.int32), turns, **facts)


def conversations(count=6, seed=0):
    """They share a system prompt, and every other one has two turns."""
    random = np.random.default_rng(seed)
    system = random.integers(3, 250, size=9).tolist()
    samples = []
    for number in range(count):
        ids = np.array([*system, *random.integers(3, 250, size=random.integers(14, 24))], dtype=np.int32)
        turns = (Turn(12, 15), Turn(19, len(ids))) if number % 2 else (Turn(13, len(ids)),)
        samples.append(Sample(str(number), str(number), ids, turns))
    return samples


def pairs(count=4, seed=0):
    random = np.random.default_rng(seed)
    samples = []
    for number in range(count):
        prompt = random.integers(3, 250, size=random.integers(5, 20)).tolist()
        for preferred in (True, False):
            reply = random.integers(3, 250, size=random.integers(2, 9)).tolist()
            samples.append(stored(f"{number}-{preferred}", str(number), prompt, reply, preferred=preferred))
    return samples


def sft(*overrides, architecture="llama"):
    return recipe("sft={}", *overrides, model=random_model(architecture))


def dpo(*overrides, architecture="llama"):
    return recipe("dpo.reference_policy_kl_penalty=0.5", *overrides, model=random_model(architecture))
