"""What MLflow and Prefect show of a run, and what happens when MLflow cannot take it."""

import shutil
import time
from datetime import timedelta
from pkgutil import resolve_name

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from mlflow.entities import Feedback
from mlflow.tracing.client import TracingClient
from prefect import get_client

from deployments.register import DEFINITION
from rl_core.run.naming import run_name
from rl_core.store.folder import RunFolder
from rl_core.store.journal import metric_name, short_enough
from rl_core.store.manifest import MlflowLink
from tasks.tracking.delivery import Delivery
from tasks.tracking.mlflow_client import connect
from tests.running import artifacts_of, logged, mlflow_of, rows
from tests.serving import serving


@pytest.fixture
def copy(gated_run, tmp_path, monkeypatch):
    """A finished run in a home of its own, which has yet to be delivered to the session's database."""
    run = RunFolder(tmp_path / "runs" / tmp_path.name)
    shutil.copytree(gated_run.path, run.path, ignore=shutil.ignore_patterns("checkpoints"))
    run.write_manifest(run.manifest.model_copy(update={"run_id": run.path.name}))
    run.write_mlflow(MlflowLink(tracking_uri=gated_run.mlflow.tracking_uri))
    change_logger(run, experiment_name=run.path.name)
    monkeypatch.setenv("WINNOW_HOME", str(tmp_path))
    return run


def change_logger(run, **changes):
    settings = run.settings
    settings["logger"]["mlflow"] |= changes
    run.recipe_file.write_text(yaml.safe_dump(settings))


def traces_of(run, condition=None):
    client, record = mlflow_of(run)
    return client.search_traces(
        locations=[record.info.experiment_id], run_id=record.info.run_id, filter_string=condition
    )


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ([], "mine"),
        (
            ["grpo.seed=1", "+grpo.async_grpo.enabled=true", "~data.validation"],
            "mine seed=1 async_grpo.enabled=true ~data.validation",
        ),
        (["data.train.data_path=/a/b/rows.csv", "logger.mlflow.experiment_name=x"], "mine data_path=rows.csv"),
        (["env.nemo_gym.token=abc", "env.nemo_gym.overrides={api_key: abc}"], "mine token=*** overrides=***"),
        (["a=\x1b[2J", "b=" + "x" * 50], f"mine a=[2J b={'x' * 39}…"),
    ],
)
def test_a_name_tells_the_recipe_and_the_overrides(overrides, name):
    assert run_name("recipes/mine.yaml", overrides) == name


def test_a_run_has_one_name_and_prefect_shows_its_progress(gated_run, cli):
    (listed,) = [run for run in cli("runs", "--json").json["runs"] if run["run_id"] == gated_run.path.name]
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(gated_run.manifest.prefect_run_id)
        (bar,) = [each for each in artifacts_of(client, flow_run.id) if each.type == "progress"]
    assert listed["run_name"] == flow_run.name == mlflow_of(gated_run)[1].info.run_name
    assert flow_run.name.startswith("smoke ") and (bar.data, bar.description) == (100, "Step 3 of 3")
    log = (gated_run.logs / "flow.log").read_text()
    assert "step 3/3" in log and "Finished in state Completed" not in log


def test_the_run_form_describes_every_parameter():
    for definition in yaml.safe_load(DEFINITION.read_text())["deployments"]:
        parameters = resolve_name(definition["entrypoint"]).parameters.properties
        assert [name for name, schema in parameters.items() if not schema.get("description")] == []


def test_mlflow_has_the_datasets_the_model_and_the_hosts_load(gated_run):
    client, record = mlflow_of(gated_run)
    (dataset,) = [each.dataset for each in record.inputs.dataset_inputs]
    assert gated_run.manifest.datasets[0].content_hash.startswith(dataset.digest[:16])
    (output,) = record.outputs.model_outputs
    model = client.get_logged_model(output.model_id)
    assert (model.status, model.tags["winnow.path"]) == ("READY", str(gated_run.final))
    assert {each.key: each.value for each in model.metrics}["train/reward"] == record.data.metrics["train/reward"]
    assert [step for step, _ in logged(gated_run, "train/reward")] == [1, 2, 3]
    assert all(0 < value <= 100 for _, value in logged(gated_run, "system/cpu_utilization_percentage"))
    assert client.get_experiment(record.info.experiment_id).tags["mlflow.experimentKind"] == "custom_model_development"


def test_a_masked_sample_is_found_by_its_gate_and_a_second_delivery_adds_nothing(gated_run):
    gated_run.write_mlflow(gated_run.mlflow.model_copy(update={"traced_step": 0}))
    Delivery(gated_run, gated_run.mlflow.tracking_uri).send("finished")
    assert len(traces_of(gated_run)) == 3 * 4 and len(mlflow_of(gated_run)[1].outputs.model_outputs) == 1
    step = next(row["step"] for row in rows(gated_run) if "env_flag" in row["reasons"])
    found = traces_of(gated_run, f"tags.`gate.env_flag` = 'masked' AND tags.step = '{step}'")
    root, turn = found[0].data.spans
    row = next(row for row in rows(gated_run, step) if root.name.startswith(f"step {step}, row {row['row']}:"))
    assert "env_flag" in row["reasons"] and root.outputs["gates"]["env_flag"] == 1
    assert turn.outputs["tokens"] == row["length"] and "Repeat" in turn.inputs["text"]


def test_a_late_delivery_has_the_real_end_and_a_long_name_is_shortened(copy, cli):
    ended = copy.manifest.created + timedelta(seconds=1)
    copy.write_manifest(copy.manifest.model_copy(update={"ended": ended}))
    long_name = "/".join(["x" * 90] * 4)
    copy.journal.path.write_text(copy.journal.path.read_text().replace("train/lr", long_name))
    assert cli("deliver").status == 0
    assert mlflow_of(copy)[1].info.end_time == int(ended.timestamp() * 1000)
    assert len(logged(copy, short_enough(long_name))) == 3


