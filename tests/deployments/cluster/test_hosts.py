"""Runs on three hosts, each of which is a network namespace with an address of its own."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from rl_core import RunFailed
from rl_core.cluster.children import Child, ProcessMonitor
from rl_core.cluster.jobs import Job, Jobs
from rl_core.config.cluster import Cluster
from rl_core.model.tiny import tiny_model
from rl_core.store.folder import RunFolder
from tests.generator.vllm.real_vllm import ON_CPU
from tests.model.folders import edit_json, edit_weights
from tests.running import SHORT, WINNOW, rows

pytestmark = [pytest.mark.cluster, pytest.mark.verify]

ON_FIRST_HOST = ["sh", str(Path(__file__).with_name("hosts.sh"))]
CLUSTER = "cluster={num_nodes: 3, address: 192.0.2.1, launcher: [nsenter, '--net=/run/netns/node-{node}']}"
ADDRESSES = {"trainer-0": "192.0.2.1", "trainer-1": "192.0.2.2", "vllm-0": "192.0.2.3"}
SET_FOR_ONE_HOST = ("GLOO_SOCKET_IFNAME", "VLLM_HOST_IP", "PREFECT_API_URL", "PREFECT_API_AUTH_STRING", "PREFECT_HOME")


@pytest.mark.vllm
def test_two_trainer_nodes_and_a_server_train_and_sync_past_a_dead_proxy(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")  # Patches need a checkpoint in the run's precision.
    edit_weights(model, lambda tensors: tensors.update({name: each.bfloat16() for name, each in tensors.items()}))
    edit_json(model / "config.json", dtype="bfloat16")
    settings = [*SHORT, *ON_CPU, CLUSTER, "policy.generation.colocated.enabled=false"]
    settings += ["grpo.max_num_steps=3", f"policy.model_name={model}", "policy.precision=bfloat16"]
    environment = {"WINNOW_HOME": str(tmp_path), "HOME": str(tmp_path), "http_proxy": "http://192.0.2.2:3128"}
    command = [*ON_FIRST_HOST, WINNOW, "train", "smoke", *settings]
    log = tmp_path / "winnow.log"

    def addresses():
        return {
            file.stem: file.read_text().partition(":")[0] for file in tmp_path.glob("runs/*/exchange/[!.]*.address")
        }

    with closing(ProcessMonitor()) as monitor:
        winnow = monitor.add(Child("winnow", command, log, environment, withheld=SET_FOR_ONE_HOST))
        monitor.wait_for(lambda: len(addresses()) == len(ADDRESSES), 1200, "the engines to start")
        assert addresses() == ADDRESSES
        assert winnow.process.wait(1800) == 0, log.read_text()

    (run,) = map(RunFolder, tmp_path.glob("runs/*"))
    assert run.manifest.choices["weight_transport"] == "patches" and run.manifest.fallbacks == {}
    series = run.journal.series()
    assert [{row["weight_version"] for row in rows(run, step)} for step in (1, 2, 3)] == [{0}, {1}, {2}]
    assert min(series["train/grad_norm"].values()) > 0
    assert max(series["train/token_mult_prob_error"].values()) < 1.05


def test_a_job_on_another_host_refuses_the_flows_loopback_address(tmp_path):
    cluster = Cluster(num_nodes=2, address="localhost", launcher=ON_FIRST_HOST)
    with closing(ProcessMonitor()) as monitor, pytest.raises(RunFailed, match=r"another host.*Set cluster\.address"):
        jobs = Jobs(tmp_path / "exchange", tmp_path, cluster, monitor)
        jobs.start(Job(name="vllm-0", role="generator", node=1, gpus=(), command=["sleep", "600"]))
        jobs.address("vllm-0")
