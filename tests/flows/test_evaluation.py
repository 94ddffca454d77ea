"""Evaluation, the best checkpoint, and reading a run from Python."""

import sys

import pyarrow.parquet as pq
import pytest

from rl_core import BadInput, open_run
from rl_core.config.operation.checkpointing import Checkpointing
from rl_core.model.tiny import tiny_model
from rl_core.store.checkpoints import Checkpoints, Progress
from tasks import samples as rollouts
from tests.running import ROOT, WINNOW, command, mlflow_of, reward

SETTINGS = [reward("digit"), "grpo.val_num_generations_per_prompt=4"]


@pytest.fixture(scope="module")
def run(train):
    """It has a validation at each of its steps, and `validation/luck` is best at step 2."""
    luck = iter([0.0, 0.1, 0.9, 0.5, 0.3])
    real = rollouts.validation_metrics
    ranking = "checkpointing={metric_name: validation/luck, save_period: 100}"
    steps = "grpo={max_num_steps: 4, val_period: 1}", "policy.megatron_cfg.optimizer.lr=2e-3"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rollouts, "validation_metrics", lambda *given: real(*given) | {"luck": next(luck)})
        return train(*SETTINGS, *steps, ranking, "logger.mlflow.run_name=lucky", recipe="smoke")


@pytest.fixture(scope="module")
def evaluate(prefect_server):
    from flows.evaluation import evaluate

    return evaluate


def completions(result):
    return pq.read_table(result.replies)["completion"].to_pylist()


def validated(run, step):
    return open_run(run.path).samples(step, ["completion"], split="validation")["completion"].to_pylist()


@pytest.mark.slow
def test_a_runs_final_model_gives_its_last_validation_and_is_compared_with_its_first(evaluate, run):
    evaluation = evaluate("smoke", "builtin:tiny", run.path.name, overrides=SETTINGS)
    series = run.journal.series()
    for result, step in zip(evaluation.models, (0, 4), strict=True):
        assert result.accuracy == pytest.approx(series["validation/accuracy"][step])
        assert result.pass_at["4"] == pytest.approx(series["validation/pass_at_4"][step])
        assert completions(result) == validated(run, step) and list(result.pass_at) == ["1", "2", "4"]
        assert mlflow_of(result)[1].data.metrics["eval/tasks/digits-validation/accuracy"] == result.accuracy
    first, last = evaluation.models
    assert evaluation.comparison.difference == pytest.approx(last.accuracy - first.accuracy)
    assert completions(first) != completions(last) and evaluation.comparison.prompts == 60


@pytest.mark.slow
def test_the_best_step_is_saved_off_its_period_and_can_be_named_anywhere(evaluate, cli, run, tmp_path):
    assert [checkpoint.progress.step for checkpoint in run.checkpoints.all()] == [2, 4]
    assert cli("export", run.path, tmp_path / "best", "--step", "best", "--json").json["step"] == 2
    assert list(cli("explain", run.path, "--step", "best", "--json").json["steps"]) == ["2"]
    assert [step["step"] for step in cli("replay", run.path, "--step", "best", "--json").json["steps"]] == [2]
    assert set(open_run(run.path).samples("best", ["step"])["step"].to_pylist()) == {2}
    (result,) = evaluate("smoke", str(run.path), step="best", overrides=SETTINGS).models
    assert result.step == 2 and completions(result) == validated(run, 2)
    assert "a number or `best`" in cli("explain", run.path, "--step", "last").err
    (listed,) = [row for row in cli("runs", "--json").json["runs"] if row["run_name"] == "lucky"]
    assert listed["best_accuracy"] == max(run.journal.series()["validation/accuracy"].values())


@pytest.mark.parametrize(("kept", "higher", "saved"), [(1, True, [1, 3]), (2, False, [1, 2, 4]), (0, True, [])])
def test_a_validation_is_saved_only_if_it_would_be_kept(tmp_path, kept, higher, saved):
    checkpoints = Checkpoints(tmp_path)
    settings = Checkpointing(keep_top_k=kept, higher_is_better=higher)
    steps = []
    for step, score in enumerate([0.5, 0.5, 0.7, 0.2, float("nan"), None], start=1):
        if checkpoints.would_be_among_best(score, settings):
            checkpoints.save(Progress(step=step, score=score), lambda folder: None, settings)
            steps.append(step)
    assert steps == saved


@pytest.mark.slow
def test_a_run_opens_as_tables(run):
    opened = open_run(run.path.name)
    samples = opened.samples(step=[1, 3], columns=["completion", "step", "prompt", "correct"])
    assert samples.column_names == ["completion", "step", "prompt", "correct"] and len(samples) == 128
    for row in samples.to_pylist():
        assert row["correct"] == row["completion"].endswith(next(filter(str.isdigit, row["prompt"])))
    assert opened.metrics()["train/reward"].to_pylist() == [None, *run.journal.series()["train/reward"].values()]
    with pytest.raises(BadInput, match="Did you mean reward"):
        opened.samples(columns=["rewrd"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": ["data.validation=null"]}, "no prompts to evaluate on"),
        ({"samples": 0}, "--samples must be between"),
        ({"step": "best"}, "--step needs a --model that is a run"),
        ({"model": "20200101-0000"}, "There is no run"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused(evaluate, arguments, message):
    with pytest.raises(BadInput, match=message):
        evaluate("smoke", **arguments)


@pytest.mark.slow
def test_the_command_loads_no_trainer(run):
    arguments = "eval", "smoke", reward("digit"), "--model", run.path, "--samples", 5, "--json"
    result = command(WINNOW, *arguments, PYTHONPROFILEIMPORTTIME="1").json
    assert list(result["pass_at"]) == ["1", "2", "4", "5"] and result["accuracy"] == result["pass_at"]["1"]
    imports = max((run.path.parents[1] / "logs").glob("2*.log")).read_text()
    assert "rl_core.generator.embedded.engine" in imports and "megatron.core" not in imports


@pytest.mark.long
def test_a_script_trains_twice_with_functions_of_its_own(tmp_path):
    """It has no Prefect server, no guard around its main part, and a module beside it."""
    (tmp_path / "beside.py").write_text("def is_short(text):\n    return len(text) < 2\n")
    (tmp_path / "models").symlink_to(tiny_model().parent)
    (tmp_path / "script.py").write_text(SCRIPT)
    done = command(sys.executable, tmp_path / "script.py", cwd=ROOT, PREFECT_API_URL="", WINNOW_HOME=str(tmp_path))
    assert done.status == 0 and "step 2/2" in done.err and "Finished in state" not in done.err, done.err


SCRIPT = """
import os
from beside import is_short
from deployments.api import train

bonus = 3
def reward(completion, row):
    return {"reward": bonus * is_short(completion), "correct": is_short(completion)}

settings = {"grpo.max_num_steps": 1, "grpo.max_val_samples": 2, "grpo.gates.odd.function": lambda s: s.length == 4}
run = train("smoke", settings, reward=reward)
for row in run.samples().to_pylist():
    assert row["reward"] == 3 * is_short(row["completion"]) and (row["reasons"] == ["odd"]) == (row["length"] == 4)
longer = train(overrides=["grpo.max_num_steps=2"], resume=run)
assert longer.id == run.id and longer.metrics()["step"].to_pylist() == [0, 1, 2] and not os.environ["PREFECT_API_URL"]
"""
