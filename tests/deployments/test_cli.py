import json
import subprocess
import sys

import pytest
from typer.main import get_command

from deployments.cli import app
from deployments.register import Site
from rl_core.model.tiny import tiny_model
from rl_core.samples.gates import GATE_NAMES
from tests.running import SHORT, WINNOW, command, reward, write_rows


@pytest.mark.parametrize("name", get_command(app).commands)
def test_every_command_has_an_example_and_json(cli, name):
    text = cli(name, "--help").out
    assert f"winnow {name}" in text.partition("Example:")[2] and "--json" in text


def test_help_and_the_library_load_nothing_heavy():
    program = "import sys, json, rl_core, deployments.cli; print(json.dumps(list(sys.modules)))"
    loaded = set(command(sys.executable, "-c", program).json)
    assert not loaded & {"torch", "numpy", "prefect", "mlflow", "megatron", "transformers", "pyarrow"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.overlong_filterin=true", "Did you mean overlong_filtering?"),
        ("grpo={advantage_clip_low: 2.0, advantage_clip_high: 1.0}", "is above advantage_clip_high"),
        ("data.train.data_path=absent.csv", "absent.csv: no such file."),
        ("data.train.data_path=broken.jsonl", "broken.jsonl, line 2: not valid JSON"),
    ],
)
@pytest.mark.parametrize("name", ["train", "check"])
def test_bad_input_is_status_2_and_one_line_before_any_weights_load(
    prefect_server, cli, monkeypatch, tmp_path, name, override, message
):
    tiny_model()  # building it shows progress, which only a real standard error would send to the log
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLIBC_TUNABLES", "")
    monkeypatch.setattr("rl_core.model.source.ModelSpec.weights_folder", None)
    (tmp_path / "broken.jsonl").write_text('{"question": "a", "answer": 1}\n{"question"\n')
    done = cli(name, "smoke", reward("digit"), override, "--json")
    assert (done.status, done.err.count("\n")) == (2, 1) and message in done.err and message in done.json["error"]


def test_check_reports_the_data_the_gates_and_a_reward_that_rejects_its_own_answer(cli, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Say 1", "answer": "1", "bonus": 0}] * 9)
    result = cli("check", "smoke", f"data.train={rows}", "data.validation=null", reward("as_told"), "--json").json
    assert [(d["name"], d["split"], d["rows"]) for d in result["datasets"]] == [("rows", "train", 9)]
    assert {gate["name"]: gate["catches"] for gate in result["gates"]} == dict(
        zip(GATE_NAMES, [True, True, False, True, False], strict=True)
    )
    assert result["examples"][0]["prompt"] == "<|user|>Say 1<|end|><|assistant|>"
    assert result["warnings"] == ["In rows (train), env.own gives the reference answer of rows:1 a reward of 0."]
    assert result["estimate"]["parameters"] == pytest.approx(115_000, rel=0.02)


@pytest.mark.parametrize("name", ["train", "check"])
def test_a_reward_that_raises_on_every_row_is_status_2(prefect_server, cli, monkeypatch, name):
    monkeypatch.setenv("GLIBC_TUNABLES", "")
    done = cli(name, "smoke", reward("as_told"), "--json")
    assert done.status == 2 and "raises on every row" in done.json["error"] and "KeyError: 'Bonus'" in done.err


def test_check_shows_the_reference_that_it_read(cli, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "A dozen?", "answer": ["12", "twelve"]}])
    arguments = "check", "smoke", f"data.train={rows}", "data.validation=null", "--offline"
    assert "Its reference: '12' or 'twelve'" in cli(*arguments).out
    (example,) = cli(*arguments, "--json").json["examples"]
    assert (example["references"], example["reward"]) == (["12", "twelve"], 1)


def test_check_says_whether_a_recipe_fits_a_card_and_what_to_change(cli):
    def check(*overrides):
        return cli("check", "smoke", reward("digit"), *overrides, "--gpu", "h100-80gb", "--json")

    fit = check("policy.precision=bfloat16").json["fit"]
    assert (fit["fits"], fit["pack_tokens"], fit["takes_turns"], fit["weight_transport"]) == (True, 34816, False, "ipc")
    huge_packs = "policy.sequence_packing.train_mb_tokens=100000000"
    too_large = check(huge_packs)
    assert too_large.status == 1 and "train_mb_tokens" in too_large.json["fit"]["advice"]
    assert check(huge_packs, *too_large.json["fit"]["overrides"]).status == 0
    assert "the recipe fits h100-80gb" in cli("check", "smoke", reward("digit"), "--gpu", "h100-80gb").out
    assert "Did you mean h100-80gb" in cli("check", "smoke", "--gpu", "h100-80").err


def test_check_offline_needs_no_model(cli):
    assert "ready for 15 steps" in cli("check", "smoke", "policy.model_name=/absent", reward("digit"), "--offline").out


@pytest.mark.verify
def test_two_runs_at_once_on_an_empty_home_share_no_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.setenv("WINNOW_HOME", str(tmp_path))
    start = [WINNOW, "train", "smoke", *SHORT, "--json"]
    with (
        subprocess.Popen(start, stdout=subprocess.PIPE) as first,
        subprocess.Popen(start, stdout=subprocess.PIPE) as second,
    ):
        results = [json.load(process.stdout) for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)
    assert (
        len({result["run_dir"] for result in results}) == len({result["mlflow"]["run_id"] for result in results}) == 2
    )
    assert [[step["step"] for step in result["history"]] for result in results] == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("folder", "arguments", "message"),
    [
        ("relative", [], "absolute path"),
        ("/shared", ["--pool-type", "kubernetes", "--image", "i"], "needs --volume-claim"),
        ("/shared", ["--cron", "nightly"], "not a cron schedule"),
        ("/shared", ["--project", "https://me:secret@example.com/p.git"], "no credentials"),
        ("/shared", ["--notify", "slack-webhook/absent"], "there is no block"),
    ],
)
def test_deploy_refuses_what_could_not_work(prefect_server, cli, monkeypatch, folder, arguments, message):
    monkeypatch.setenv("WINNOW_HOME", folder)
    done = cli("deploy", *arguments)
    assert message in done.err and done.status == 2


def test_deploying_without_a_project_says_what_runs_can_name(tmp_path):
    without, given = (list(Site(tmp_path, project, "http://mlflow").warnings()) for project in (None, "/project"))
    assert given == [] and "only bundled recipes and absolute paths" in without[0]


def test_the_help_groups_the_commands(cli):
    inspecting = cli("--help").out.split("Inspect a run:")[1].split("Experiment:")[0]
    assert "explain" in inspecting and "\n  train" not in inspecting


@pytest.mark.parametrize(("words", "offered"), [("winnow re", "replay"), ("winnow train --res", "--resume")])
def test_the_shell_completes_commands_and_options(words, offered):
    asking = {"_WINNOW_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert offered in command(WINNOW, **asking).out.split()
