"""What the real W&B, offline, and TensorBoard's own reader get of a journal."""

import json
import math
import shutil
import struct
import threading
from collections import defaultdict

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rl_core.config.operation.logger import Logger, TensorBoard, Wandb
from rl_core.config.secrets import tracking_credentials
from rl_core.store.folder import RunFolder
from tasks.tracking.extras import send_to_extras
from tasks.tracking.feeder import Feeder
from tasks.tracking.tensorboard_sink import TensorBoardSink
from tasks.tracking.wandb_sink import WandbSink
from tests.builders import smoke
from tests.running import until

BOTH = ("logger.wandb_enabled=true", "logger.wandb.mode=offline", "logger.tensorboard_enabled=true")
BLOCK = 32768


@pytest.fixture(autouse=True)
def _wandb_keeps_to_the_test(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    yield
    import wandb

    wandb.teardown()


@pytest.fixture
def run(gated_run, tmp_path):
    """A finished run of three steps, which only MLflow has seen."""
    shutil.copytree(gated_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "final"))
    return RunFolder(tmp_path / "run")


def wandb_records(file):
    """Reads W&B's transaction log, which is in LevelDB's format after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    place = 7
    pieces = b""
    while place + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces += data[place + 7 : place + 7 + length]
        place += 7 + length
        if -place % BLOCK < 7:
            place += -place % BLOCK
        if kind in (1, 4):  # It is a whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


def wandb_steps(run):
    """Returns each W&B run's steps, as (step, metrics), in the order in which it got them."""
    steps = defaultdict(list)
    for file in sorted(run.path.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        for record in wandb_records(file):
            if record.HasField("history"):
                row = {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }
                metrics = {name: value for name, value in row.items() if not name.startswith("_")}
                steps[file.stem].append((row["_step"], metrics))
    return list(steps.values())


def journal_steps(run):
    entries, _ = run.journal.read()
    return [(entry.step, entry.metrics) for entry in entries]


def assert_tensorboard_has_the_journal(reader, run):
    reader.Reload()
    read = {tag: [(point.step, point.value) for point in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
    series = run.journal.series()
    expected = {name: [(step, float(np.float32(value))) for step, value in series[name].items()] for name in series}
    np.testing.assert_equal({tag: points for tag, points in read.items() if points}, expected)


@pytest.mark.slow
def test_both_get_the_journals_values_from_a_run_and_from_its_resume(train, cli):
    run = train(*BOTH, "checkpointing.enabled=true", "logger.wandb.project=mine", "logger.wandb.tags=[a]")
    reader = EventAccumulator(str(run.path / "tensorboard"))
    assert_tensorboard_has_the_journal(reader, run)
    np.testing.assert_equal(wandb_steps(run), [journal_steps(run)])

    train("grpo.max_num_steps=4", resume=run)
    assert [step for step, _ in journal_steps(run)] == [1, 2, 3, 4]
    assert_tensorboard_has_the_journal(reader, run)
    assert_tensorboard_has_the_journal(EventAccumulator(str(run.path / "tensorboard")), run)
    assert cli("deliver", run.path).status == 0
    np.testing.assert_equal(wandb_steps(run), [journal_steps(run)])
    files = list(run.path.glob("wandb/offline-run-*/*.wandb"))
    described = next(record.run for record in wandb_records(files[0]) if record.HasField("run"))
    assert (len(files), described.project, described.tags) == (2, "mine", ["a"])
    assert described.display_name == run.manifest.run_name and "grpo" in {item.key for item in described.config.update}


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["undone", "died", "late validation"])
def test_a_new_wandb_run_gets_the_whole_journal_if_the_old_one_cannot_go_on(run, cause):
    first = WandbSink(run, Wandb(mode="offline"))
    first.send("running")
    before = journal_steps(run)
    if cause == "late validation":
        run.journal.add_to_last({"validation/accuracy": 0.25})
        second = first
    else:
        first.send("interrupted")
        if cause == "died":
            (run.path / "wandb.json").unlink()
        else:
            run.journal.forget_after(1)
        second = WandbSink(run, Wandb(mode="offline"))
    run.journal.append(len(journal_steps(run)) + 1, {"train/reward": math.nan, "a.b/数学 c": math.inf})
    second.send("finished")
    np.testing.assert_equal(wandb_steps(run), [before, journal_steps(run)])


def test_tensorboard_forgets_undone_steps_and_gets_a_late_validation_once(run, tmp_path):
    settings = TensorBoard(log_dir=str(tmp_path / "board"))
    TensorBoardSink(run, settings).send("running")
    reader = EventAccumulator(str(tmp_path / "board" / "run"))
    assert_tensorboard_has_the_journal(reader, run)

    run.journal.forget_after(1)
    sink = TensorBoardSink(run, settings)
    sink.send("running")
    run.journal.add_to_last({"validation/accuracy": 0.25})
    sink.send("running")
    run.journal.append(2, {"train/reward": math.nan, "a.b/数学 c": math.inf})
    sink.send("finished")
    assert_tensorboard_has_the_journal(reader, run)
    assert_tensorboard_has_the_journal(EventAccumulator(str(tmp_path / "board" / "run")), run)


def test_a_sink_that_hangs_or_fails_holds_up_no_other_and_catches_up(run, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("tasks.tracking.feeder.warn", warnings.append)
    release = threading.Event()
    hanging = TensorBoardSink(run, TensorBoard())
    monkeypatch.setattr(hanging, "send", lambda status: release.wait())
    (tmp_path / "board").write_text("A file is in the folder's place.")
    feeders = [Feeder(hanging), Feeder(TensorBoardSink(run, TensorBoard(log_dir=str(tmp_path / "board"))))]
    for feeder in feeders:
        feeder.thread.start()
    until(lambda: feeders[1].problem)
    (tmp_path / "board").unlink()
    for feeder in feeders:
        feeder.end("finished")
    feeders[1].thread.join()
    assert feeders[0].thread.is_alive() and feeders[1].problem is None
    release.set()
    assert len(warnings) == 1 and "TensorBoard's file cannot be written" in warnings[0]
    assert_tensorboard_has_the_journal(EventAccumulator(str(tmp_path / "board" / "run")), run)


def test_check_names_the_extra_that_is_missing_and_the_keys_that_are_off(cli, monkeypatch):
    monkeypatch.setattr("tasks.tracking.extras.find_spec", lambda package: None)
    warnings = cli("check", "smoke", "logger.wandb_enabled=true", "--offline", "--json").json["warnings"]
    assert any("winnow-rl[wandb]" in warning for warning in warnings)
    assert "logger.wandb has no effect unless `wandb_enabled` is true." in smoke("logger.wandb.name=x").warnings()
    assert not list(Logger().warnings())


def test_a_later_delivery_fills_in_the_variables_of_the_destination(run, monkeypatch):
    destinations = []
    monkeypatch.setattr(WandbSink, "send", lambda sink, status: destinations.append(sink._destination))
    monkeypatch.setenv("TEAM", "blue")
    run.write_recipe(smoke(*BOTH, "logger.wandb.entity=${oc.env:TEAM}"))
    assert "blue" not in run.recipe_file.read_text()
    assert send_to_extras(run) == []
    monkeypatch.delenv("TEAM")
    assert send_to_extras(run) == ["W&B got nothing, because logger.wandb needs the variable TEAM."]
    assert destinations == [["offline", "blue", "winnow"]]


def test_users_code_does_not_get_the_key_to_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789" * 4)
    assert tracking_credentials() & {"WANDB_API_KEY", "WANDB_MODE"} == {"WANDB_API_KEY"}
