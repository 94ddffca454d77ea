import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_core import BadInput, replay_samples
from rl_core.algorithm.guards import extend_streaks, find_faults, stop_cause
from rl_core.algorithm.loss import update_metrics
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.metrics import batch_metrics, validation_metrics
from rl_core.algorithm.rewards import select_groups, shaped_rewards
from rl_core.algorithm.updates import Denominators, Row, Update
from rl_core.samples.gates import GATE_NAMES, GATES
from rl_core.samples.sample import MAX_REWARD, Turn
from tests.builders import recipe, sample

ALL_ON = {"overlong_filtering": True, "seq_logprob_error_threshold": 2.0}
NEMOS_RULE = {"std_of": "others"}
NO_KL = {"reference_policy_kl_penalty": 0.0}


def plain(reward, group="a", tokens=2, gap=0.0, **facts):
    logprobs = [0.0] + [-1.0] * tokens
    return {
        "group": group,
        "reward": reward,
        "token_mask": [0] + [1] * tokens,
        "generation_logprobs": [value - gap for value in logprobs],
        **dict.fromkeys(["prev_logprobs", "reference_logprobs", "current_logprobs"], logprobs),
        **facts,
    }


def advantages(samples, **grpo):
    return [row[1] for row in replay_samples(samples, {"grpo": grpo}).advantages]


@pytest.mark.parametrize("fault", [{"rollout_failed": True}, {"reward": math.nan}, {"reward": -math.inf}])
def test_a_sample_without_a_real_reward_enters_no_baseline(fault):
    samples = [plain(1), plain(1), plain(1), plain(0) | fault]
    assert advantages(samples) == [0, 0, 0, 0]
    assert replay_samples(samples).metrics["reward"] == 1


ESTIMATORS = [
    {},
    {"use_leave_one_out_baseline": False},
    {"normalize_rewards": False},
    {"name": "reinforce_plus_plus"},
    {"name": "reinforce_plus_plus", "minus_baseline": False},
]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
@pytest.mark.parametrize("huge", [1e30, -1e300, MAX_REWARD + 1])
def test_a_huge_reward_is_non_finite_and_its_group_trains_as_without_it(estimator, huge):
    others = [plain(1), plain(0), plain(0)]
    config = {"grpo": {"adv_estimator": estimator}}
    result = replay_samples([*others, plain(huge)], config)
    assert result.reasons == [[], [], [], ["non_finite"]]
    assert result.grad[:3] == replay_samples(others, config).grad


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_the_largest_reward_trains_with_a_gradient_whose_square_fits_float32(estimator):
    rewards = [MAX_REWARD, -MAX_REWARD, np.nextafter(-MAX_REWARD, 0)]  # nearly equal peers give the largest advantage
    result = replay_samples([plain(float(reward)) for reward in rewards], {"grpo": {"adv_estimator": estimator}})
    assert result.sample_mask == [1, 1, 1] and np.abs(result.advantages).max() <= 2e15
    assert np.isfinite(np.square(np.float32(result.grad)).sum())


def test_a_masked_sample_stays_in_the_baseline_unless_its_gate_is_excluded():
    samples = [plain(1), plain(1), plain(1), plain(0, mask_sample=True)]
    assert advantages(samples) == pytest.approx([2 / 3] * 3 + [-2], abs=1e-5)
    assert advantages(samples, exclude_from_baseline=["env_flag"], advantage_clip_low=0.5)[3] == 0
    assert advantages(samples, exclude_from_baseline=["env_flag"]) == [0, 0, 0, 0]


def test_masked_tokens_leave_the_denominator():
    samples = [plain(0, tokens=2), plain(1, tokens=8, mask_sample=True)]  # the kept row's advantage is -1
    assert replay_samples(samples, {"grpo": {"adv_estimator": NEMOS_RULE}, "loss_fn": NO_KL}).loss == pytest.approx(1.0)


def test_shares_of_an_update_add_up_and_are_not_averaged():
    def share(tokens, loss):
        zeros = np.zeros(tokens, dtype=np.float32)
        update = Update({0: Row(None, zeros - loss, zeros, zeros, zeros)}, Denominators(tokens=4, samples=2))
        return update_metrics(update, [zeros], recipe().loss_fn)["loss"]

    assert share(1, loss=4) + share(3, loss=0) == pytest.approx(1.0)


