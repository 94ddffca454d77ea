"""Streamed groups wait until they fill packs."""

from dataclasses import replace

import numpy as np
import pytest

from rl_core.step.open_packs import OpenPacks
from rl_core.step.passes import Passes
from rl_core.step.schedule import choose_schedule
from tests.builders import NO_KL, recipe, sample


def group(number, tokens, rewards=(0.0, 1.0), system=()):
    """Two samples that take `tokens` of a pack, after any system prompt. The last token of each is not an input."""
    prompt = [*system, *[number] * (tokens - 2)]
    return [
        sample(reward, str(number), prompt, (200 + member, 9), id=f"{number}-{member}")
        for member, reward in enumerate(rewards)
    ]


@pytest.mark.parametrize(
    ("sizes", "released"),
    [
        ([30, 30, 30, 30], [0, 0, 3, 0]),
        ([40, 40, 40, 40, 40], [0, 0, 2, 0, 2]),
        ([60, 95], [0, 2]),
        ([130, 130, 130], [0, 0, 3]),
    ],
)
def test_packs_go_once_they_are_nearly_full_or_the_next_group_does_not_fit(sizes, released):
    packs = OpenPacks(100, shares_prefixes=True)
    assert [len(packs.add(group(number, size))) // 2 for number, size in enumerate(sizes)] == released


@pytest.mark.parametrize(("shares_prefixes", "groups"), [(True, 7), (False, 1)])
def test_a_shared_system_prompt_counts_once(shares_prefixes, groups):
    packs = OpenPacks(100, shares_prefixes=shares_prefixes)
    released = [len(packs.add(group(number, 10, system=[250] * 22))) // 2 for number in range(7)]
    assert next(filter(None, released)) == groups


class Recording:
    """Notes the groups of each pass. tests/step/test_schedule.py checks the gradient on the real trainer."""

    def __init__(self):
        self.passes = []

    def score(self, sequences, reference=False):
        return self._note("score", sequences)

    def add_gradient(self, update, is_first):
        return self._note("backward", {number: row.tokens for number, row in update.rows.items()})

    def finish_gradient(self, factor):
        pass

    def _note(self, name, sequences):
        self.passes.append((name, sorted({int(tokens.group) for tokens in sequences.values()})))
        return {number: np.full(2, -1.0, np.float32) for number in sequences}


def test_groups_without_an_advantage_fill_packs_of_their_own_and_none_waits_for_the_last_group():
    config = recipe(NO_KL, "grpo={num_prompts_per_step: 8, num_generations_per_prompt: 2}")
    groups = [group(number, 45, rewards=(0.0, number % 2)) for number in range(8)]
    groups = [[replace(one, policy_logprobs=None) for one in samples] for samples in groups]
    trainer = Recording()
    passes = Passes(lambda: trainer, choose_schedule(config, side_by_side=True, pack_tokens=100), config)
    for samples in groups:
        passes.while_waiting(samples)
    assert trainer.passes == [("score", [0, 2]), ("backward", [1, 3]), ("backward", [5]), ("score", [4, 6])]
    scored, _ = passes.finish([one for samples in groups for one in samples])
    assert trainer.passes[4:] == [("backward", [7])] and all(one.policy_logprobs is not None for one in scored)


def test_each_replica_must_get_a_pack():
    def tokens(*overrides):
        return choose_schedule(recipe(*overrides), side_by_side=True, pack_tokens=100, ranks=4).streamed_tokens

    assert tokens() == 400 and tokens("policy.megatron_cfg.tensor_model_parallel_size=2") == 200
    assert tokens("policy.sequence_packing.enabled=false") == 0
