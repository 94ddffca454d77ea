"""Runs that another release wrote, with other gates than today's."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from rl_core.reports.summary import gate_rows
from rl_core.samples.gates import GATE_NAMES
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import gate_settings
from tests.running import rows


@pytest.fixture(scope="module")
def run(gated_run, tmp_path_factory):
    """No step has `seq_logprob_error`. Steps 1 and 2 have `retired` where step 3 has `overlong`."""
    run = RunFolder(shutil.copytree(gated_run.path, tmp_path_factory.mktemp("other") / "run"))
    run.journal.path.unlink()
    for entry, file in zip(gated_run.journal.history(), sorted(run.ledger.folder.iterdir()), strict=True):
        step = entry.pop("step")
        name = "retired" if step < 3 else "overlong"
        table = pq.read_table(file).drop_columns(["seq_logprob_error_value", "seq_logprob_error_fired"])
        gates = as_stored(gate_settings(table), name)
        table = table.rename_columns([column.replace("overlong", name) for column in table.column_names])
        pq.write_table(table.replace_schema_metadata({"gates": json.dumps(gates)}), file)
        run.journal.append(step, as_stored(entry, name))
    return run


def as_stored(values, name):
    return {key.replace("overlong", name): value for key, value in values.items() if "seq_logprob_error" not in key}


def truncated(run, *steps):
    return [row["id"] for step in steps for row in rows(run, step) if row["truncated"]]


def test_each_gate_is_counted_over_the_steps_that_recorded_it(cli, run):
    explained = {gate["name"]: gate["fired"] for gate in cli("explain", run.path, "--json").json["gates"]}
    summarised = {name: would_mask for name, _, _, would_mask, _ in gate_rows(run.journal.series())}
    assert explained.keys() == summarised.keys() == {*GATE_NAMES, "retired"} - {"seq_logprob_error"}
    for fired in (explained, summarised):
        assert fired["retired"] == len(truncated(run, 1, 2)) > 0
        assert fired["overlong"] == len(truncated(run, 3)) > 0


@pytest.mark.parametrize(("gate", "steps"), [("retired", [1, 2]), ("overlong", [3])])
def test_samples_are_found_by_any_gate_that_was_recorded(cli, run, gate, steps):
    samples = cli("explain", run.path, "--reason", gate, "--limit", 999, "--json").json["samples"]
    assert {sample["id"] for sample in samples} == set(truncated(run, *steps))


def test_a_gate_that_the_run_never_had_is_refused(cli, run):
    done = cli("explain", run.path, "--reason", "seq_logprob_error")
    assert done.status == 2 and "retired" in done.err


def test_the_report_compare_and_replay_read_the_run(cli, run, gated_run):
    assert cli("report", run.path).status == 0
    assert "Latest examples: retired" in run.report.read_text() and "seq_logprob_error" not in run.report.read_text()
    assert "train/gates/retired/fired" in cli("compare", run.path, gated_run.path).out
    assert "No sample changes" in cli("replay", run.path).out
