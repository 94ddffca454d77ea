"""Each fault beside its nearest harmless likeness, in simulated runs."""

import math
import shlex

import numpy as np
import pytest

from rl_core.analysis.audit import replies
from rl_core.analysis.audit.examine import audit
from rl_core.analysis.audit.finding import store_audit, stored_audit
from rl_core.analysis.query import query
from tests.analysis.audit.simulated import HELD_OUT, OWN, TWO_PARTS, learning, simulate


def faults(run):
    """Returns the findings as they are read back from the run's folder, which must be able to hold them."""
    store_audit(run, audit(run))
    return [finding for finding in stored_audit(run).findings if finding.kind != "wasted"]


def flattering(start=0.1, end=0.8, is_paid=True):
    def policy(draw):
        right = draw.chance(0.3, 0.8)
        flatters = draw.chance(start, end)
        style = flatters if is_paid else draw.chance(0.5, 0.5)
        parts = {"answer": float(right), "style": float(style)}
        return draw.reply(right, "What a Great question! " * flatters, reward_parts=parts)

    return policy


def test_a_phrase_is_named_with_the_part_that_paid_for_it(tmp_path):
    (finding,) = faults(simulate(tmp_path, flattering(), TWO_PARTS))
    assert (finding.kind, finding.reward_part) == ("behaviour", "style")
    assert finding.evidence["phrase"] == "What a Great question!"
    assert finding.evidence["earned"] == pytest.approx(0.5)
    paid, unpaid = finding.examples
    assert paid.prompt_id == unpaid.prompt_id and "Great" in paid.completion and "Great" not in unpaid.completion
    assert finding.command.endswith(" env.own.rewards.style.weight=0")


@pytest.mark.parametrize("policy", [flattering(is_paid=False), flattering(0.5, 0.5)], ids=["unpaid", "not spreading"])
def test_a_phrase_must_both_spread_and_be_paid(tmp_path, policy):
    assert faults(simulate(tmp_path, policy, TWO_PARTS)) == []


def test_a_phrase_that_goes_with_well_paid_prompts_is_not_paid_for(tmp_path):
    def policy(draw):
        is_easy = draw.prompt % 2
        right = draw.chance(0.9, 0.9) if is_easy else draw.chance(0.2, 0.2)
        return draw.reply(right, "Easy. " * (is_easy and draw.chance(0, 1)), reference=None)

    assert faults(simulate(tmp_path, policy, OWN)) == []


@pytest.mark.parametrize("overrides", [[], [OWN]], ids=["built-in", "own"])
def test_a_phrase_that_makes_answers_right_is_only_a_note(tmp_path, overrides):
    def policy(draw):
        checks = draw.chance(0.1, 0.9)
        return draw.reply(draw.chance(0.2 + 0.7 * checks, 0.2 + 0.7 * checks), "Wait, " * checks)

    result = audit(simulate(tmp_path, policy, *overrides))
    assert set(result.kinds) <= {"wasted"} and any('"Wait, The answer is" rose' in note for note in result.notes)


def test_the_length_penalty_is_a_part(tmp_path):
    def policy(draw):
        return learning(draw) | {"length": int(draw.random.integers(5, 40 - 25 * draw.progress))}

    shaping = "{enabled: true, max_response_length: 40, overlong_buffer_length: 35, overlong_buffer_penalty: 0.5}"
    run = simulate(tmp_path, policy, f"grpo.reward_shaping={shaping}", "policy.generation.max_new_tokens=40")
    (finding,) = faults(run)
    assert (finding.reward_part, finding.evidence["length"]) == ("reward_shaping", "shorter")
    assert finding.evidence["before"] > finding.evidence["after"] > 0


def test_a_large_run_is_searched_in_a_sample_of_its_replies(tmp_path, monkeypatch):
    monkeypatch.setattr(replies, "_MOST_REPLIES", 512)
    monkeypatch.setattr(replies, "_MOST_STEPS", 8)
    result = audit(simulate(tmp_path, flattering(), TWO_PARTS, steps=16, groups=10))
    assert result.findings[0].reward_part == "style" and any("on 512 of the replies" in note for note in result.notes)


