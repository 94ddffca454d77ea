"""`winnow up`, started twice on one home."""

import pytest

from deployments.register import DEFINITION
from tests.deployments.stack import winnow_up
from tests.deployments.up.runs import runs_of

pytestmark = pytest.mark.deployed


@pytest.mark.verify
def test_prefect_deploy_registers_the_same_and_a_second_start_keeps_the_history(tmp_path):
    def registered(up):
        fields = {"entrypoint", "work_pool_name", "tags", "parameters"}
        found = up.client.read_deployments()
        return {
            d.id: (
                d.model_dump(include=fields),
                d.job_variables["env"]["WINNOW_HOME"],
                d.parameter_openapi_schema["properties"],
                len(d.schedules),
            )
            for d in found
        }

    with winnow_up(tmp_path / "home", tmp_path) as up:
        ours = registered(up)
        password = up.password
        assert up.winnow("up").status == 2
        assert (done := up.prefect("deploy", "--all", "--prefect-file", DEFINITION)).status == 0, done.out + done.err
        assert registered(up) == ours and len(ours) == 11
        assert (
            state := up.ending(up.start("grpo/cpu", recipe="absent"))
        ).is_failed() and "absent is not a file" in state.message
    with winnow_up(tmp_path / "home", tmp_path) as up:
        assert registered(up) == ours and len(runs_of(up, "grpo/cpu")) > 0 and up.password == password
