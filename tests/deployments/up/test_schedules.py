"""A nightly's schedule and notifications. These tests register the deployments again."""

import json
import os
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.states import Crashed, Late, Scheduled

from deployments import automations
from deployments.prefect_server import PrefectApi, using_api
from tests.deployments.up.runs import runs_of
from tests.running import SHORT, until
from tests.serving import serving

pytestmark = pytest.mark.deployed


@pytest.mark.verify
def test_a_schedule_really_starts_a_nightly(up):
    suite = {"recipes": [{"recipe": "smoke", "overrides": SHORT, "checks": ['min(data["train/reward"]) > 2']}]}
    (up.project / "suite.yaml").write_text(json.dumps(suite))
    assert up.winnow("deploy", "--project", up.project, "--suite", "suite.yaml", "--cron", "* * * * *").status == 0
    try:
        started = until(lambda: [r for r in runs_of(up, "nightly/cpu") if r.auto_scheduled and r.start_time], 240, 1)
    finally:
        deployment = up.client.read_deployment_by_name("nightly/cpu")
        (schedule,) = deployment.schedules
        up.client.delete_deployment_schedule(deployment.id, schedule.id)
    assert "failed 1 of 2 checks" in up.ending(started[0].id).message


@pytest.mark.verify
def test_the_server_notifies_of_a_nightly_that_crashes_or_never_starts(up, monkeypatch):
    def notified(state, subject):
        """Three runs, because on SQLite a busy server may drop an event. None is due, so no worker takes one."""
        runs = [
            up.client.create_flow_run_from_deployment(nightly, state=Scheduled(scheduled_time=far)) for _ in range(3)
        ]
        for run in runs:
            up.client.set_flow_run_state(run.id, state, force=True)
        until(lambda: f"Winnow's nightly {subject}" in heard, 120)
        for run in runs:
            up.client.delete_flow_run(run.id)

    heard, far = [], datetime.now(UTC) + timedelta(days=30)
    with (
        serving(lambda method, path, body: (200, heard.append(body["subject"]))) as url,
        mock.patch.dict(os.environ),
        using_api(PrefectApi(up.api, up.password)),
    ):
        CustomWebhookNotificationBlock(name="team", url=url, json_data={"subject": "{{subject}}"}).save("team")
        for _ in range(2):
            assert up.winnow("deploy", "--cron", "0 0 29 2 *", "--notify", "custom-webhook/team").status == 0
        assert len(up.client.read_automations()) == 3
        nightly = up.client.read_deployment_by_name("nightly/cpu").id
        notified(Crashed(), "failed or crashed")
        monkeypatch.setattr(automations, "LATENESS", timedelta(seconds=10))
        automations.notify_of_bad_nights(up.client, nightly, automations.find_block(up.client, "custom-webhook/team"))
        notified(Late(scheduled_time=far), "has not started")
