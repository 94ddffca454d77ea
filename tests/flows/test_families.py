"""Whole runs of the bundled mixture and hybrid."""

from statistics import mean

import pytest
import torch

from rl_core import BadInput
from rl_core.model.files import TensorFolder
from rl_core.model.hub import open_repository
from tests.running import SHORT, ledger_text, rows, weights

RECIPES = ["smoke-moe", "smoke-hybrid"]
SAVING = (*SHORT, "checkpointing={enabled: true, save_period: 2}", "grpo.num_prompts_per_step=4")
TWO_EXPERT_RANKS = ("cluster.gpus_per_node=2", "policy.megatron_cfg.expert_model_parallel_size=2")


def steps(count):
    return f"grpo.max_num_steps={count}"


@pytest.mark.verify
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipe_learns_while_the_engines_agree(train, recipe):
    series = train(recipe=recipe).journal.series()
    rewards = list(series["train/reward"].values())
    assert mean(rewards[-5:]) > mean(rewards[:4]) + 0.1
    assert series["validation/accuracy"][15] > series["validation/accuracy"][0] + 0.1
    assert max(series["train/token_mult_prob_error"].values()) < 1.001
    assert ("train/moe/rerouted_share" in series) == (recipe == "smoke-moe")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_equals_an_unbroken_one(train, recipe):
    unbroken = train(*SAVING, steps(4), recipe=recipe)
    first = train(*SAVING, steps(2), recipe=recipe)
    halfway = weights(first)
    resumed = train(steps(4), resume=first)
    assert resumed.path == first.path
    assert ledger_text(resumed) == ledger_text(unbroken)
    assert weights(resumed) == weights(unbroken) != halfway


@pytest.mark.verify
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_resumes_on_two_expert_ranks_and_then_on_one_again(train, recipe):
    """Sums are taken in another order there, so the weights agree only closely. The samples are the same."""
    unbroken = train(*SAVING, steps(6), recipe=recipe)
    run = train(*SAVING, steps(2), recipe=recipe)
    assert train(steps(4), *TWO_EXPERT_RANKS, resume=run).path == run.path
    one_rank = ("cluster.gpus_per_node=1", "policy.megatron_cfg.expert_model_parallel_size=1")
    assert train(steps(6), *one_rank, resume=run).path == run.path
    assert [row["token_ids"] for row in rows(run)] == [row["token_ids"] for row in rows(unbroken)]
    norms = run.journal.series()["train/grad_norm"]
    assert norms == pytest.approx(unbroken.journal.series()["train/grad_norm"], rel=1e-3)
    # One update moves a weight by about the learning rate, 5e-4, so a lost Adam state would show.
    torch.testing.assert_close(dict(TensorFolder(run.final)), dict(TensorFolder(unbroken.final)), rtol=0, atol=2e-5)


def test_an_unknown_built_in_model_is_refused_with_the_known_ones():
    with pytest.raises(BadInput, match=r"no model builtin:moe\. .* builtin:tiny, .*builtin:tiny-moe"):
        open_repository("policy.model_name", "builtin:moe")
