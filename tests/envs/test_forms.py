"""Reward functions that were written for verl and TRL, several at once, and judges."""

import json

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core import BadInput, open_run
from rl_core.envs.forms import form_of
from rl_core.envs.workers.invocations import describe_function
from rl_core.envs.workers.results import read_reward
from rl_core.model.tiny import tiny_model
from tests.builders import recipe
from tests.envs.test_rewards import one_group
from tests.rollout.scripted import stage
from tests.running import BROUGHT, NO_REWARD, alive, logged, rows, until, write_rows

pytestmark = pytest.mark.slow

TRL_ROWS = [{"prompt": [{"role": "user", "content": f"Say {n}"}], "answer": str(n)} for n in (1, 3, 6, 8)]
TRL_REWARDS = (
    f"env.own.rewards.accuracy.function={BROUGHT}:accuracy_reward",
    f"env.own.rewards.brevity={{function: '{BROUGHT}:brevity_reward', weight: 0.25}}",
)


def verl_file(folder):
    records = [
        {
            "data_source": "digits/odd" if n % 2 else "digits/even",
            "prompt": [{"role": "user", "content": f"Say {n}"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(n)},
            "extra_info": {"split": "train", "index": n},
        }
        for n in range(8)
    ]
    pq.write_table(pa.Table.from_pylist(records), folder / "train.parquet")
    return folder / "train.parquet"


@pytest.mark.parametrize(
    ("parameters", "form"),
    [
        ("completion, row", "winnow"),
        ("text, extra_info, **kwargs", "winnow"),
        ("*arguments, **kwargs", "winnow"),
        ("completion_ids, **kwargs", "trl"),
        ("completions", "trl"),
        ("completions, answer", "trl"),
        ("completions, row, **kwargs", "trl"),
        ("completions, example=None", "trl"),
        ("completions, scale=1, **kwargs", "trl"),
        ("prompts, completions", "trl"),
        ("*, completions, answer", "trl"),
        ("data_source, solution_str, ground_truth, extra_info=None", "verl"),
        ("solution_str, ground_truth", "verl"),
        ("data_sources, solution_strs, ground_truths, extra_infos", "verl_batch"),
        ("solution_str, ground_truth, **kwargs", "verl"),
        ("solution_str, ground_truth, method='strict'", "verl"),
    ],
)
def test_parameter_names_tell_the_forms_apart(parameters, form):
    assert form_of(describe_function(eval(f"lambda {parameters}: 0"))["names"]) == form


@pytest.mark.parametrize(
    ("result", "reward", "correct", "info"),
    [
        ({"score": 3, "acc": 1.0, "pred": "7"}, 3, True, {"acc": 1.0, "pred": "7"}),
        ({"reward": 1, "score": 9, "correct": False, "acc": 1}, 1, False, {"score": 9, "correct": False, "acc": 1}),
        ({"score": 1, "acc": 0.5, "seen": {1}}, 1, False, {"acc": 0.5, "seen": "{1}"}),
    ],
)
def test_a_returned_dict(result, reward, correct, info):
    assert read_reward(result) == {"reward": reward, "flagged": False, "correct": correct, "info": info}


@pytest.mark.parametrize("result", [None, {"acc": 1}, {"score": 1, "acc": "yes"}, {"score": 1, "masked": True}, [1]])
def test_a_result_that_is_no_reward(result):
    with pytest.raises(BadInput):
        read_reward(result)


def test_verls_file_and_function_train_as_they_are(train, tmp_path):
    file = verl_file(tmp_path)
    settings = (
        f"data={{train: {file}, validation: {file}, allow_validation_overlap: true}}",
        f"env.own.function={BROUGHT}:compute_score",
    )
    run = train(*settings, "grpo.val_at_start=false")
    samples = open_run(run.path).samples(step=1).to_pylist()
    for sample in samples:
        info = json.loads(sample["reward_info"])
        assert f"Say {info['index']}" in sample["prompt"] and sample["completion"].endswith(info["pred"][-1:])
        assert sample["correct"] == (sample["reward"] == 2) == info["pred"].endswith(str(info["index"]))
    odd = [sample["correct"] for sample in samples if sample["data_source"] == "digits/odd"]
    assert logged(run, "train/data_source/digits/odd/accuracy")[0] == (1, sum(odd) / 32)
    assert logged(run, "train/reward_info/index")[0] == (1, 3.5) and logged(run, "train/grad_norm")[0][1] > 0
    assert logged(run, "validation/data_source/digits/even/num_samples") == [(2, 4)]


def test_a_built_in_grader_finds_verls_reference(tmp_path):
    with stage(recipe(f"data.train={verl_file(tmp_path)}", "grpo.num_prompts_per_step=8")) as scene:
        samples = scene.play(lambda *_: "\\boxed{3}")
    assert {sample.prompt_id for sample in samples if sample.correct} == {"train:4"}


def test_leftover_columns_do_not_take_the_place_of_verls(tmp_path):
    chat = [{"role": "user", "content": "Say 3"}]
    leftovers = {"label": "algebra", "messages": [{"role": "user", "content": "Old"}]}
    with stage(one_group(tmp_path, 1, prompt=chat, reward_model={"ground_truth": "3"}, **leftovers)) as scene:
        (probe,) = scene.checked.reward_probes
    assert probe.references == ["3"] and "Say 3" in probe.prompt


def test_a_reward_of_two_can_be_correct_and_a_format_reward_never_stands_in_for_accuracy(tmp_path):
    doubled = play(tmp_path, ["12", "13"], f"env.own={{function: '{BROUGHT}:doubled', correct_at: 2}}")
    assert [sample.correct for sample in doubled] == [True, False]
    parts = f"env.own.rewards={{accuracy: {{function: '{BROUGHT}:never_applies'}}, a: {{function: '{BROUGHT}:tidy'}}}}"
    assert [(sample.reward, sample.correct) for sample in play(tmp_path, ["12"], parts)] == [(1, False)]


def test_two_of_trls_functions_train_and_replay_can_weigh_them_otherwise(train, cli, tmp_path):
    data = f"data.train={write_rows(tmp_path / 'rows.jsonl', TRL_ROWS)}"
    run = train(*NO_REWARD, data, *TRL_REWARDS, "grpo={num_prompts_per_step: 4, max_num_steps: 1}", recipe="smoke")
    parts = [row["reward_parts"] for row in rows(run)]
    brevity = [part["brevity"] for part in parts if part["brevity"] is not None]
    assert [row["reward"] for row in rows(run)] == [part["accuracy"] + (part["brevity"] or 0) / 4 for part in parts]
    assert [row["correct"] for row in rows(run)] == [part["accuracy"] == 1 for part in parts]
    assert len(brevity) == 16 and logged(run, "train/reward/brevity") == [(1, pytest.approx(sum(brevity) / 16))]

    assert cli("replay", run.path, "--json").json["total"]["advantages_changed"] == 0
    replayed = cli("replay", run.path, "env.own.rewards.brevity.weight=0", "--json").json
    assert replayed["steps"][0]["metrics"]["train/reward"] == sum(part["accuracy"] for part in parts) / 32
    assert replayed["total"]["advantages_changed"] > 0 and replayed["warnings"] == []
    assert cli("replay", run.path, "grpo.adv_estimator.name=gdpo", "--json").json["total"]["advantages_changed"] > 0


def test_trl_itself_gives_the_same_replies_the_same_rewards(tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from tests.envs.brought import accuracy_reward, brevity_reward

    replies = {}
    theirs = {}

    def calculate(self, inputs, prompts, completions, ids, real=GRPOTrainer._calculate_rewards):
        rewards = real(self, inputs, prompts, completions, ids)
        for prompt, reply, own in zip(prompts, ids, rewards, strict=True):
            replies.setdefault(prompt[0]["content"], []).append(reply)
            theirs[prompt[0]["content"], tuple(reply)] = own.tolist(), float((own * self.reward_weights).nansum())
        return rewards

    monkeypatch.setattr(GRPOTrainer, "_calculate_rewards", calculate)
    shape = {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": 8, "max_steps": 1}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    config = GRPOConfig(str(tmp_path), reward_weights=[1, 0.25], **shape, **quiet)
    GRPOTrainer(str(tiny_model()), [accuracy_reward, brevity_reward], config, Dataset.from_list(TRL_ROWS)).train()

    data = f"data.train={write_rows(tmp_path / 'rows.jsonl', TRL_ROWS)}"
    shape = "grpo={num_prompts_per_step: 4, num_generations_per_prompt: 8}", "policy.generation.max_new_tokens=8"
    with stage(recipe(data, *shape, *TRL_REWARDS)) as scene:
        end = scene.chat.tokenizer.eos_token_id
        samples = scene.play(
            lambda text, _: [token for token in next(v for k, v in replies.items() if k in text).pop() if token != end]
        )
    assert len(samples) == 32 and len({sample.reward for sample in samples}) > 2
    for sample in samples:
        parts, total = theirs[sample.row["prompt"][0]["content"], tuple(sample.token_ids[sample.positions])]
        ours = [float("nan") if part is None else part for part in sample.reward_parts.values()]
        assert ours == pytest.approx(parts, nan_ok=True) and sample.reward == pytest.approx(total)


def play(tmp_path, replies, *settings, **columns):
    said = iter(replies)
    with stage(one_group(tmp_path, len(replies), *settings, **columns)) as scene:
        return scene.play(lambda *_: next(said))


def test_plain_prompts_give_plain_completions_and_a_batch_that_fails_costs_only_the_reply_at_fault(tmp_path):
    assert [s.reward for s in play(tmp_path, ["a", "abc"], f"env.own.function={BROUGHT}:only_completions")] == [1, 3]
    whole = play(tmp_path, ["a", "bb"], f"env.own.function={BROUGHT}:logs")
    assert [sample.reward_info for sample in whole] == [{"group": 2, "shouted": "A"}, {"group": 2, "shouted": "BB"}]
    fine, broken = play(tmp_path, ["a", []], f"env.own.function={BROUGHT}:logs")
    assert (fine.reward, broken.reward, broken.reward_error) == (1, 0, "ZeroDivisionError: division by zero")


def test_a_sample_to_which_nothing_applies_has_no_reward_and_a_short_list_is_refused(tmp_path):
    (sample,) = play(tmp_path, ["a"], f"env.own.function={BROUGHT}:never_applies")
    assert "no reward applies" in sample.failure
    with pytest.raises(BadInput, match="a reward for each of the 2 completions"):
        play(tmp_path, ["a", "b"], f"env.own.function={BROUGHT}:too_few")


@pytest.mark.parametrize(("setting", "correct"), [("null", [True, False]), ("tidy", [False, True])])
def test_a_built_in_part_decides_what_is_correct_unless_the_recipe_names_another(tmp_path, setting, correct):
    parts = f"env.own.rewards={{tidy: {{function: '{BROUGHT}:tidy', weight: 0.5}}, sum: {{function: math}}}}"
    samples = play(tmp_path, ["um \\boxed{12}", "\\boxed{13}"], parts, f"env.own.correctness={setting}")
    assert [(sample.reward, sample.correct) for sample in samples] == list(zip([1, 0.5], correct, strict=True))


@pytest.mark.parametrize(
    ("setting", "warning"),
    [
        (f"function={BROUGHT}:doubled", "a reward of 2, which is not correct, so accuracy may stay 0"),
        (f"function={BROUGHT}:after_hashes", None),
        (f"rewards={{a: {{function: '{BROUGHT}:tidy'}}, b: {{function: '{BROUGHT}:doubled'}}}}", "env.own.correctness"),
    ],
)
def test_the_preflight_warns_if_no_reply_could_be_correct(tmp_path, setting, warning):
    with stage(one_group(tmp_path, 2, f"env.own.{setting}")) as scene:
        (probe,) = scene.checked.reward_probes
    assert warning in probe.problem if warning else probe.problem is None


@pytest.mark.parametrize(("limit", "least"), [(256, 128), (24, 12)])
def test_a_judge_has_many_calls_in_flight_but_no_more_than_its_limit(tmp_path, limit, least):
    settings = f"env.own={{function: '{BROUGHT}:slow_judge', max_concurrent_calls: {limit}}}"
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "Go"}])
    shape = (
        f"grpo={{num_prompts_per_step: {32 if limit == 256 else 6}, num_generations_per_prompt: 8, max_num_steps: 1}}"
    )
    with stage(recipe(f"data.train={data}", shape, settings)) as scene:
        samples = scene.play(lambda *_: "12")
    most = {}
    for sample in samples:
        process = sample.reward_info["process"]
        most[process] = max(most.get(process, 0), sample.reward_info["in_flight"])
    assert len(most) == 2 and least <= sum(most.values()) and max(most.values()) <= limit


