"""Stands in for a node, because no container can run in a test. A pod's command runs as a process.

Like a real kubelet, it gives a deleted pod SIGTERM and its grace period, and only then reports the pod as ended.
"""

import base64
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rl_core.system.machine import NO_TELEMETRY

# A pod gets these from its image, and nothing else from the test's environment.
_IMAGE = NO_TELEMETRY | {
    "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    **{name: os.environ[name] for name in ("PYTHONPATH", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")},
}


class Kubelet:
    def __init__(self, api, folder):
        self.api, self.folder = api, folder
        self.is_full = False
        self._started = set()
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=self._admit_pods)]
        self._threads[0].start()

    def pods_of(self, flow_run):
        return self.api.get("/pods", params={"labelSelector": f"prefect.io/flow-run-id={flow_run}"}).json()["items"]

    def delete(self, pod):
        self.api.delete(f"/pods/{pod['metadata']['name']}").raise_for_status()

    def close(self):
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def _admit_pods(self):
        while not self._closed.wait(1):
            for pod in self.api.get("/pods").json()["items"]:
                name = pod["metadata"]["name"]
                if name not in self._started and not self.is_full:
                    self._started.add(name)
                    self._threads.append(threading.Thread(target=self._run, args=[name, pod["spec"]]))
                    self._threads[-1].start()

    def _run(self, name, spec):
        (container,) = spec["containers"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
        self.api.post(f"/pods/{name}/binding", json=binding).raise_for_status()
        with (self.folder / f"{name}.log").open("w") as log:
            environment = self._environment(container)
            first = psutil.Popen(
                container["args"], env=environment, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT
            )
        self._report(name, "Running")
        family, killed_at = {first}, None
        while first.poll() is None and time.monotonic() < (killed_at or float("inf")) and not self._closed.wait(0.5):
            with suppress(psutil.Error):
                family.update(first.children(recursive=True))
            if not killed_at and "deletionTimestamp" in self.api.get(f"/pods/{name}").json()["metadata"]:
                killed_at = time.monotonic() + spec["terminationGracePeriodSeconds"]
                first.terminate()
        for process in family:  # A container ends with its first process.
            with suppress(psutil.Error):
                process.kill()
        self._report(name, "Failed" if first.wait() else "Succeeded")
        if killed_at:
            self.api.delete(f"/pods/{name}", params={"gracePeriodSeconds": 0})

    def _environment(self, container):
        environment = _IMAGE | {"HOME": str(self.folder)}
        for source in container.get("envFrom", []):
            secret = self.api.get(f"/secrets/{source['secretRef']['name']}").json()
            environment |= {key: base64.b64decode(value).decode() for key, value in secret.get("data", {}).items()}
        for variable in container["env"]:
            is_pod_ip = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath") == "status.podIP"
            environment[variable["name"]] = "127.0.0.2" if is_pod_ip else variable.get("value", "")
        return environment

    def _report(self, name, phase):
        headers = {"Content-Type": "application/merge-patch+json"}
        self.api.patch(f"/pods/{name}/status", json={"status": {"phase": phase}}, headers=headers).raise_for_status()
