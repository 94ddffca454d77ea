"""What the viewer is given: lists, a prompt's history, and samples token by token."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_core.algorithm.masking import mask_batch
from rl_core.analysis.reading.listing import PAGE_SIZE, Filter, list_samples, prompt_history
from rl_core.analysis.reading.samples import Reader
from rl_core.analysis.reading.tokens import Decoder
from rl_core.errors import BadInput
from rl_core.samples.sample import Turn
from tests.builders import recipe, sample, with_samples
from tests.reports.viewing import encoder, saying
from tests.running import rows


def listed(run, **wanted):
    return [(found.step, found.id) for found in list_samples(run, Filter(**wanted)).samples]


def test_filters_and_pages_give_the_ledgers_rows(gated_run):
    newest_first = sorted(rows(gated_run), key=lambda row: (-row["step"], row["row"]))

    def expected(condition):
        return [(row["step"], row["id"]) for row in newest_first if condition(row)]

    assert list_samples(gated_run, Filter()).total == len(newest_first) > 2 * PAGE_SIZE
    assert listed(gated_run, page=1) == expected(lambda row: True)[PAGE_SIZE : 2 * PAGE_SIZE]
    assert listed(gated_run, only="gate:env_flag") == expected(lambda row: row["env_flag_fired"]) != []
    assert listed(gated_run, only="masked", step=2) == expected(lambda row: (row["fate"], row["step"]) == ("masked", 2))
    prompt_id = newest_first[0]["prompt_id"]
    assert listed(gated_run, prompt=prompt_id) == expected(lambda row: row["prompt_id"] == prompt_id)
    for order, sign in (("highest reward", -1), ("lowest reward", 1)):
        rewards = sorted(
            (row["reward"] for row in newest_first if not math.isnan(row["reward"])), key=lambda r: sign * r
        )
        assert [found.reward for found in list_samples(gated_run, Filter(order=order)).samples] == rewards[:PAGE_SIZE]
    assert listed(gated_run, split="validation") == listed(gated_run, page=99) == []
    with pytest.raises(BadInput, match="only by trained"):
        listed(gated_run, only="gate:none")


def test_a_search_is_literal_ignores_case_and_shows_its_match(gated_run, tmp_path):
    texts = ["x" * 500 + " It's 100% Äpfel", "100 äpfel", "100_ äpfel"]
    run = with_samples(gated_run, tmp_path, [saying(gated_run, text, id=str(n)) for n, text in enumerate(texts)])
    (found,) = list_samples(run, Filter(reply="it's 100% äPFEL")).samples
    assert found.id == "0" and found.excerpt.endswith("It's 100% Äpfel")
    assert listed(run, reply="100_") == [(1, "2")] and listed(run, reply="Say") == []


def test_a_prompts_history_counts_equal_replies_in_each_step(gated_run, tmp_path):
    def replies(*texts):
        return [
            saying(gated_run, text, id=str(n), reward=float(text == "yes"), prompt_id="t:1" if text else "t:2")
            for n, text in enumerate(texts)
        ]

    run = with_samples(gated_run, tmp_path, replies("yes", "no", "no", ""))
    run.ledger.write(3, mask_batch(replies("yes", "yes"), recipe()))
    first, last = prompt_history(run, "train", "t:1")
    assert (first.step, first.samples, first.correct, last.step, last.reward) == (1, 3, 1, 3, 1)
    assert [(reply.text, reply.count, reply.id) for reply in first.replies] == [("no", 2, "1"), ("yes", 1, "0")]


def test_the_pieces_of_any_tokens_make_up_their_text(gated_run):
    decoder = Decoder(gated_run)

    @given(st.text(max_size=30).map(encoder(gated_run)) | st.lists(st.integers(0, 255), max_size=30))
    def check(ids):
        pieces = list(decoder.pieces(ids))
        assert "".join(piece for _, piece in pieces) == decoder.text(ids)
        assert [token for place, _ in pieces for token in ids[place]] == ids

    check()


def test_each_token_has_its_turns_advantage_and_its_own_gap(gated_run, tmp_path):
    ids = np.array(encoder(gated_run)("Q?ab!cé"))
    turns = (Turn(2, 4), Turn(5, 8, invalid_tool_call=True))
    generation = np.array([-1, -2, -3, -4, -5], np.float32)
    gaps = np.array([0, 0.5, 0, 0.25, -1], np.float32)
    facts = {"token_ids": ids, "turns": turns, "generation_logprobs": generation, "policy_logprobs": generation + gaps}
    batch = mask_batch([sample(1.0, id="two", **facts), sample(0.0)], recipe("grpo.invalid_tool_call_advantage=-3"))
    run = with_samples(gated_run, tmp_path, [sample()])
    run.ledger.write(1, batch)
    reading = Reader(run, "train").sample(1, "two")
    good = batch.advantages.values[0]
    shown = [[(piece.text, piece.advantage, piece.gap) for piece in passage.pieces] for passage in reading.passages]
    assert shown == [
        [("Q?", None, None)],
        [("a", good, 0), ("b", good, 0.5)],
        [("!", None, None)],
        [("c", -3, 0), ("é", -3, -1)],
    ]


def test_a_group_is_found_by_its_id_and_only_its_long_turns_are_cut(gated_run, tmp_path):
    samples = [sample(float(n % 5), group=f"g{n % 150}", id=str(n)) for n in range(300)]
    samples[299] = replace(saying(gated_run, "a" * 1500, group="g149", id="299"), flagged=True)
    run = with_samples(gated_run, tmp_path, samples)
    short, long = Reader(run, "train").group(1, "299").members
    pieces = long.passages[1].pieces
    assert (short.id, len(pieces), pieces[500].left_out) == ("149", 1001, 500)
    assert long.reasons == ["env_flag"] and long.advantage is pieces[0].advantage is None
    assert len(Reader(run, "train").sample(1, "299").passages[1].pieces) == 1500
