"""`winnow deploy` on a server that a team already uses."""

import asyncio
import re
import uuid
from pathlib import Path

import pytest
from prefect import get_client
from prefect.client.schemas import FlowRun
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.schedules import CronSchedule

from deployments.nightly_schedule import Nightly
from deployments.register import Site, register
from deployments.work_pools import GPU_POOL, ensure_pool, template
from rl_core import BadInput
from tasks.runtime.pools import register_engine

pytestmark = pytest.mark.deployed

SITE = {"home": Path("/shared"), "pool_type": "kubernetes", "image": "winnow:1", "volume_claim": "home"}


@pytest.fixture
def client(prefect_server):
    with get_client(sync_client=True) as client:
        yield client
        for deployment in client.read_deployments():
            client.delete_deployment(deployment.id)
        for pool in client.read_work_pools():
            client.delete_work_pool(pool.name)


def pod_of(job_template, variables):
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    job = asyncio.run(KubernetesWorkerJobConfiguration.from_template_and_values(job_template, variables))
    job.prepare_for_flow_run(FlowRun(flow_id=uuid.uuid4(), name="test"))
    return job.namespace, job.job_manifest["spec"]["template"]["spec"]


@pytest.mark.parametrize("kind", ["process", "docker", "kubernetes"])
def test_every_variable_of_a_template_is_used(kind):
    job_template = template(kind, {})
    used = set(re.findall(r"{{ (\w+) }}", str(job_template["job_configuration"])))
    assert used | {"env"} == job_template["variables"]["properties"].keys()


def test_a_teams_pool_keeps_its_settings_and_its_own_runs_get_no_gpu(client):
    from prefect_kubernetes.worker import KubernetesWorker

    theirs = KubernetesWorker.get_default_base_job_template()
    theirs["variables"]["properties"]["namespace"]["default"] = "research"
    theirs["variables"]["properties"]["image"]["default"] = "theirs:7"
    theirs["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]["imagePullSecrets"] = [{"name": "pull"}]
    mounts = [{"name": "own", "mountPath": path} for path in ("/dev/shm", "/data")]
    theirs["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] = mounts
    client.create_work_pool(WorkPoolCreate(name="team", type="kubernetes", base_job_template=theirs))
    for _ in range(2):
        register(Site(**SITE, engine_pools=["team"]))
    merged = client.read_work_pool("team").base_job_template

    (container,) = pod_of(merged, {})[1]["containers"]
    assert (container["image"], container["args"][0]) == ("theirs:7", "prefect")
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 0} and not container["resources"].get("requests")
    assert container["envFrom"][0]["secretRef"]["name"] != "winnow"
    assert "HF_HUB_CACHE" not in str(container["env"])
    namespace, pod = pod_of(merged, client.read_deployment_by_name("engine/team").job_variables | {"gpus": 8})
    (container,) = pod["containers"]
    assert (namespace, pod["imagePullSecrets"], container["image"]) == ("research", [{"name": "pull"}], "winnow:1")
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8} and container["args"][-1] == "deployments.pod"
    assert container["volumeMounts"] == [*mounts, {"name": "home", "mountPath": "/shared"}]
    assert container["envFrom"][0]["secretRef"]["name"] == "winnow"
    assert {"name": "HF_HUB_CACHE", "value": "/shared/hub"} in container["env"]


def test_a_pool_with_no_place_for_gpus_is_refused_and_unchanged(client):
    from prefect_docker.worker import DockerWorker

    theirs = DockerWorker.get_default_base_job_template()
    client.create_work_pool(WorkPoolCreate(name="team", type="docker", base_job_template=theirs))
    with pytest.raises(BadInput, match="has settings of its own where Winnow's gpus"):
        ensure_pool(client, "team", "docker", template("docker", {}), {})
    assert client.read_work_pool("team").base_job_template == theirs


