"""What rewards may do, and what they are given, through `winnow train`."""

import json
import math
import shutil
import socket

import pytest
from tokenizers import Tokenizer, processors

from rl_core import open_run
from rl_core.model.tiny import tiny_model
from tests.running import NO_REWARD, rows, write_rows

pytestmark = pytest.mark.slow

ONE_STEP = (*NO_REWARD, "grpo.max_num_steps=1")
UNRULY = """
import json, os, sys

def reward(completion, row):
    if os.fork() == 0:
        sys.exit(0) if len(completion) % 2 else None
        return -5
    os.wait()
    if row["answer"] in "1357" and not completion.isdigit():
        raise ConnectionRefusedError("the judge is down")
    number = json.loads(completion)
    return {"reward": (str(number) == row["answer"]) - len(completion) / 1000, "of": completion, "\\ud800": 1}
"""


def test_each_reply_gets_its_own_reward_and_one_that_breaks_the_reward_loses(trained, cli, project):
    project("unruly.py", UNRULY)
    run = trained("smoke", *NO_REWARD, "env.own.function=unruly.py:reward", "policy.generation.temperature=1.5")
    samples = open_run(run.path).samples().to_pylist()
    scored = [one for one in samples if one["reward_info"]]
    assert scored and all(json.loads(one["reward_info"])["of"] == one["completion"] for one in scored)
    assert all("\\ud800" in json.loads(one["reward_info"]) for one in scored)

    broke = [one for one in samples if one["reward_error"]]
    for one in broke:
        peers = [peer["reward"] for peer in scored if peer["group_id"] == one["group_id"]]
        assert one["reward_error"].startswith("JSONDecodeError")
        assert (one["fate"], one["reward"]) == ("trained", min(0, *peers)) if peers else one["fate"] == "masked"
        assert one["advantages"][0] <= 0 and not one["correct"]
    down = [one for one in samples if one["had_outage"]]
    assert down and all(one["reasons"] == ["rollout_failed"] and not one["reward_error"] for one in down)
    assert max(abs(one["advantages"][0]) for one in samples) <= math.sqrt(8)

    penalised = sum(one["fate"] == "trained" for one in broke)
    assert 0 < penalised == sum(run.journal.series()["train/samples/penalised_for_error"].values())
    explained = cli("explain", run.path, "--reason", "reward_error", "--json").json
    assert explained["penalised"] and explained["samples"][0]["reward_error"]
    assert cli("replay", run.path, "--json").json["total"]["advantages_changed"] == 0
    assert cli("replay", run.path, "env.own.on_error=mask", "--json").json["total"]["no_longer_trained"] == penalised
    for change in ("env.own.function=other.py:reward", "data.train.env_name=math"):
        assert "unless --regrade" in (done := cli("replay", run.path, change)).err and done.status == 2


def test_a_length_penalty_alone_settles_no_prompt_and_a_constant_reward_is_reported(trained, project):
    project("same.py", "def reward(completion, row):\n    return 0.5\n")
    settings = "smoke", *ONE_STEP, "env.own.function=same.py:reward", "grpo.skip_settled_prompts=true"
    lengths = "max_response_length: 5, overlong_buffer_length: 5, overlong_buffer_penalty: 1"
    run = trained(*settings, f"grpo.reward_shaping={{enabled: true, {lengths}}}")
    learning = {row["group_id"] for row in rows(run) if row["advantages"][0]}
    assert learning and run.journal.series()["train/prompts/settled"][1] == 8 - len(learning)
    assert "It learned nothing" not in trained.said
    trained(*settings, "loss_fn.reference_policy_kl_penalty=0.01")
    assert "It learned nothing" in trained.said


FOR_VERL = """
def one(data_source, solution_str, ground_truth, extra_info):
    return {"score": -1, "reward": 7, **extra_info}

def many(data_sources, solution_strs, ground_truths, extra_infos):
    return [len(text) + len(solution_strs) * int(truth) for text, truth in zip(solution_strs, ground_truths)]
"""


def test_verls_functions_are_called_and_read_as_verl_does(trained, project, tmp_path):
    project("scores.py", FOR_VERL)
    write_rows(tmp_path / "rows.jsonl", [{"question": "Say 2", "answer": "2", "extra_info": {"index": 1}}])
    parts = "env.own.rewards={one: {function: 'scores.py:one'}, many: {function: 'scores.py:many'}}"
    run = trained("smoke", *ONE_STEP, "data.train=rows.jsonl", parts, "grpo.num_prompts_per_step=1")
    for one in open_run(run.path).samples().to_pylist():
        assert one["reward_parts"] == {"one": -1, "many": len(one["completion"]) + 16}
        expected = {"one/reward": 7, "one/index": 1, "one/num_turns": 2, "one/rollout_reward_scores": {}}
        assert json.loads(one["reward_info"]) == expected


