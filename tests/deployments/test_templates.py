"""The job templates, rendered by the workers' own code. Nothing is launched."""

import asyncio
import uuid

import pytest
from prefect.client.schemas import FlowRun

from deployments.work_pools import template

pytestmark = pytest.mark.deployed

SITE = {"home": "/shared/winnow", "image": "winnow:1", "volume_claim": "winnow-home"}


def render(configuration, kind, **variables):
    values = {"env": {"WINNOW_HOME": SITE["home"]}, **variables}
    job = asyncio.run(configuration.from_template_and_values(template(kind, SITE), values))
    job.prepare_for_flow_run(FlowRun(flow_id=uuid.uuid4(), name="test-run"))
    return job


@pytest.mark.parametrize(("variables", "gpus"), [({}, 1), ({"gpus": 8}, 8)])
def test_a_kubernetes_job_requests_its_gpus_shared_memory_and_the_run_folder(prefect_server, variables, gpus):
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    pod = render(KubernetesWorkerJobConfiguration, "kubernetes", **variables).job_manifest["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (container["resources"]["limits"], container["image"]) == ({"nvidia.com/gpu": gpus}, "winnow:1")
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/shared/winnow", "/dev/shm"]
    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "winnow-home"}
    assert pod["volumes"][1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "64Gi"}
    assert {"name": "WINNOW_HOME", "value": "/shared/winnow"} in container["env"]
    assert {"name": "HF_HUB_CACHE", "value": "/shared/winnow/hub"} in container["env"]
    assert container["args"] == ["python", "-P", "-m", "deployments.pod"] and "{{" not in str(pod)


def test_a_docker_container_does_too(prefect_server):
    from docker.types import HostConfig
    from prefect_docker.worker import DockerWorkerJobConfiguration

    job = render(DockerWorkerJobConfiguration, "docker", gpus=4)
    host = HostConfig("1.43", **job.container_create_kwargs)
    assert [(r["Count"], r["Capabilities"]) for r in host["DeviceRequests"]] == [(4, [["gpu"]])]
    assert (host["ShmSize"], job.volumes) == (64 * 2**30, ["/shared/winnow:/shared/winnow"])
    assert (job.image, job.env["WINNOW_HOME"]) == ("winnow:1", "/shared/winnow")
    assert job.env["HF_HUB_CACHE"] == "/shared/winnow/hub"
