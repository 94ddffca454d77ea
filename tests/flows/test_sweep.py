import subprocess

import pytest

from rl_core import BadInput
from rl_core.experiments.sweep import plan_sweep, sweep_rows
from rl_core.store.folder import all_runs
from tests.running import SHORT, WINNOW, command, mlflow_of, reward, until

VARY = ["policy.generation.temperature=0.5,1.0", "grpo.overlong_filtering=false,true"]


@pytest.mark.long
def test_a_sweep_that_is_killed_halfway_repeats_no_finished_run(prefect_server):
    def own_runs():
        return [run for run in all_runs() if run.path.name not in earlier]

    earlier = {run.path.name for run in all_runs()}
    arguments = [WINNOW, "sweep", "smoke", *SHORT, "--vary", VARY[0], "--vary", VARY[1], "--seeds=1", "--json"]
    with subprocess.Popen(arguments) as process:
        until(lambda: len(own_runs()) == 3 or process.poll(), pause=0.02)
        process.kill()
    finished = {run.path: run.journal.path.read_text() for run in own_runs() if run.status == "finished"}
    result = command(*arguments).json
    assert len(finished) == 2 and [run.status for run in own_runs()] == ["finished"] * 4
    assert {path: (path / "metrics.jsonl").read_text() for path in finished} == finished
    assert [list(row["settings"].values()) for row in result["rows"]] == [[0.5, 0], [0.5, 1], [1, 0], [1, 1]]
    assert [row["mean"] for row in result["rows"]] == [run.journal.series()["train/reward"][2] for run in own_runs()]
    assert {mlflow_of(run)[1].data.tags["mlflow.parentRunId"] for run in own_runs()} == {result["mlflow"]["run_id"]}


@pytest.mark.slow
def test_a_failed_run_is_reported_and_only_it_is_tried_again(prefect_server, tmp_path):
    from flows import sweep as flow

    late = tmp_path / "late.py"
    vary = [f"env.own.function={reward('by_length').partition('=')[2]},{late}:score"]
    arguments = "smoke", vary, 1, [*SHORT, "grpo.max_num_steps=1"]
    with pytest.raises(flow.SweepFailed, match=r"1 of the sweep's runs failed.*no file") as failure:
        flow.sweep(*arguments)
    late.write_text("def score(completion, row):\n    return 0.25\n")
    done = flow.sweep(*arguments)
    assert (done.id, done.runs[0].run_dir) == (failure.value.sweep.id, failure.value.sweep.runs[0].run_dir)
    assert sweep_rows(done)[1].mean == 0.25 and mlflow_of(done)[1].info.status == "FINISHED"


def test_a_row_has_the_mean_and_interval_of_its_seeds():
    sweep = plan_sweep("smoke", [], VARY[:1], 3, None, True).sweep
    for run, score in zip(sweep.runs, [1, 2, 3, 5, None, None], strict=True):
        run.score = score
    whole, partial = sweep_rows(sweep)
    assert (whole.mean, *whole.interval) == pytest.approx((2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-4)
    assert (partial.mean, partial.interval, partial.failed) == (5, None, 2)


@pytest.mark.parametrize(
    ("vary", "seeds", "message"),
    [
        (["grpo.seed=1,2"], 1, "Use --seeds"),
        ([VARY[0], VARY[0]], 1, "twice"),
        (VARY, 10**9, "the limit is 1,000"),
        (["policy.generation.temperature=1,-1"], 1, "override policy.generation.temperature"),
    ],
)
def test_a_bad_plan_is_refused(vary, seeds, message):
    with pytest.raises(BadInput, match=message):
        plan_sweep("smoke", [], vary, seeds, None, True)