def test_groups_come_from_ids_and_not_from_position():
    samples = [plain(reward, group) for group, reward in zip("ababb", [0, 5, 2, 5, 5], strict=True)]
    estimator = {"normalize_rewards": False, "use_leave_one_out_baseline": False}
    assert advantages(samples, adv_estimator=estimator) == [-1, 0, 1, 0, 0]


def test_equal_peers_have_no_spread():
    assert advantages([plain(1), *[plain(0.3)] * 7], adv_estimator=NEMOS_RULE)[0] == pytest.approx(0.7)


def test_a_gap_of_ln_3_is_masked_at_threshold_2_and_equality_stays():
    samples = [plain(1), plain(0, gap=math.log(3))]
    assert replay_samples(samples, {"grpo": ALL_ON}).reasons == [[], ["seq_logprob_error"]]
    assert replay_samples(samples, {"grpo": {"seq_logprob_error_threshold": 1.0}}).sample_mask == [1, 0]


def test_reasons_follow_the_declaration_and_a_sample_is_counted_under_the_first():
    spoiled = plain(1, gap=3, truncated=True, mask_sample=True, rollout_failed="timed out")
    result = replay_samples([spoiled, plain(0)], {"grpo": ALL_ON})
    assert result.reasons[0] == ["rollout_failed", "overlong", "env_flag", "seq_logprob_error"]
    assert [result.metrics[f"gates/{name}/masked"] for name in GATE_NAMES] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("estimator", ["grpo", "reinforce_plus_plus"])
def test_a_batch_that_is_all_masked_has_no_loss_and_no_nan(estimator):
    samples = [plain(reward, mask_sample=True) for reward in (0, 1)]
    result = replay_samples(samples, {"grpo": {"adv_estimator": {"name": estimator}}})
    assert result.loss == 0 and not np.any(result.grad) and np.isfinite(list(result.metrics.values())).all()


batches = st.lists(
    st.builds(
        plain,
        reward=st.sampled_from([0, 0.25, 1]),
        group=st.sampled_from("abc"),
        tokens=st.integers(1, 6),
        gap=st.sampled_from([0, 0.1, 2]),
        truncated=st.booleans(),
        mask_sample=st.booleans(),
    ),
    min_size=2,
    max_size=8,
)
configs = st.sampled_from(
    [
        {"grpo": ALL_ON},
        {"grpo": ALL_ON, "loss_fn": {"token_level_loss": False, "use_importance_sampling_correction": True}},
        {"grpo": ALL_ON | {"adv_estimator": {"name": "reinforce_plus_plus"}}, "loss_fn": {"use_kl_in_reward": True}},
    ]
)


@given(batches, configs, st.sampled_from([math.nan, -math.inf, 99.0]))
def test_nothing_crosses_a_mask(samples, config, poison):
    keys = ["prev_logprobs", "reference_logprobs", "current_logprobs"]
    expected = replay_samples(samples, config)
    spoiled = [
        item | {key: [poison, *(item[key][1:] if kept else [poison] * len(item[key][1:]))] for key in keys}
        for item, kept in zip(samples, expected.sample_mask, strict=True)
    ]
    actual = replay_samples(spoiled, config)
    assert (actual.loss, actual.grad) == (expected.loss, expected.grad)


@given(batches, configs, st.randoms(use_true_random=False))
def test_row_order_and_unused_columns_change_nothing(samples, config, random):
    order = random.sample(range(len(samples)), len(samples))
    bare = [{key: value for key, value in item.items() if value is not False} for item in samples]
    expected = replay_samples(samples, config)
    actual = replay_samples([bare[row] | {"other": [1] * len(samples)} for row in order], config)
    assert actual.loss == pytest.approx(expected.loss, abs=1e-6)
    for gradient, row in zip(actual.grad, order, strict=True):
        assert gradient == pytest.approx(expected.grad[row], abs=1e-6)


