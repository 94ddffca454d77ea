import pytest

from rl_core import BadInput
from rl_core.store.folder import all_runs
from tests.running import WINNOW, command, ledger_text, logged, mlflow_of, reward, rows, weights, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def parent(train):
    """It is made longer once, so that its schedule is not the one that its recipe gives."""
    first = train(
        "grpo={num_prompts_per_step: 2, max_num_steps: 3}",
        "checkpointing={enabled: true, save_period: 1, keep_top_k: 4}",
        "policy.megatron_cfg={scheduler: {lr_decay_style: linear}, optimizer: {min_lr: 1e-4}}",
        "loss_fn.reference_policy_kl_penalty=0.1",
        "logger.mlflow={run_name: trunk, tags: {team: blue, winnow.trial: a-trial}}",
    )
    return train("grpo.max_num_steps=4", resume=first)


def contents(run):
    return {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}


def test_a_branch_with_nothing_changed_equals_its_parent(train, parent):
    before = contents(parent)
    branch = train(resume=parent, step=1)
    assert branch.path != parent.path and branch.ledger.steps() == [2, 3, 4]
    assert ledger_text(branch) == [repr(row) for row in rows(parent) if row["step"] > 1]
    assert weights(branch) == weights(parent)
    for metric in ("train/grad_norm", "train/lr"):
        assert logged(branch, metric) == logged(parent, metric)[1:]
    assert contents(parent) == before

    tags = mlflow_of(branch)[1].data.tags
    assert (tags["winnow.parent"], tags["mlflow.parentRunId"]) == (parent.path.name, parent.mlflow.run_id)
    assert tags["team"] == "blue" and "winnow.trial" not in tags and tags["mlflow.runName"] != "trunk"


def test_a_branch_begins_other_data_at_its_start_and_resumes_in_it(train, parent, tmp_path):
    data = write_rows(tmp_path / "other.jsonl", [{"question": f"Say {n}", "answer": str(n)} for n in range(4)])
    changes = [f"data.train={data}", "data.shuffle=false", "grpo={max_num_steps: null, max_num_epochs: 1}"]
    with pytest.raises(BadInput, match="start a branch with --step"):
        train(*changes, resume=parent)
    before = contents(parent)
    branch = train(*changes, resume=parent, step=2)
    prompts = [sorted({row["prompt_id"] for row in rows(branch, step)}) for step in branch.ledger.steps()]
    assert prompts == [["other:1", "other:2"], ["other:3", "other:4"]]
    assert (branch.manifest.first_step, branch.manifest.total_steps) == (3, 4)
    assert contents(parent) == before

    longer = train("grpo.max_num_epochs=2", resume=branch)
    assert (longer.path, longer.ledger.steps(), longer.manifest.total_steps) == (branch.path, [3, 4, 5, 6], 6)


@pytest.mark.parametrize(
    ("overrides", "step", "cause"),
    [
        ([], 9, "no checkpoint of step 9, and only those of the steps 1, 2, 3, 4"),
        ([], "last", "a number or `best`"),
        ([], 4, "no step left"),
        (["policy.model_name=builtin:tiny-moe"], 2, "policy.model_name cannot change"),
    ],
)
def test_a_branch_that_cannot_start_leaves_no_run(train, parent, overrides, step, cause):
    count = len(all_runs())
    with pytest.raises(BadInput, match=cause):
        train(*overrides, resume=parent, step=step)
    assert len(all_runs()) == count


def test_a_step_needs_a_run(train):
    with pytest.raises(BadInput, match="name that run too"):
        train(step=2)


@pytest.mark.verify
def test_the_command_branches_with_another_reward(parent):
    done = command(WINNOW, "train", "--resume", parent.path, "--step", 3, reward("varied_if_odd"), "--json")
    assert [entry["step"] for entry in done.json["history"]] == [4]
    assert f"from step 3 of {parent.path.name}, with another env.own.function" in done.err
