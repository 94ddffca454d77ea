import pytest
from prefect import get_client

from rl_core import BadInput
from rl_core.store.experiment import Trial, all_experiments
from rl_core.store.folder import RunFolder, all_runs
from tasks import training
from tests.running import SHORT, mlflow_of, reward


@pytest.fixture(scope="module")
def flow(prefect_server):
    from flows import ab

    return ab


def test_an_experiment_finds_its_runs_in_a_home_that_has_moved(gated_run):
    assert Trial(arm="a", seed=0, run_dir=f"/gone/runs/{gated_run.path.name}").run.path == gated_run.path


@pytest.mark.slow
def test_a_gate_that_never_fires_is_identical_and_the_runs_nest_under_the_verdict(flow, cli):
    experiment = flow.ab("smoke", "env.should_mask_flagged_samples=true,false", 2, [*SHORT, reward("flags_nothing")])
    assert experiment.result.verdict == "identical" and "never fired" in experiment.result.warnings[0]
    assert [(trial.seed, trial.arm) for trial in experiment.trials] == [(42, "a"), (42, "b"), (43, "a"), (43, "b")]
    client, parent = mlflow_of(experiment)
    assert (parent.info.status, parent.data.tags["winnow.verdict"]) == ("FINISHED", "identical")
    assert {mlflow_of(t.run)[1].data.tags["mlflow.parentRunId"] for t in experiment.trials} == {parent.info.run_id}
    assert [file.path for file in client.list_artifacts(parent.info.run_id)] == ["report.html"]
    assert cli("report", experiment.id, "--json").json["path"] == str(experiment.folder / "report.html")


@pytest.mark.verify
def test_a_working_rate_beats_zero_and_an_interrupted_experiment_continues(flow, monkeypatch):
    class Interrupt(BaseException):
        pass

    def count(*arguments, real=training.train_batch):
        steps.append(1)
        if len(steps) == 3 * 15 + 12:
            raise Interrupt
        return real(*arguments)

    steps, before = [], len(all_runs())
    arguments = "smoke", "policy.megatron_cfg.optimizer.lr=0,5e-4", 3, [reward("digit"), "grpo.val_at_start=false"]
    monkeypatch.setattr(training, "train_batch", count)
    with pytest.raises(Interrupt):
        flow.ab(*arguments)
    interrupted = all_experiments()[-1]
    experiment = flow.ab(*arguments)
    assert (interrupted.result, experiment.id) == (None, interrupted.id)
    assert (len(all_runs()) - before, len(steps)) == (6, 6 * 15 + 2)  # steps 11 and 12 came after a checkpoint
    assert experiment.result.verdict == "b_better" and experiment.result.interval[0] > 0


@pytest.mark.slow
def test_a_failed_run_is_reported_and_names_no_winner(flow):
    overrides = [*SHORT, reward("flags_everything"), "guards.patience=1"]
    with pytest.raises(flow.TrialsFailed) as failure:
        flow.ab("smoke", "env.should_mask_flagged_samples=true,false", 1, overrides)
    experiment = failure.value.experiment
    assert experiment.result.verdict == "inconclusive" and "Arm a failed with seed 42" in experiment.result.warnings[0]
    assert [trial.run.status for trial in experiment.trials] == ["failed", "finished"]


@pytest.mark.slow
def test_arms_that_part_before_the_gate_acts_are_warned_of(flow, monkeypatch):
    from rl_core.rollout import collector

    noise = iter(range(10**6))  # as on a GPU, no two runs sample alike
    monkeypatch.setattr(collector, "derive_seed", lambda *_: next(noise))
    experiment = flow.ab("smoke", "grpo.overlong_filtering=false,true", 1, [*SHORT, "grpo.max_num_steps=1"])
    assert "parted at step 1 (tokens), before the gate had acted" in experiment.result.warnings[-1]


@pytest.mark.parametrize("vary", ["grpo.overlong_filtering=true", "grpo.overlong=true,false", "grpo.seed=1,2", "x"])
def test_a_bad_plan_is_refused_before_anything_runs(flow, vary):
    with pytest.raises(BadInput):
        flow.ab("smoke", vary)


@pytest.mark.slow
def test_on_a_retry_each_trial_resumes_itself_and_a_time_out_fails_only_its_trial(prefect_server, monkeypatch):
    from flows.ab import ab

    def time_out_once(*arguments, real=training.train_batch):
        calls.append(1)
        if len(calls) == 4:
            raise TimeoutError("the judge is slow")
        return real(*arguments)

    calls = []
    monkeypatch.setattr(training, "train_batch", time_out_once)
    overrides = [*SHORT, "checkpointing={enabled: true, save_period: 1}", "grpo.num_prompts_per_step=2"]
    experiment = ab.with_options(retries=1)("smoke", "grpo.overlong_filtering=false,true", 2, overrides)
    runs = [RunFolder(trial.run_dir) for trial in experiment.trials]
    assert len(calls) == 9 and [run.settings["grpo"]["overlong_filtering"] for run in runs] == [False, True] * 2
    with get_client(sync_client=True) as client:
        flow_runs = [client.read_flow_run(run.manifest.prefect_run_id) for run in runs]
    assert len({each.id for each in flow_runs}) == 4 and all(each.tags == ["winnow"] for each in flow_runs)
