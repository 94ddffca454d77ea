import shutil
from pathlib import Path

import pytest

from rl_core import BadInput
from rl_core.analysis.best import best_step
from rl_core.run.export import export_run
from rl_core.run.resume import recipe_for
from tests.running import mlflow_of, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def first(train):
    return train("grpo.max_num_steps=3", "checkpointing={enabled: true, save_period: 1, keep_top_k: 3}")


def model_of(name, *overrides):
    return Path(recipe_for("smoke", [f"policy.model_name={name}", *overrides], None).policy.model_name)


def tensors(folder):
    return b"".join(file.read_bytes() for file in sorted(folder.glob("*.safetensors")))


def test_a_run_names_its_last_weights_and_a_step_names_a_checkpoint(first, tmp_path):
    export_run(first, tmp_path / "two", 2)
    assert tensors(model_of(first.path.name)) == weights(first)
    assert tensors(model_of(f"{first.path}@2")) == tensors(tmp_path / "two") != weights(first)
    assert model_of(f"{first.path.name}@best") == model_of(f"{first.path.name}@{best_step(first)}")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("{run}@7", "none of step 7"),
        ("{run}@newest", "a number or `best`"),
        ("19990101-000000", "There is no run"),
        ("stage:sft", "only while all the stages run"),
    ],
)
def test_weights_that_do_not_exist_are_refused_with_their_key(first, name, cause):
    with pytest.raises(BadInput, match=f"policy.model_name: .*{cause}"):
        model_of(name.format(run=first.path.name))


def test_the_runs_of_an_experiment_cannot_each_take_the_latest(first):
    with pytest.raises(BadInput, match="could mean other weights for each"):
        model_of("latest", "logger.mlflow.tags={winnow.trial: a}")


def test_mlflow_shows_the_lineage_and_the_run_outlives_its_source(train):
    source = train()
    run = train("policy.model_name=latest", "checkpointing.enabled=true")
    origin = f"{source.path.name}@2"
    tags = mlflow_of(run)[1].data.tags
    assert run.manifest.models_from == {"policy.model_name": origin}
    assert (tags["winnow.from.policy.model_name"], tags["mlflow.parentRunId"]) == (origin, source.mlflow.run_id)
    shutil.rmtree(source.path)
    assert train("grpo.max_num_steps=3", resume=run).ledger.steps() == [1, 2, 3]