def test_an_earlier_pool_gains_the_requests(client):
    earlier = template("kubernetes", {})
    (container,) = earlier["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]["containers"]
    del container["resources"]["requests"], earlier["variables"]["properties"]["command"]["default"]
    del earlier["variables"]["properties"]["cpu_request"], earlier["variables"]["properties"]["memory_request"]
    client.create_work_pool(WorkPoolCreate(name=GPU_POOL, type="kubernetes", base_job_template=earlier))
    register(Site(**SITE))
    (container,) = pod_of(client.read_work_pool(GPU_POOL).base_job_template, {})[1]["containers"]
    assert container["resources"]["requests"]["memory"] == "64Gi" and container["args"][-1] == "deployments.pod"


def test_an_earlier_pool_gains_a_hub_cache_which_follows_the_home_until_a_team_moves_it(client):
    def cache_after_deploying(home):
        register(Site(**SITE | {"home": Path(home)}))
        (container,) = pod_of(client.read_work_pool(GPU_POOL).base_job_template, {})[1]["containers"]
        return next(variable["value"] for variable in container["env"] if variable["name"] == "HF_HUB_CACHE")

    earlier = template("kubernetes", {"home": "/shared"})
    del earlier["job_configuration"]["env"]["HF_HUB_CACHE"], earlier["variables"]["properties"]["hub_cache"]
    client.create_work_pool(WorkPoolCreate(name=GPU_POOL, type="kubernetes", base_job_template=earlier))
    assert [cache_after_deploying(home) for home in ("/shared", "/moved")] == ["/shared/hub", "/moved/hub"]
    edited = client.read_work_pool(GPU_POOL).base_job_template
    edited["variables"]["properties"]["hub_cache"]["default"] = "/models"
    client.update_work_pool(GPU_POOL, WorkPoolUpdate(base_job_template=edited))
    assert cache_after_deploying("/shared") == "/models"


def test_deploying_again_keeps_job_variables_and_a_pause(client):
    register(Site(**SITE, project="/old"))
    training, nightly = (client.read_deployment_by_name(name) for name in ("grpo/gpu", "nightly/cpu"))
    by_hand = {"gpus": 4, "env": training.job_variables["env"] | {"NCCL_DEBUG": "INFO"}}
    client.update_deployment(training.id, DeploymentUpdate(job_variables=by_hand, paused=True))
    client.update_deployment_schedule(nightly.id, nightly.schedules[0].id, active=False)
    register(Site(**SITE))
    training, nightly = (client.read_deployment_by_name(name) for name in ("grpo/gpu", "nightly/cpu"))
    assert training.job_variables == {"gpus": 4, "env": {"WINNOW_HOME": "/shared", "NCCL_DEBUG": "INFO"}}
    assert training.paused and [schedule.active for schedule in nightly.schedules] == [False]


def schedules_of(client, name):
    return {(each.schedule.cron, each.active) for each in client.read_deployment_by_name(name).schedules}


def test_deploying_again_keeps_schedules_parameters_limits_queues_and_tags(client, cli):
    container = "--pool-type=kubernetes", "--image=winnow:1", "--volume-claim=home"
    assert cli("deploy", *container, "--suite=gpu", "--cron=0 3 29 2 *").status == 0
    names = ["eval/cpu", "nightly/gpu", f"engine/{GPU_POOL}"]
    register_engine(client, GPU_POOL, {})
    for earlier in map(client.read_deployment_by_name, names):
        changes = {"parameters": earlier.parameters | {"overrides": ["grpo.seed=1"]}, "tags": ["ours", "winnow"]}
        changes |= {"concurrency_limit": 2, "work_pool_name": earlier.work_pool_name, "work_queue_name": "urgent"}
        client.update_deployment(earlier.id, DeploymentUpdate(**changes))
        client.create_deployment_schedules(earlier.id, [(CronSchedule(cron="0 4 29 2 *"), True)])

    assert cli("deploy", *container).status == 0
    register_engine(client, GPU_POOL, {"gpus": 2})
    for kept in map(client.read_deployment_by_name, names):
        assert kept.parameters["overrides"] == ["grpo.seed=1"] and kept.global_concurrency_limit.limit == 2
        assert (sorted(kept.tags), kept.work_queue_name) == (["ours", "winnow"], "urgent")
    assert schedules_of(client, "eval/cpu") == {("0 4 29 2 *", True)} and not schedules_of(client, "nightly/cpu")
    assert schedules_of(client, "nightly/gpu") == {("0 3 29 2 *", True), ("0 4 29 2 *", True)}

    register(Site(**SITE, nightly=Nightly(suite="mine.yaml")))
    assert schedules_of(client, "nightly/cpu") == {("0 3 29 2 *", True)}
    assert schedules_of(client, "nightly/gpu") == {("0 4 29 2 *", True)}
    assert client.read_deployment_by_name("nightly/cpu").parameters == {"suite": "mine.yaml", "deployment": "grpo/cpu"}
