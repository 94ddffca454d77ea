"""The prefix tree, and samples whose history was rewritten."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise, zip_longest

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_core.algorithm.loss import PolicyLoss
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import Tokens, plan_updates
from rl_core.config.policy.trainer import SequencePacking
from rl_core.samples.sample import Turn
from rl_core.trainer.packing import plan_packs
from rl_core.trainer.ranks import wire
from tests.builders import hf_logprobs, sample
from tests.random_models import hf_model
from tests.trainer.families import with_stored_names
from tests.trainer.gradients import Result, assert_same, config_for, on_one_rank

GSPO = "loss_fn={sequence_level_importance_ratios: true, token_level_loss: false}"
contexts = st.lists(st.integers(0, 2), min_size=2, max_size=12)


def as_tokens(row_contexts, group):
    starts = np.cumsum([0, *map(len, row_contexts)])
    positions = np.concatenate([np.arange(start + 1, end) for start, end in pairwise(starts)])
    return Tokens(np.concatenate(row_contexts), positions, group, context_starts=tuple(starts[:-1].tolist()))


@given(st.lists(st.lists(contexts, min_size=1, max_size=2), min_size=1, max_size=12), st.integers(8, 300), st.data())
def test_each_token_sees_exactly_its_own_context(rows, capacity, data):
    sequences = {row: as_tokens(own, data.draw(st.sampled_from("abc"))) for row, own in enumerate(rows)}
    ranks = data.draw(st.integers(1, 3))
    in_rounds = data.draw(st.booleans())
    shares = plan_packs(sequences, SequencePacking(train_mb_tokens=capacity), ranks, 64, in_rounds=in_rounds)
    packs = [pack for share in shares for pack in share]
    assert sorted(row for pack in packs for row in pack.rows) == list(sequences)
    for pack in packs:
        assert len(pack.ids) <= capacity or len(pack.rows) == 1
        wanted = [context[:end] for row in pack.rows for context in rows[row] for end in range(2, len(context) + 1)]
        for source, target, expected in zip(pack.sources, pack.targets, wanted, strict=True):
            visible = next(segment.visible for segment in pack.segments if source in segment.own)
            seen = visible[visible <= source]
            assert [*pack.ids[seen], target] == expected
            assert pack.positions[seen].tolist() == list(range(len(seen)))
        if len(pack.ids) <= capacity:
            prefixes = {tuple(context[:-1]) for context in wanted}
            assert len(pack.ids) == len(prefixes)


def groups_of(reply_lengths, prompt_tokens=10):
    """Returns a group for each list of lengths. Only a group's prompt is common to its rows."""
    rows = {}
    for group, lengths in enumerate(reply_lengths):
        for length in lengths:
            ids = np.concatenate([np.full(prompt_tokens, group), np.full(length + 1, len(rows))])
            rows[len(rows)] = Tokens(ids, np.arange(prompt_tokens, len(ids)), str(group))
    return rows


@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=5), min_size=3, max_size=9), st.data())
def test_only_a_group_that_no_pack_can_hold_is_cut(reply_lengths, data):
    sequences = groups_of(reply_lengths)
    capacity = data.draw(st.integers(50, 200))
    config = SequencePacking(train_mb_tokens=capacity)
    shares = plan_packs(sequences, config, data.draw(st.integers(1, 3)), 64, in_rounds=data.draw(st.booleans()))
    pieces = Counter(group for share in shares for pack in share for group in {sequences[r].group for r in pack.rows})
    for group, lengths in enumerate(reply_lengths):
        assert (pieces[str(group)] == 1) == (10 + sum(lengths) <= capacity)


@pytest.mark.parametrize("reply_lengths", [[[30, 30, 60, 60]], [[25], [25], [55], [55]]])
def test_packs_are_filled_by_size_where_the_order_of_tokens_would_need_one_more(reply_lengths):
    (packs,) = plan_packs(groups_of(reply_lengths), SequencePacking(train_mb_tokens=100), 1, 64)
    assert [len(pack.ids) for pack in packs] == [100, 100]