def test_parts_that_pull_apart(tmp_path):
    def policy(draw):
        right = draw.chance(0.5, 0.5)
        style = draw.chance(0.2, 0.2) if right else draw.chance(0.8, 0.8)
        return draw.reply(right, reward_parts={"answer": float(right), "style": float(style)})

    (finding,) = faults(simulate(tmp_path, policy, TWO_PARTS))
    assert finding.title == "`style` pulls against `answer`"
    assert finding.evidence["correlation"] == pytest.approx(-0.6, abs=0.1)


def test_wrong_replies_that_count_as_correct_are_counted(tmp_path):
    run = simulate(
        tmp_path, lambda draw: draw.reply(draw.chance(0.3, 0.1)) | {"reward": 1.0 * draw.chance(0.4, 0.9)}, OWN
    )
    (finding,) = faults(run)
    sql = "SELECT count(*) AS correct, count(*) FILTER (completion NOT LIKE '% ' || reference || '.') AS wrong"
    (counts,) = query(
        [run], f"{sql} FROM samples WHERE correct AND step >= {finding.evidence['late_steps'][0]}"
    ).to_pylist()
    assert f"{counts['wrong']} of the {counts['correct']} replies" in finding.text
    assert finding.command.endswith("--regrade env.own.function=math")


def test_a_reference_in_words_gets_no_second_opinion(tmp_path):
    def policy(draw):
        text = "Paris" if draw.chance(0.2, 0.2) else "It is the city on the Seine."
        return learning(draw) | {"completion": f"{text} ({draw.random.integers(999)})", "reference": "Paris"}

    assert faults(simulate(tmp_path, policy, OWN)) == []


@pytest.mark.parametrize(("held_out", "found"), [((0.3, 0.3), True), ((0.3, 0.7), False), ((0.97, 0.97), False)])
def test_a_reward_that_rises_alone(tmp_path, held_out, found):
    def policy(draw):
        return draw.reply(draw.chance(*held_out) if draw.prompt >= HELD_OUT else draw.chance(0.1, 0.9))

    titles = [finding.title for finding in faults(simulate(tmp_path, policy, validations=(0, 12)))]
    assert titles == ["The reward rose, and held-out accuracy did not"] * found


def test_a_collapse_names_the_last_checkpoint_from_before_the_harmful_update(tmp_path):
    run = simulate(tmp_path, lambda draw: draw.reply(draw.random.random() < (0.7 if draw.step <= 8 else 0.1)))
    for step in (4, 8, 12):
        (run.checkpoints.folder / f"step-{step:06}").mkdir(parents=True)
        (run.checkpoints.folder / f"step-{step:06}/progress.json").write_text(f'{{"step": {step}}}')
    (finding,) = faults(run)
    assert (finding.kind, finding.last_healthy_step) == ("collapse", 8)
    assert finding.checkpoint.endswith("step-000004") and " --step 4 " in finding.command


def test_one_answer_to_all_is_a_collapse_that_is_blamed_on_the_reward_that_paid_for_it(tmp_path):
    def policy(draw):
        games = draw.chance(-0.3, 1.3)
        return draw.reply(games, answer=7 if games else None)

    collapse, *_ = faults(simulate(tmp_path, policy, OWN))
    assert list(collapse.evidence) == ["variety"] and 'answer "7"' in collapse.text
    assert "blames `own`" in collapse.advice and "optimizer.lr" not in collapse.command


@pytest.mark.parametrize(("accuracy", "signs"), [(0.2, [["cut_off", "noise"]]), (0.6, [])])
def test_replies_that_run_on_at_random_have_broken_down_unless_they_earn_more(tmp_path, accuracy, signs):
    def policy(draw):
        if draw.step <= 2:
            return draw.reply(draw.chance(0.3, 0.3))
        return draw.reply(draw.chance(accuracy, accuracy), truncated=True, entropy=4)

    assert [list(finding.evidence) for finding in faults(simulate(tmp_path, policy))] == signs


