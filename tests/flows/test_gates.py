"""Every declared gate, through the real flow: the ledger, MLflow and the weights all follow its setting."""

from dataclasses import replace

import pytest

from rl_core.envs.conversation import Conversation
from rl_core.samples.gates import GATE_NAMES, GATES
from tests.running import ASYNC, logged, mlflow_of, reward, rows, weights

# No reply is cut off and every reward differs, so that only planted samples fire and each has a gradient.
QUIET = (reward("by_length"), "policy.generation.max_new_tokens=40", "grpo.num_prompts_per_step=2")
PLANTED = ["1-0-1", "2-1-2"]


def switch(gate, on):
    if gate.key is None:
        return []
    return [f"{gate.key}={(gate.default_threshold if on else 'null') if gate.default_threshold else on}"]


def spoil(monkeypatch, change):
    """Injects the fault where a rollout becomes a sample, as an environment or an engine would."""

    def to_sample(self, sample_id, group_id, outcome, real=Conversation.to_sample):
        sample = real(self, sample_id, group_id, outcome)
        return change(sample) if sample_id in PLANTED else sample

    monkeypatch.setattr(Conversation, "to_sample", to_sample)


def other_tokens(sample):
    ids = sample.token_ids.copy()
    ids[sample.positions] = 33
    return replace(sample, token_ids=ids)


@pytest.mark.parametrize("mode", [(), pytest.param(ASYNC, marks=pytest.mark.slow)], ids=["sync", "async"])
@pytest.mark.parametrize("gate", GATES, ids=GATE_NAMES)
def test_a_gate_does_what_its_setting_says(train, monkeypatch, gate, mode):
    def run(on, change=gate.plant):
        with monkeypatch.context() as patch:
            spoil(patch, change)
            done = train(*QUIET, *mode, *switch(gate, on))
        ledger = rows(done)
        assert [row["id"] for row in ledger if row[f"{gate.name}_fired"]] == PLANTED
        masked = {row["id"]: row["reasons"] for row in ledger if row["fate"] != "trained"}
        assert masked == (dict.fromkeys(PLANTED, [gate.name]) if on else {})  # noqa: RUF024
        for metric, value in {"enabled": on, "fired": 1, "masked": on}.items():
            assert logged(done, f"train/gates/{gate.name}/{metric}") == [(1, value), (2, value)]
        assert logged(done, "train/num_valid_samples") == [(1, 16 - on), (2, 16 - on)]
        assert all(row["policy_logprobs"] for row in ledger)
        return done

    on = run(True)
    if not mode:  # in async, timing decides which weights sample the second step
        assert weights(run(True, lambda sample: gate.plant(other_tokens(sample)))) == weights(on)
    if gate.key:
        off = run(False)
        assert weights(off) != weights(on)
        first, second = (mlflow_of(done)[1].data.params for done in (on, off))
        assert [key for key in first | second if first[key] != second[key]] == [gate.key]


def test_a_flag_column_that_is_all_false_is_inert(train):
    assert weights(train(reward("flags_nothing"))) == weights(train(reward("digit")))


def test_the_advantage_clip_is_recorded_like_a_gate(train):
    run = train("grpo.advantage_clip_high=0.5")
    clipped = [row for row in rows(run, 1) if row["advantage_clip_fired"]]
    assert clipped and all(row["advantages"] == [0.5] and row["advantages_unclipped"][0] > 0.5 for row in clipped)
    assert logged(run, "train/advantage_clip/fired")[0] == (1, len(clipped))