@given(st.lists(st.text(max_size=120) | st.just("y" * 99), min_size=1, max_size=6).map("/".join))
def test_mlflow_takes_every_name(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(metric_name(name), 1.0, 0, 0)
    assert short_enough(metric_name(name)) == metric_name(name)


def test_metrics_do_not_wait_for_artifacts(copy, cli, tmp_path):
    (tmp_path / "file").touch()
    connect(copy.mlflow.tracking_uri).create_experiment(copy.path.name, f"{tmp_path}/file/artifacts")
    done = cli("deliver")
    assert done.status == 1 and "has the run's metrics, but not its files (NotADirectoryError" in done.err
    assert len(logged(copy, "train/reward")) == 3 and mlflow_of(copy)[1].info.status == "FINISHED"


@pytest.mark.slow
def test_a_deleted_run_or_experiment_has_a_way_out(copy, cli):
    assert cli("deliver").status == 0
    client, deleted = mlflow_of(copy)
    client.delete_experiment(deleted.info.experiment_id)
    copy.write_mlflow(copy.mlflow.model_copy(update={"delivered": False}))
    done = cli("deliver")
    assert done.status == 0 and f"`winnow deliver {copy.path.name}` sends it anew" in done.err
    assert "Nothing is waiting" in cli("deliver").out

    way_out = f"mlflow experiments restore -x {deleted.info.experiment_id}"
    settings = f"logger.mlflow={{experiment_name: {copy.path.name}, tracking_uri: '{copy.mlflow.tracking_uri}'}}"
    assert way_out in cli("deliver", copy.path.name).err and way_out in cli("check", "smoke", settings).out
    client.restore_experiment(deleted.info.experiment_id)
    client.delete_run(deleted.info.run_id)
    assert cli("deliver", copy.path.name).status == 0
    assert copy.mlflow.run_id != deleted.info.run_id and len(logged(copy, "train/reward")) == 3


def test_after_a_resume_the_curves_show_the_steps_that_counted(copy, cli):
    assert cli("deliver").status == 0
    client, first = mlflow_of(copy)
    client.set_tag(first.info.run_id, "mlflow.note.content", "Our notes")
    assessed = traces_of(copy)[0].info.trace_id
    TracingClient(copy.mlflow.tracking_uri).log_assessment(assessed, Feedback(name="read", value=True))
    last = copy.journal.history()[-1]
    copy.journal.forget_after(2)
    time.sleep(0.01)
    copy.journal.append(last.pop("step"), last | {"train/reward": 0.125})
    assert cli("deliver", copy.path.name).status == 0
    assert logged(copy, "train/reward") == list(copy.journal.series()["train/reward"].items())
    assert [run.info.run_id for run in client.search_runs([first.info.experiment_id])] == [copy.mlflow.run_id]
    assert len(traces_of(copy)) == 3 * 4 and len(client.search_traces(locations=[first.info.experiment_id])) == 2 * 12
    assert [each.name for each in client.get_trace(assessed).info.assessments] == ["read"]
    assert mlflow_of(copy)[1].data.tags["mlflow.note.content"] == "Our notes"


def test_edits_in_mlflow_and_a_held_out_set_survive_and_an_empty_link_is_named_and_mended(copy, cli):
    (training,) = copy.manifest.datasets
    held_out = training.model_copy(update={"split": "validation"})
    copy.write_manifest(copy.manifest.model_copy(update={"datasets": [training, held_out], "prefect_url": "http://a"}))
    change_logger(copy, tracking_uri=copy.mlflow.tracking_uri, traces_per_step=0)
    damaged = RunFolder(shutil.copytree(copy.path, copy.path.with_name("damaged")))
    (damaged.path / "mlflow.json").write_text("")
    done = cli("deliver", "--json")
    assert done.json["delivered"] == [copy.path.name] and "the run damaged cannot be read" in done.err
    done = cli("compare", copy.path, damaged.path, "--json")
    assert done.json["mlflow_curves"] is None and "the run damaged cannot be read" in done.err

    client, record = mlflow_of(copy)
    assert sorted(each.tags[0].value for each in record.inputs.dataset_inputs) == ["train", "validation"]
    assert "http://a" in record.data.tags["mlflow.note.content"]
    client.set_tag(record.info.run_id, "mlflow.note.content", "Our notes")
    client.update_run(record.info.run_id, name="Our name")
    (copy.path / "mlflow.json").write_text("")
    assert cli("deliver", copy.path.name).status == 0 and copy.mlflow.run_id == record.info.run_id
    record = mlflow_of(copy)[1]
    assert (record.info.run_name, record.data.tags["mlflow.note.content"]) == ("Our name", "Our notes")


def test_refused_credentials_are_named(cli, monkeypatch):
    with serving(lambda *_: (401, "Who are you?")) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        assert "MLflow refuses these credentials" in cli("check", "smoke").out
        assert "MLflow refuses these credentials" in cli("explain", "a" * 32).err
    assert "MLflow cannot be reached" in cli("explain", "a" * 32).err


def test_artifacts_lie_beside_a_users_own_database(copy, tmp_path, gated_run, monkeypatch):
    (tmp_path / "mine").mkdir()
    shutil.copy(gated_run.mlflow.tracking_uri.removeprefix("sqlite:///"), tmp_path / "mine/runs.db")
    monkeypatch.chdir(tmp_path)
    Delivery(copy, f"sqlite:///{tmp_path}/mine/runs.db").send("finished")
    assert list(tmp_path.glob("mine/artifacts/*/artifacts/recipe.yaml"))
