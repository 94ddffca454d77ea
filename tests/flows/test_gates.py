"""All declared gates at once, through the real flow. `tests/step/test_gates.py` tries each alone."""

import pytest

from rl_core.envs.conversation import Conversation
from rl_core.samples.gates import GATES
from tests.builders import switch, with_other_tokens
from tests.running import ASYNC, logged, mlflow_of, reward, rows, weights

# No reply is cut off and every reward differs, so that only planted samples fire and each has a gradient.
QUIET = (reward("by_length"), "policy.generation.max_new_tokens=40", "grpo.num_prompts_per_step=2")
PLANTED = {f"{step}-{step - 1}-{member}": gate for step in (1, 2) for member, gate in enumerate(GATES)}


def spoil(monkeypatch, change):
    """Injects the faults where a rollout becomes a sample, as an environment or an engine would."""

    def to_sample(self, sample_id, group_id, outcome, real=Conversation.to_sample):
        sample = real(self, sample_id, group_id, outcome)
        return PLANTED[sample_id].plant(change(sample)) if sample_id in PLANTED else sample

    monkeypatch.setattr(Conversation, "to_sample", to_sample)


@pytest.mark.parametrize("mode", [(), pytest.param(ASYNC, marks=pytest.mark.slow)], ids=["sync", "async"])
def test_the_ledger_mlflow_and_the_weights_follow_the_gates_settings(train, monkeypatch, mode):
    def run(on, change=lambda sample: sample):
        with monkeypatch.context() as patch:
            spoil(patch, change)
            done = train(*QUIET, *mode, "guards.max_logprob_error=null", *(s for g in GATES for s in switch(g, on)))
        ledger = rows(done)
        enabled = [gate for gate in GATES if on or not gate.key]
        first_reasons = {row["id"]: row["reasons"][0] for row in ledger if row["fate"] != "trained"}
        assert first_reasons == {sample: gate.name for sample, gate in PLANTED.items() if gate in enabled}
        assert logged(done, "train/num_valid_samples") == [(1, 16 - len(enabled)), (2, 16 - len(enabled))]
        assert all(row["policy_logprobs"] for row in ledger)
        return done, enabled

    on, _ = run(True)
    off, always_on = run(False)
    for done, enabled in [(on, GATES), (off, always_on)]:
        assert all(len(row["reasons"]) <= 1 for row in rows(done))
        for gate in GATES:
            fired = [row["id"] for row in rows(done) if row[f"{gate.name}_fired"]]
            assert fired == [sample for sample, planted in PLANTED.items() if planted is gate]
            for metric, value in {"enabled": gate in enabled, "fired": 1, "masked": gate in enabled}.items():
                assert logged(done, f"train/gates/{gate.name}/{metric}") == [(1, value), (2, value)]
    first, second = (mlflow_of(done)[1].data.params for done in (on, off))
    assert {key for key in first | second if first[key] != second[key]} == {gate.key for gate in GATES} - {None}
    assert weights(off) != weights(on)
    if not mode:  # in async, timing decides which weights sample the second step
        assert weights(run(True, with_other_tokens)[0]) == weights(on)


def test_a_flag_column_that_is_all_false_is_inert(train):
    assert weights(train(reward("flags_nothing"))) == weights(train(reward("digit")))


def test_the_advantage_clip_is_recorded_like_a_gate(train):
    run = train("grpo.advantage_clip_high=0.5")
    clipped = [row for row in rows(run, 1) if row["advantage_clip_fired"]]
    assert clipped and all(row["advantages"] == [0.5] and row["advantages_unclipped"][0] > 0.5 for row in clipped)
    assert logged(run, "train/advantage_clip/fired")[0] == (1, len(clipped))