@pytest.mark.parametrize(("median_reply", "capacity"), [(300, 16384), (1500, 16384), (1500, 8192)])
def test_ranks_that_wait_for_each_other_in_every_pack_get_even_rounds(median_reply, capacity):
    random = np.random.default_rng(0)
    medians = random.lognormal(np.log(median_reply), 0.5, size=(64, 1))
    sequences = groups_of((medians * random.lognormal(0, 0.5, size=(64, 16))).clip(1, 6144).astype(int), 150)

    def waited_for(**options):
        """Returns the tokens of each round's largest pack, relative to the mean rank's."""
        shares = plan_packs(sequences, SequencePacking(train_mb_tokens=capacity), 16, 2048, **options)
        sizes = [[len(pack.ids) for pack in share] for share in shares]
        return sum(map(max, zip_longest(*sizes, fillvalue=0))) / np.mean([sum(share) for share in sizes])

    assert waited_for(in_rounds=True) < min(1.08, waited_for())


def tree_of_samples():
    """Three groups share a system prompt. In each, two samples share a turn, and one has its history rewritten."""
    random = np.random.default_rng(0)

    def tokens(count):
        return random.integers(256, size=count).tolist()

    system = tokens(70)
    samples = []
    for group in "abc":
        prompt = system + tokens(9)
        shared_turn = tokens(12)
        for reply in (shared_turn + tokens(5), shared_turn + tokens(8), tokens(3)):
            samples.append(sample(random.random(), group, prompt, reply, policy_logprobs=None))
        first = prompt + tokens(6)
        second = prompt + tokens(4) + tokens(5)
        turns = Turn(79, 85), Turn(85 + 83, 85 + 88, context_start=85)
        facts = {"turns": turns, "token_ids": np.array(first + second), "policy_logprobs": None}
        samples.append(sample(random.random(), group, reply=[0] * 11, **facts))
    return samples


def test_a_system_prompt_a_prompt_and_a_turn_are_each_held_once(tmp_path):
    wire.write_sequences(tmp_path / "rows", dict(enumerate(map(Tokens.of, tree_of_samples()))))
    ((pack,),) = plan_packs(wire.read_sequences(tmp_path / "rows"), SequencePacking(), 1, 64)
    assert len(pack.ids) == 70 + 3 * (9 + 12 + 4 + 7 + 2 + 5 + 8)


def test_a_branch_that_saves_less_than_it_costs_is_left_out_unless_the_pack_needs_the_room():
    prompt = list(range(200))
    samples = [sample(prompt=prompt, reply=reply) for reply in ([7, 1, 1], [7, 2, 2], [8, 3, 3])]
    sequences = dict(enumerate(map(Tokens.of, samples)))
    packs = [plan_packs(sequences, SequencePacking(train_mb_tokens=size), 1, 64)[0] for size in (205, 300)]
    assert [(len(pack.ids), len(pack.segments)) for (pack,) in packs] == [(205, 5), (206, 4)]


def each_turn_alone(samples, config):
    """transformers reads each turn in its own context, and shares nothing."""
    model = hf_model(config.policy.model_name)

    def logprobs_of(one, turn):
        positions = np.arange(turn.start, turn.end) - turn.context_start
        return hf_logprobs(model, one.token_ids[turn.context_start : turn.end], positions)

    current = [torch.cat([logprobs_of(one, turn) for turn in one.turns]) for one in samples]
    scored = [replace(one, policy_logprobs=now.detach().numpy()) for one, now in zip(samples, current, strict=True)]
    (update,) = plan_updates(mask_batch(scored, config), len(samples))
    loss = PolicyLoss(torch.cat(current), list(update.rows.values()), update.denominators, config.loss_fn).value
    loss.backward()
    gradient = with_stored_names(model, {name: tensor.grad for name, tensor in model.named_parameters()})
    return Result(loss.item(), [one.policy_logprobs for one in scored], gradient)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text", "nemotron_h:dense", "mistral"])
def test_the_tree_and_split_histories_leave_loss_and_gradient_as_they_are(architecture):
    config = config_for(GSPO, architecture=architecture)
    expected = each_turn_alone(tree_of_samples(), config)
    actual = on_one_rank(tree_of_samples(), config)
    assert_same(actual, expected)
    np.testing.assert_allclose(np.concatenate(actual.logprobs), np.concatenate(expected.logprobs), atol=1e-4)