FOR_TRL = """
def sums(prompts, completions, task, answer, log_extra, trainer_state, **others):
    log_extra("given", [[prompt, type(one).__name__, trainer_state.epoch] for prompt, one in zip(prompts, completions)])
    return [1.0 if kind == "sum" and right == "7" else float("nan") for kind, right in zip(task, answer)]

def rhymes(completions, task, ending, **others):
    return [2.0 if kind == "rhyme" and end == "at" else None for kind, end in zip(task, ending)]
"""


def test_trls_functions_get_trls_prompts_tokens_and_columns(trained, project, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    first = ("<|end|>", tokenizer.token_to_id("<|end|>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<|end|> $A", special_tokens=[first])
    tokenizer.save(str(model / "tokenizer.json"))
    project("scores.py", FOR_TRL)
    chat = [{"role": "user", "content": "Say 7"}]
    texts = [{"prompt": "a", "task": "sum", "answer": "7", "messages": chat}, {"prompt": "b", "task": "rhyme"}]
    write_rows(tmp_path / "texts.jsonl", [texts[0], texts[1] | {"ending": "at"}])
    write_rows(tmp_path / "chats.jsonl", [{"question": chat, "task": "sum", "answer": "7"}])
    write_rows(tmp_path / "named.jsonl", [{"dialogue": chat, "prompt": "c", "task": "sum", "answer": "7"}])
    parts = "env.own.rewards={sums: {function: 'scores.py:sums'}, rhymes: {function: 'scores.py:rhymes'}}"
    data = "data.train=[texts.jsonl, chats.jsonl, {data_path: named.jsonl, input_key: dialogue}]"
    run = trained("smoke", *NO_REWARD, data, parts, "grpo.num_prompts_per_step=4", f"policy.model_name={model}")

    seen = {}
    for row in rows(run, 2):
        prompt_ids = row["token_ids"][: row["turns"][0]["start"]]
        seen[row["prompt_id"]] = row["reward"], json.loads(row["reward_info"])["sums/given"], prompt_ids
    templated = tokenizer.encode("<|user|>Say 7<|end|><|assistant|>", add_special_tokens=False).ids
    assert seen == {
        "texts:1": (1, ["a", "str", 1.0], tokenizer.encode("a").ids),
        "texts:2": (2, ["b", "str", 1.0], tokenizer.encode("b").ids),
        "chats:1": (1, [chat, "list", 1.0], templated),
        "named:1": (1, [chat, "list", 1.0], templated),
    }


STALLING = """
import asyncio, socket, time

def blocking(completion, row):
    if row["answer"] == "judge":
        socket.create_connection(("127.0.0.1", PORT)).recv(1)
    time.sleep(60 * (row["answer"] == "loop"))
    return 1

async def awaiting(completion, row):
    if row["answer"] == "judge":
        reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
        await reader.read(1)
    await asyncio.sleep(60 * (row["answer"] == "loop"))
    return 1
"""


@pytest.mark.parametrize("name", ["blocking", "awaiting"])
def test_a_judge_that_never_answers_is_an_outage_and_slow_work_is_not(evaluated, project, tmp_path, monkeypatch, name):
    monkeypatch.setattr("rl_core.rollout.collector.RETRY_PAUSES_SECONDS", ())
    for answer in ("judge", "loop"):
        write_rows(tmp_path / f"{answer}.jsonl", [{"question": f"Say {answer}", "answer": answer}])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        project("stalling.py", STALLING.replace("PORT", str(silent.getsockname()[1])))
        code = {"function": f"stalling.py:{name}", "timeout_s": 1}
        environments = f"env={json.dumps({'judge': code, 'loop': code})}", "data.train.env_name=math"
        sets = "data.validation=[{data_path: judge.jsonl, env_name: judge}, {data_path: loop.jsonl, env_name: loop}]"
        replies = evaluated(lambda *_: "Yes", "smoke", *environments, sets, "--samples", 2)
    assert all(reply["failure"].startswith("timed out") for reply in replies)
    assert [reply["task"] for reply in replies if reply["had_outage"]] == ["judge", "judge"]
    assert evaluated.done.status == 1 and "An outage left 2 of 4 samples unscored" in evaluated.done.err


def test_nearly_equal_rewards_give_no_huge_advantage(trained, project):
    project("close.py", "def reward(completions, **_):\n    return [1, 0, 0, 0.0001][: len(completions)]\n")
    run = trained("smoke", *ONE_STEP, "env.own.function=close.py:reward", "grpo.num_generations_per_prompt=4")
    assert 1 < max(row["advantages"][0] for row in rows(run)) <= math.sqrt(4)
