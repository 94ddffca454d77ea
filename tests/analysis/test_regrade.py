"""`winnow replay --regrade`, and the copy that a run keeps of its code."""

import shutil
from pathlib import Path

import pytest

from rl_core.analysis.query import query
from rl_core.store.code import KeptCode
from rl_core.store.folder import RunFolder
from rl_core.system.files import hash_content
from tests.running import BROUGHT, NO_REWARD, ROOT, USER_CODE, reward, rows, write_rows
from tests.store.test_formats import FORMATS, unpack

CHANGES = ["changed_rewards", "changed_signs", "advantages_changed", "newly_trained", "no_longer_trained"]
CHANGES += ["newly_correct", "no_longer_correct"]


def copied(run, folder):
    return RunFolder(shutil.copytree(run.path, folder / "run", ignore=shutil.ignore_patterns("final", "checkpoints")))


def regraded(cli, run, *overrides):
    done = cli("replay", run.path, "--regrade", *overrides, "--json")
    assert done.status == 0, done.err
    return done.json


def assert_nothing_changes(cli, run):
    result = regraded(cli, run)
    assert {name: result["total"][name] for name in CHANGES} == dict.fromkeys(CHANGES, 0)
    assert result["regrade"]["changed_code"] == []
    assert all(each["correct"] == each["correct_before"] for each in result["regrade"]["validations"])
    columns = "id, reward, reward_parts, reward_info, correct, failure, fate, reasons, advantages"
    assert len(query([run], f"SELECT {columns} FROM samples EXCEPT SELECT {columns} FROM regraded")) == 0
    return result


def test_the_same_code_changes_nothing(cli, gamed_run, tmp_path):
    assert assert_nothing_changes(cli, copied(gamed_run, tmp_path))["warnings"] == []


@pytest.mark.slow
def test_a_mended_reward_gives_what_training_with_it_would_have(cli, train, gamed_run, tmp_path):
    """The first step of both runs has the same replies. The gate `paid` reads the reward."""
    run = copied(gamed_run, tmp_path)
    mended = f"env.own.rewards.accuracy.function={gamed_run.file}:exact"
    before = hash_content(run.ledger.folder)
    result = regraded(cli, run, mended)
    assert hash_content(run.ledger.folder) == before

    gamed = [row for row in rows(run) if row["correct"] and row["completion"] != row["reference"]]
    assert result["changed_rewards"] == result["total"]["no_longer_correct"] == len(gamed) > 0
    assert result["regrade"]["changed_code"] == ["env.own.rewards.accuracy"]
    assert {example["id"] for example in result["regrade"]["examples"]} <= {row["id"] for row in gamed}
    validated = run.validation.table(2).to_pylist()
    assert result["regrade"]["validations"][-1]["correct"] == sum(r["completion"] == r["reference"] for r in validated)

    real = train(mended, recipe=str(run.recipe_file))
    columns = "reward, reward_parts, correct, paid_fired, fate, advantages"
    real_step = query([real], f"SELECT {columns} FROM samples WHERE step = 1 ORDER BY row").to_pylist()
    assert query([run], f"SELECT {columns} FROM regraded WHERE step = 1 ORDER BY row").to_pylist() == real_step
    pairs = zip(rows(run, 1), real_step, strict=True)
    flipped = [old["row"] for old, new in pairs if old["advantages"][0] * new["advantages"][0] < -1e-9]
    assert result["steps"][0]["changed_signs"] == flipped != []


@pytest.mark.slow
def test_a_run_keeps_its_code_and_regrades_with_it_when_the_files_are_gone(cli, gamed_run, tmp_path):
    for key in ("env.own.rewards.accuracy", "env.own.rewards.brevity", "grpo.gates.paid"):
        kept = {file.name: file.read_text() for file in (gamed_run.code.folder / key).glob("*.py")}
        assert kept == {file.name: file.read_text() for file in gamed_run.file.parent.glob("*.py")}
    run = copied(gamed_run, tmp_path)
    run.recipe_file.write_text(run.recipe_file.read_text().replace(str(gamed_run.file.parent), str(tmp_path / "gone")))
    said = cli("replay", run.path, "--regrade", "--step", 2).out
    assert "0 of 64 rewards change" in said and "Other code than the run's: none" in said


