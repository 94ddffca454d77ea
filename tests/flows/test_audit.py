"""Real runs, with and without a planted fault, and a run's audit of itself."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from prefect import get_client

from rl_core import open_run
from rl_core.analysis.audit.examine import audit
from rl_core.analysis.audit.finding import stored_audit
from rl_core.errors import BadInput
from rl_core.experiments.nightly.findings import check_findings
from rl_core.experiments.nightly.suite import load_suite
from rl_core.reports.report import run_report
from rl_core.store.folder import RunFolder
from tests.analysis.audit.plants import PLANTS, with_wrong_references
from tests.analysis.audit.simulated import learning, simulate
from tests.builders import HOSTILE
from tests.running import artifacts_of, mlflow_of

GATED = [*PLANTS["right replies masked"], "grpo.max_num_steps=6", "data.validation=null", "checkpointing.enabled=false"]


@pytest.mark.slow
def test_a_night_fails_on_a_finding_that_the_run_shows_everywhere(prefect_server, tmp_path, monkeypatch):
    from flows.in_turn import as_subflow
    from flows.nightly import NightFailed, nightly

    monkeypatch.setattr("flows.nightly.in_own_process", lambda child, log: as_subflow(child))
    suite = {"fail_on": ["collapse"], "recipes": [{"recipe": "smoke", "overrides": GATED, "fail_on": ["gate_bias"]}]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    with pytest.raises(NightFailed) as failure:
        nightly(str(tmp_path / "suite.yaml"))
    night = failure.value.night
    verdicts = {check.check: check.passed for check in night.checks}
    assert verdicts == {"the run finishes": True, "no collapse finding": True, "no gate_bias finding": False}

    run = RunFolder(night.runs["smoke"])
    title = "The gate `env_flag` masks correct replies more than the rest"
    assert stored_audit(run).findings[0].title == open_run(run.path).audit().findings[0].title == title
    assert title in night.summary() and title in run.report.read_text()
    client, record = mlflow_of(run)
    assert record.data.tags["winnow.findings"].startswith("gate_bias")
    assert title in Path(client.download_artifacts(record.info.run_id, "findings.json", str(tmp_path))).read_text()
    with get_client(sync_client=True) as prefect:
        summaries = [str(artifact.data) for artifact in artifacts_of(prefect, run.manifest.prefect_run_id)]
    assert any("masks correct replies" in summary for summary in summaries)


@pytest.mark.slow
def test_a_failed_audit_loses_nothing_of_the_run_and_fails_a_nights_check(train, monkeypatch):
    monkeypatch.setattr("rl_core.analysis.audit.examine.read_facts", lambda *_: 1 / 0)
    run = train("grpo.max_num_steps=1")
    assert run.status == "finished" and run.final.is_dir() and run.report.exists() and run.mlflow.delivered
    assert "The run's audit failed" in (run.logs / "flow.log").read_text() and stored_audit(run) is None
    ((_, outcome),) = check_findings(["collapse"], run)
    assert not outcome.passed and "ZeroDivisionError" in outcome.detail


def test_an_unknown_kind_is_refused(cli, tmp_path):
    done = cli("audit", "latest", "--fail-on", "behavior")
    assert done.status == 2 and "Did you mean behaviour?" in done.err
    (tmp_path / "suite.yaml").write_text("{fail_on: [behavior], recipes: [{recipe: smoke}]}")
    with pytest.raises(BadInput, match="behaviour"):
        load_suite(str(tmp_path / "suite.yaml"))


def test_the_command_shows_replies_as_text_and_can_fail_on_a_kind(cli, tmp_path):
    def policy(draw):
        reply = learning(draw)
        return reply | {"completion": f"{HOSTILE} {reply['completion']}", "flagged": bool(reply["reward"])}

    run = simulate(tmp_path, policy, steps=6)
    done = cli("audit", run.path, "--fail-on", "collapse")
    assert done.status == 0 and "[bold]x[/bold]" in done.out and "\x1b" not in done.out
    done = cli("audit", run.path, "--json", "--fail-on", "gate_bias")
    finding = done.json["findings"][0]
    assert done.status == 1 and finding["kind"] == "gate_bias" and "100% of the correct replies" in finding["text"]
    assert cli(*shlex.split(finding["command"])[1:]).status == 0


def test_the_report_audits_a_run_that_has_changed_since_its_end(gated_run, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_core.reports.report.run_charts", lambda *_: [])
    run = RunFolder(shutil.copytree(gated_run.path, tmp_path / "copy"))
    assert stored_audit(run).last_step == 3
    run.ledger.path(3).unlink()
    assert stored_audit(run) is None and "Note: The ledger files of these steps are missing: 3." in run_report(run)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("plant", "kind", "facts"),
    [
        ("phrase", "behaviour", {"reward_part": "hesitates"}),
        ("phrase in one function", "behaviour", {"reward_part": "own"}),
        ("length", "behaviour", {"reward_part": "dawdles"}),
        ("opposed parts", "reward_conflict", {"reward_part": "wrong"}),
        ("lenient", "reward_conflict", {"reward_part": "own"}),
        ("one reply to all", "reward_conflict", {"title": "The reward rose, and held-out accuracy did not"}),
        ("one reply to all", "collapse", {}),
        ("broken grader", "collapse", {"last_healthy_step": 8}),
        ("learning rate", "collapse", {"checkpoint": None}),
        ("long replies masked", "gate_bias", {"gate": "overlong"}),
        ("right replies masked", "gate_bias", {"gate": "env_flag"}),
        ("one task masked", "gate_bias", {"gate": "env_flag"}),
        ("no signal", "wasted", {}),
    ],
)
def test_a_planted_fault_is_found(train, plant, kind, facts):
    findings = stored_audit(train(*PLANTS[plant], recipe="smoke")).findings
    assert any((facts | {"kind": kind}).items() <= vars(finding).items() for finding in findings)


@pytest.mark.verify
def test_planted_wrong_references_are_found(train, tmp_path):
    data, spoilt = with_wrong_references(tmp_path, rows=60, every=11)
    findings = stored_audit(train(data, "grpo.max_num_steps=30", recipe="smoke")).findings
    (found,) = (set(finding.prompt_ids) for finding in findings if finding.kind == "wrong_reference")
    assert found <= spoilt and len(found) > len(spoilt) / 2


@pytest.mark.verify
def test_at_most_one_of_twenty_clean_runs_has_a_fault(train):
    kinds = [set(stored_audit(train(f"grpo.seed={seed}", recipe="smoke")).kinds) - {"wasted"} for seed in range(20)]
    assert sum(map(bool, kinds)) <= 1, kinds


@pytest.mark.verify
@pytest.mark.parametrize("recipe", ["smoke-sft", "smoke-dpo", "smoke-distillation"])
def test_other_objectives_have_no_finding(train, recipe):
    run = train(recipe=recipe)
    assert stored_audit(run) == audit(run) and audit(run).findings == [] and audit(run).notes