@given(batches, configs)
def test_the_sample_counts_balance(samples, config):
    metrics = replay_samples(samples, config).metrics
    masked = sum(metrics[f"gates/{name}/masked"] for name in GATE_NAMES)
    assert len(samples) == metrics["samples/generated"] == metrics["num_valid_samples"] + masked


@pytest.mark.parametrize("gate", GATES, ids=GATE_NAMES)
def test_a_planted_sample_fires_its_own_gate_alone_even_when_that_is_off(gate):
    batch = mask_batch([gate.plant(sample(1.0))], recipe("env.should_mask_flagged_samples=false"))
    assert [name for name, reading in batch.gates.items() if reading.fired[0]] == [gate.name]
    assert batch.masked[0] == (gate.key is None)


def test_correct_means_the_raw_reward():
    grpo = ALL_ON | {"reward_scaling": {"enabled": True, "target_max": 2.0}}
    assert replay_samples([plain(1, gap=3), plain(0)], {"grpo": grpo}).metrics["masked_correct_pct"] == 1


def test_stop_properly_never_raises_a_reward():
    grpo = recipe("grpo.reward_shaping={enabled: true, stop_properly_penalty_coef: 0.0}").grpo
    assert shaped_rewards([sample(r, truncated=True) for r in (-1.0, 1.0)], grpo).tolist() == [-1, 0]


def test_dynamic_sampling_keeps_whole_groups_and_accounts_for_the_rest():
    config = recipe("grpo={use_dynamic_sampling: true, num_prompts_per_step: 1, num_generations_per_prompt: 4}")
    rewards = {"same": [1, 1, 1, 1], "mixed": [1, 0, 0, 0], "late": [0, 1, 0, 1]}
    selected = select_groups([sample(r, group) for group, values in rewards.items() for r in values], config.grpo)
    assert [item.dropped for item in selected] == ["zero_variance"] * 4 + [None] * 4 + ["surplus"] * 4
    metrics = batch_metrics(mask_batch(selected, config), config)
    assert (metrics["samples/trained"], metrics["samples/dropped"]) == (4, 8)


def test_a_malformed_turn_alone_gets_the_penalty_and_then_the_clip():
    turns = (
        Turn(3, 4, invalid_tool_call=True, malformed_thinking=True),
        Turn(4, 5, malformed_thinking=True),
        Turn(5, 6),
    )
    config = recipe(
        "grpo={invalid_tool_call_advantage: -5.0, malformed_thinking_advantage: -2.0, advantage_clip_low: -3.0}"
    )
    batch = mask_batch([sample(1.0, reply=(1, 2, 3), turns=turns), sample(0.0)], config)
    assert batch.advantages.per_token(0).tolist() == [-3, -2, pytest.approx(math.sqrt(2), abs=1e-5)]
    assert batch_metrics(batch, config)["invalid_tool_call_rate"] == 1 / 4


def test_pass_at_k_counts_prompts_and_accuracy_counts_samples():
    metrics = validation_metrics([sample(1.0, "a"), sample(0.0, "a"), sample(0.0, "b"), sample(0.0, "b")], 2)
    assert (metrics["accuracy"], metrics["pass_at_2"]) == (0.25, 0.5)


def test_the_logprob_guard_allows_for_age_and_needs_steps_in_a_row():
    config = recipe("guards.patience=2")
    batch = mask_batch([replace(sample(gap=math.log(2)), id=str(n)) for n in range(3)], config)
    assert not find_faults(batch, {}, 1, config.guards)
    faults = find_faults(batch, {}, 0, config.guards)
    once = extend_streaks({}, faults)
    assert stop_cause(once, faults, config.guards) is None and extend_streaks(once, {}) == {}
    assert "median error of 2" in stop_cause(extend_streaks(once, faults), faults, config.guards)


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"mask_sample": "false"}, "sample 1: mask_sample"), ({"prev_logprobs": [0.0]}, "prev_logprobs has 1 entries")],
)
def test_a_bad_sample_is_named(fault, message):
    with pytest.raises(BadInput, match=message):
        replay_samples([plain(1), plain(0) | fault])
