"""`grpo.skip_settled_prompts`."""

import math
from collections import Counter

import pytest

from rl_core.rollout.settled import SettledPrompts
from tests.builders import recipe, sample
from tests.running import ledger_text, reward, rows, weights, write_rows


def group(*rewards):
    return [sample(value, prompt_id="p") for value in rewards]


def share_drawn(settled):
    return sum(not settled.skips("p", position) for position in range(2000)) / 2000


def test_each_equal_group_halves_the_draws_down_to_an_eighth_and_one_unequal_group_restores_them():
    settled = SettledPrompts(0, {})
    for expected in (1 / 2, 1 / 4, 1 / 8, 1 / 8):
        settled.record(group(1, 1, 1), recipe())
        assert share_drawn(settled) == pytest.approx(expected, abs=0.03)
    settled.record(group(1, 0, 1), recipe())
    assert share_drawn(settled) == 1


def test_failed_rollouts_settle_nothing():
    settled = SettledPrompts(0, {})
    settled.record(group(1, math.nan, math.nan), recipe())
    assert share_drawn(settled) == 1


@pytest.mark.slow
def test_a_run_prefers_prompts_that_teach_counts_its_skips_and_resumes_exactly(train, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": f"Say {n}", "answer": n % 2} for n in range(4)])
    shape = "grpo={skip_settled_prompts: true, num_prompts_per_step: 4, num_generations_per_prompt: 4}"
    settings = f"data.train={data}", reward("varied_if_odd"), shape, "checkpointing.enabled=true"
    unbroken = train(*settings, "grpo.max_num_steps=5")
    draws = Counter(int(row["prompt_id"].rpartition(":")[2]) % 2 for row in rows(unbroken))  # Lines count from 1.
    assert draws[0] > 1.5 * draws[1] > 0
    skipped = sum(unbroken.journal.series()["train/prompts/skipped"].values())
    assert unbroken.checkpoints.all()[-1].progress.position == 20 + skipped > 20

    resumed = train("grpo.max_num_steps=5", resume=train(*settings, "grpo.max_num_steps=2"))
    assert ledger_text(resumed) == ledger_text(unbroken) and weights(resumed) == weights(unbroken)
