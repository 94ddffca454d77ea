import signal
import subprocess
import sys

import pytest

from rl_core import BadInput
from rl_core.store.folder import all_runs
from rl_core.store.stages import stages_of
from tests.running import ledger_text, mlflow_of, named_run, rows, weights

pytestmark = pytest.mark.slow

SHORT = [
    "data.validation=null",
    "checkpointing.save_period=1",
    "stages.sft.sft.max_num_steps=12",
    "stages.grpo.grpo.max_num_steps=4",
    "stages.grpo.loss_fn.reference_policy_kl_penalty=0.1",
]
# It waits to be killed once the second stage has trained its third step, and before that is saved.
STUCK = """
import sys, time
from flows import grpo as module

def stuck(run, step, *arguments, real=module.log_step):
    if run.recipe.generates and step == 3:
        while not (run.folder.checkpoints.folder / "step-000002").exists():
            time.sleep(0.1)
        print("ready to die", flush=True)
        time.sleep(600)
    return real(run, step, *arguments)

module.log_step = stuck
module.grpo("smoke-stages", sys.argv[1:])
"""


@pytest.fixture(scope="module")
def unbroken(train):
    return stages_of(train(*SHORT, recipe="smoke-stages")).runs()


def test_each_stage_begins_from_the_weights_of_the_one_before(unbroken):
    sft, grpo = unbroken.values()
    assert list(unbroken) == ["sft", "grpo"]
    assert grpo.manifest.models_from == {"policy.model_name": f"{sft.path.name}@12"}
    tags = mlflow_of(grpo)[1].data.tags
    assert (tags["mlflow.runName"], tags["mlflow.parentRunId"]) == ("smoke-stages#grpo", sft.mlflow.run_id)


def test_stages_that_are_killed_in_the_second_resume_there_and_equal_unbroken_ones(train, unbroken):
    arguments = [*SHORT, "logger.mlflow.run_name=killed"]
    with subprocess.Popen([sys.executable, "-c", STUCK, *arguments], stdout=subprocess.PIPE) as flow:
        try:
            assert b"ready to die\n" in flow.stdout
            with pytest.raises(BadInput, match="still going"):
                train(resume=named_run("killed#grpo"))
        finally:
            flow.send_signal(signal.SIGKILL)
    first = named_run("killed#sft")
    second = named_run("killed#grpo")
    ended = first.manifest.ended
    assert (second.status, second.checkpoints.all()[-1].progress.step) == ("interrupted", 2)

    assert train(resume=first).path == second.path
    assert first.manifest.ended == ended and stages_of(second).finished
    assert ledger_text(second) == ledger_text(unbroken["grpo"]) and weights(second) == weights(unbroken["grpo"])


@pytest.mark.verify
def test_a_run_of_finished_stages_is_resumed_alone(train):
    last = stages_of(train(*SHORT, "stages.grpo.grpo.max_num_steps=1", recipe="smoke-stages")).runs()["grpo"]
    assert train("grpo.max_num_steps=2", resume=last).path == last.path
    assert last.ledger.steps() == [1, 2]


def test_a_mistake_in_a_later_stage_is_found_before_the_first_trains(train, cli):
    count = len(all_runs())
    missing = "stages.grpo.data.train.data_path=missing.csv"
    with pytest.raises(BadInput, match=r"The stage grpo: .*missing\.csv"):
        train(missing, recipe="smoke-stages")
    assert len(all_runs()) == count
    assert "The stage grpo: " in cli("check", "smoke-stages", missing).err
    assert list(cli("check", "smoke-stages", "--json").json["stages"]) == ["sft", "grpo"]


def test_a_stage_trains_on_the_best_replies_of_an_earlier_one(train, tmp_path):
    (tmp_path / "twice.txt").write_text("Again: {}")
    (tmp_path / "rejection.yaml").write_text(
        """
        data: {default: {prompt_file: twice.txt}}
        stages:
          sample: {defaults: smoke, data: {validation: null}, grpo: {max_num_steps: 1}}
          imitate:
            policy: {train_global_batch_size: 2}
            data: {train: {run: "stage:sample", query: "SELECT id FROM samples WHERE finish_reason = 'stop'"}}
            sft: {max_num_steps: 1}
        """
    )
    sampled, imitated = stages_of(train(recipe=str(tmp_path / "rejection.yaml"))).runs().values()
    whole = {tuple(row["token_ids"]) for row in rows(sampled) if row["finish_reason"] == "stop"}
    assert len(rows(imitated)) == 2 and {tuple(row["token_ids"]) for row in rows(imitated)} <= whole