def test_a_copy_hides_the_credentials_of_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "made-up-key-0123456789")
    code = KeptCode(tmp_path)
    code.write({"env.a/b": {Path("/project/judge.py"): b"KEY = 'made-up-key-0123456789'  # \xe9"}})
    content = code.copy_of("env.a/b", Path("/project/judge.py")).read_bytes()
    assert b"made-up" not in content and content.endswith(b"\xe9")


@pytest.mark.slow
def test_failures_flags_and_outages_come_out_as_they_did(cli, gated_run, tmp_path):
    (warning,) = assert_nothing_changes(cli, copied(gated_run, tmp_path))["warnings"]
    assert "the grader is down" in warning


@pytest.mark.slow
def test_an_old_run_takes_a_reward_of_its_own_and_refuses_changed_data(cli, tmp_path):
    run = unpack(FORMATS / "1-9cced9c.tar.xz", tmp_path)
    overrides = [f"data.train.data_path={tmp_path}/rows.csv", reward("constant")]
    result = regraded(cli, run, *overrides)
    assert result["changed_rewards"] == sum(row["reward"] != 1 for row in rows(run)) > 0
    (tmp_path / "rows.csv").write_text("question,answer\nSay 1.,2\n")
    done = cli("replay", run.path, "--regrade", *overrides)
    assert done.status == 2 and "has changed since the run read it" in done.err


def prefilled(folder):
    chats = [[{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": "um "}] for n in range(8)]
    data = write_rows(folder / "rows.jsonl", [{"messages": chat, "answer": "1"} for chat in chats])
    return [f"data.train={{data_path: {data}, prefill: true}}", reward("by_length")]


def for_verl(folder):
    fields = [{"reward_model": {"ground_truth": str(n)}, "extra_info": {"index": n}} for n in range(8)]
    data = write_rows(folder / "rows.jsonl", [{"prompt": f"Say {n}."} | more for n, more in enumerate(fields)])
    return [f"data.train={data}", f"env.own.function={BROUGHT}:compute_score"]


def plain_text_for_trl(folder):
    data = write_rows(folder / "rows.jsonl", [{"prompt": f"Say {n}."} for n in range(8)])
    return [f"data.train={data}", f"env.own.function={BROUGHT}:logs"]


def built_in(folder):
    return ["grpo.use_dynamic_sampling=true", "data.train.split_validation_size=2"]


def agent(folder):
    data = write_rows(folder / "rows.jsonl", [{"prompt": f"Say {n}."} for n in range(8)])
    plain = ROOT / "tests/envs/agents/plain.py"
    return [
        f"data.train={data}",
        f"env.own={{function: '{USER_CODE}:by_length', agent: {{function: '{plain}:as_told'}}}}",
    ]


@pytest.mark.verify
@pytest.mark.parametrize("settings", [prefilled, for_verl, plain_text_for_trl, built_in, agent])
def test_the_same_code_changes_nothing_in_any_form(cli, train, tmp_path, settings):
    run = train(*NO_REWARD, *settings(tmp_path), recipe="smoke")
    assert len({row["reward"] for row in rows(run)}) > 1
    assert not any("keep their stored reward" in each for each in assert_nothing_changes(cli, run)["warnings"])


@pytest.mark.slow
def test_what_cannot_be_graded_again_is_refused(cli, gamed_run, tmp_path):
    run = copied(gamed_run, tmp_path)
    tools = f"env.own={{_override_: true, tools: '{USER_CODE}:Counter'}}"
    assert "only reward functions" in cli("replay", run.path, "--regrade", tools).err
    assert "no --train" in cli("replay", run.path, "--regrade", "--train", "--step", 1).err
    missing = cli("replay", run.path, "--regrade", "env.own.rewards.accuracy.function=missing.py:reward")
    assert missing.status == 2 and "there is no file" in missing.err
    assert not run.regraded.folder.exists()