@pytest.mark.parametrize(
    ("fault", "failure"),
    [("waits", "timed out after 2 s"), ("blocks", "timed out after 2 s"), ("exits", "died"), ("raises", "no verdict")],
)
def test_a_call_that_misbehaves_spares_the_calls_beside_it(tmp_path, fault, failure):
    record = tmp_path / "pid"
    said = iter(["fine", fault, "fine", "fine"])
    settings = f"env.own={{function: '{BROUGHT}:moody_judge', timeout_s: 2, num_workers: 1, on_error: mask}}"
    with stage(one_group(tmp_path, 4, settings, path=str(record))) as scene:
        samples = scene.play(lambda *_: next(said))
        assert failure in samples[1].failure and [sample.failure is None for sample in samples] == [1, 0, 1, 1]
        if fault == "waits":
            until(lambda: not alive(p for p in psutil.process_iter() if p.pid == int(record.read_text())), timeout=30)
        assert all(sample.reward == 1 for sample in scene.play(lambda *_: "fine"))


def test_calls_that_block_their_loop_do_not_use_up_each_others_time(tmp_path):
    settings = f"env.own={{function: '{BROUGHT}:moody_judge', timeout_s: 2, num_workers: 1}}"
    with stage(one_group(tmp_path, 8, settings)) as scene:
        assert [sample.failure for sample in scene.play(lambda *_: "dawdles")] == [None] * 8