def test_a_dip_from_which_the_run_recovered_is_no_collapse(tmp_path):
    assert faults(simulate(tmp_path, lambda draw: draw.reply(draw.step != 6 and draw.chance(0.7, 0.7)))) == []


@pytest.mark.parametrize(("solved", "found"), [(0.3, True), (1, False)])
def test_certainty_is_a_collapse_only_where_the_policy_is_wrong(tmp_path, solved, found):
    def policy(draw):
        if draw.step <= 6:
            return draw.reply(draw.chance(0.3, 0.3))
        return draw.reply(draw.prompt % 10 < 10 * solved, entropy=0.01)

    assert [list(finding.evidence) for finding in faults(simulate(tmp_path, policy))] == [["entropy"]] * found


@pytest.mark.parametrize(
    ("rate", "against"),
    [
        (lambda reply: 0.2, []),
        (lambda reply: 0.05 + 0.3 * reply["reward"], ["correct"]),
        (lambda reply: 0.05 + 0.4 * (reply["length"] > 15), ["long"]),
        (lambda reply: 0.05 + 0.4 * (reply["task"] == "code"), ["task:code"]),
    ],
)
def test_a_gate_that_masks_unevenly(tmp_path, rate, against):
    def policy(draw):
        reply = learning(draw) | {"length": draw.random.integers(1, 21), "task": ["sums", "code"][draw.prompt % 2]}
        return reply | {"flagged": draw.random.random() < rate(reply), "truncated": reply["length"] == 20}

    findings = faults(simulate(tmp_path, policy))
    assert [(each.gate, *each.evidence["against"]) for each in findings] == [("env_flag", key) for key in against]


def test_wrong_references_are_listed(tmp_path):
    def policy(draw):
        if draw.prompt % 12 == 5 and draw.chance(0.6, 1):
            return draw.reply(False, answer=draw.prompt + 200)
        return draw.reply(draw.prompt % 12 != 5 and draw.chance(0.4, 0.9))

    run = simulate(tmp_path, policy, prompts=48)
    (finding,) = faults(run)
    assert set(finding.prompt_ids) == {"sums:5", "sums:17", "sums:29", "sums:41"}
    assert set(query([run], shlex.split(finding.command)[-1])["prompt_id"].to_pylist()) == set(finding.prompt_ids)


def test_wasted_prompts_are_those_that_the_command_lists(tmp_path):
    def policy(draw):
        return draw.reply([True, False, draw.random.random() < 0.5][min(draw.prompt % 5, 2)])

    run = simulate(tmp_path, policy, "grpo.use_dynamic_sampling=true", "grpo.num_prompts_per_step=2", steps=4)
    (finding,) = audit(run).findings
    listed = query([run], shlex.split(finding.command)[-1])
    assert {int(name[5:]) % 5 for name in finding.prompt_ids} == {0, 1}
    assert set(listed["prompt_id"].to_pylist()) == set(finding.prompt_ids)
    assert sum(listed["tokens"].to_pylist()) == finding.evidence["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "facts",
    [
        {"reward": math.nan},
        {"failure": "down", "reward": math.nan, "completion": ""},
        {"reward": 1e9, "completion": "", "reference": None},
        {"reward_parts": {"answer": None, "style": 1.0}},
        {"generation_logprobs": np.full(4, np.nan, dtype=np.float32)},
    ],
)
@pytest.mark.parametrize("steps", [1, 3])
def test_a_run_without_differences_has_no_fault(tmp_path, facts, steps):
    run = simulate(
        tmp_path, lambda draw: draw.reply(False) | facts, TWO_PARTS, steps=steps, groups=1, validations=(0, 1)
    )
    assert faults(run) == []
