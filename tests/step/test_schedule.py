"""Every schedule gives the gradient of the advantages that the ledger has."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from rl_core.algorithm.updates import plan_updates
from rl_core.samples.gates import GATE_NAMES
from rl_core.step.schedule import PLAIN, Backward, Schedule, choose_schedule
from rl_core.step.updates import compute_gradient
from rl_core.store.ledger import Ledger, samples_of
from tests.builders import hf_logprobs, local_trainer, random_samples, recipe
from tests.step.scripted import ScoringNan, ScriptedSource, up_to_the_update
from tests.trainer.gradients import config_for, published

BEFORE, AFTER, IN_UPDATE = Backward
SCHEDULES = [Schedule(BEFORE), *(Schedule(BEFORE, streamed) for streamed in Backward), Schedule(BEFORE, BEFORE, 80)]
LOSSES = {
    "by token": "loss_fn.token_level_loss=true",
    "by sample, with a KL": "loss_fn={token_level_loss: false, reference_policy_kl_penalty: 0.1}",
}
FAULTS = {
    "truncated": lambda one: replace(one, truncated=True),
    "flagged": lambda one: replace(one, flagged=True),
    "failed": lambda one: replace(one, failure="down"),
    "disagrees": lambda one: replace(one, generation_logprobs=one.generation_logprobs - 9),
}
ROWS = st.integers(0, 11)
GRPO = st.fixed_dictionaries(
    {
        "overlong_filtering": st.booleans(),
        "seq_logprob_error_threshold": st.sampled_from([None, 20.0]),
        "exclude_from_baseline": st.lists(st.sampled_from(GATE_NAMES), unique=True),
        "adv_estimator": st.sampled_from([{"name": "grpo"}, {"name": "grpo"}, {"name": "reinforce_plus_plus"}]),
    }
)


@pytest.fixture(scope="module", params=LOSSES)
def engines(request):
    loss = LOSSES[request.param]
    config = config_for(loss)
    with local_trainer(config) as trainer:
        yield loss, trainer, AutoModelForCausalLM.from_pretrained(config.policy.model_name, dtype=torch.float32)


def ledgers_gradient(model, table, by_token):
    """The textbook policy gradient. The KL adds nothing, because the policy is still its reference."""
    terms = []
    for sample, row in zip(samples_of(table), table.to_pylist(), strict=True):
        if row["fate"] == "trained":
            logprobs = hf_logprobs(model, sample.token_ids, sample.positions)
            terms.append(-row["advantages"][0] * logprobs)
    loss = torch.cat(terms).mean() if by_token else torch.stack([term.mean() for term in terms]).mean()
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


@settings(max_examples=12)
@given(
    grpo=GRPO,
    faults=st.dictionaries(ROWS, st.sampled_from(list(FAULTS)), max_size=5),
    scored_nan=st.sets(ROWS, max_size=3),
    early=st.lists(st.integers(0, 2), min_size=1, unique=True),
)
@example(  # Scoring masks no further row, and still changes the advantages of the first group.
    grpo={"overlong_filtering": True, "exclude_from_baseline": ["non_finite"]},
    faults={3: "truncated"},
    scored_nan={3},
    early=[2, 0],
)
def test_every_schedule_gives_the_ledgers_gradient(engines, tmp_path_factory, grpo, faults, scored_nan, early):
    loss, trainer, model = engines
    config = config_for(loss, f"grpo={json.dumps(grpo)}")
    samples = [FAULTS[faults[row]](one) if row in faults else one for row, one in enumerate(random_samples())]
    faulty = ScoringNan(trainer, [samples[row] for row in scored_nan])
    ledger = Ledger(tmp_path_factory.mktemp("ledger"))

    def outcome(schedule):
        batch, held = up_to_the_update(faulty, ScriptedSource(samples, early), schedule, config)
        ledger.write(1, batch)
        (update,) = plan_updates(batch, len(samples))
        compute_gradient(faulty, update, config, held=held)
        return ledger.table(1), published(trainer, gradient=True)

    plain_table, plain = outcome(PLAIN)
    assert {row for row, fired in enumerate(plain_table["non_finite_fired"].to_pylist()) if fired} == scored_nan
    expected = ledgers_gradient(model, plain_table, config.loss_fn.token_level_loss)
    torch.testing.assert_close(plain, expected, rtol=0, atol=1e-5)
    for schedule in SCHEDULES:
        table, gradient = outcome(schedule)
        decided = ["id", "fate", "reasons", "advantages"]
        assert table.select(decided) == plain_table.select(decided)
        torch.testing.assert_close(gradient, plain, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("override", "backward", "streamed"),
    [
        ("grpo.overlong_filtering=true", BEFORE, BEFORE),
        ("grpo.seq_logprob_error_threshold=2.0", IN_UPDATE, AFTER),
        ("grpo.adv_estimator.name=reinforce_plus_plus", BEFORE, IN_UPDATE),
        ("grpo.gates.own.function=own:gate", IN_UPDATE, IN_UPDATE),
        ("policy.train_global_batch_size=8", IN_UPDATE, IN_UPDATE),
        ("grpo.use_dynamic_sampling=true", BEFORE, None),
        ("grpo.stream_groups=false", BEFORE, None),
    ],
)
def test_the_backward_pass_runs_as_early_as_the_recipe_allows(override, backward, streamed):
    assert choose_schedule(recipe(override), side_by_side=True) == Schedule(backward, streamed)
    assert choose_schedule(recipe(override), side_by_side=False) == Schedule(backward)
