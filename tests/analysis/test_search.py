"""The options of `explain` that choose samples, and the parts of a reward in each summary."""

from statistics import fmean

import pytest

from rl_core.reports.report import run_report
from tests.running import rows
from tests.store.test_formats import FORMATS, unpack


def explained(cli, run, *options):
    return cli("explain", run.path, *options, "--json").json


def test_replies_are_searched_in_either_case_and_sorted_over_all_steps(cli, gamed_run):
    matching = [row for row in rows(gamed_run) if "um um" in row["completion"]]
    result = explained(cli, gamed_run, "--search", "UM um", "--sort", "-reward_parts.brevity", "--limit", 7)
    expected = sorted(matching, key=lambda row: -row["reward_parts"]["brevity"])[:7]
    assert result["matches"] == len(matching) > 7
    for name in ("id", "reference", "reward_parts"):
        assert [each[name] for each in result["samples"]] == [row[name] for row in expected]
    (lowest,) = explained(cli, gamed_run, "--sort", "advantage", "--limit", 1)["samples"]
    assert lowest["advantage"] == min(row["advantages"][0] for row in rows(gamed_run))


def test_samples_without_a_reward_are_sorted_last(cli, gated_run):
    for sort in ("reward", "-reward"):
        missing = [
            each["reward"] is None for each in explained(cli, gated_run, "--sort", sort, "--limit", 999)["samples"]
        ]
        assert missing == sorted(missing) and any(missing)


@pytest.mark.slow
def test_an_old_run_is_searched(cli, tmp_path):
    run = unpack(FORMATS / "1.tar.xz", tmp_path)
    result = explained(cli, run, "--search", "um", "--limit", 999)
    assert 0 < result["matches"] < len(rows(run))
    assert all("um" in each["passages"][1]["text"] for each in result["samples"])


def test_a_prompts_validation_replies_are_shown_with_their_reference(cli, gamed_run):
    first = gamed_run.validation.table(0).to_pylist()[0]
    options = ["--validation", "--prompt", first["prompt_id"]]
    samples = explained(cli, gamed_run, *options)["samples"]
    assert [(each["step"], each["reference"]) for each in samples] == [(0, first["reference"]), (2, first["reference"])]
    assert f"Reference: {first['reference']}" in cli("explain", gamed_run.path, *options).out


@pytest.mark.slow
def test_overrides_show_what_a_replay_would_mask(cli, gamed_run):
    gate = f"grpo.gates.new.function={gamed_run.file}:rewarded"
    result = explained(cli, gamed_run, gate, "--reason", "new", "--search", "um", "--limit", 999)
    paid = [row for row in rows(gamed_run) if row["reward_parts"]["accuracy"]]
    assert result["total"]["masked"] == {"new": len(paid)}
    assert [each["id"] for each in result["samples"]] == [row["id"] for row in paid if "um" in row["completion"]]
    assert {each["fate"] for each in result["samples"]} == {"masked"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--sort", "lenght"], "Did you mean length"),
        (["--validation", "--reason", "overlong"], "meet no gate"),
        (["--validation", "--step", 1], "0, 2"),
    ],
)
def test_bad_options_are_refused(cli, gamed_run, options, cause):
    done = cli("explain", gamed_run.path, *options)
    assert done.status == 2 and cause in done.err


def test_the_parts_of_a_reward_appear_beside_it(cli, gamed_run):
    mean = fmean(row["reward_parts"]["brevity"] for row in rows(gamed_run))
    assert explained(cli, gamed_run)["rewards"]["parts"]["brevity"] == pytest.approx(mean)
    last = gamed_run.journal.series()["train/reward/brevity"][2]
    assert f"brevity {last:.3f})" in (gamed_run.logs / "flow.log").read_text()
    (listed,) = (run for run in cli("runs", "--json").json["runs"] if run["run_id"] == gamed_run.path.name)
    assert listed["reward_parts"]["brevity"] == last
    assert "train/reward/brevity" in cli("compare", gamed_run.path, gamed_run.path).out


@pytest.mark.slow
def test_the_report_has_the_parts_of_a_reward(gamed_run):
    page = run_report(gamed_run)
    assert "Reward part brevity: " in page and "Parts of the reward" in page and "(accuracy " in page
