"""PostgreSQL, Prefect, MLflow and the control plane of Kubernetes, on loopback."""

import json
import os
import secrets
import shutil
import ssl
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx

from rl_core.cluster.children import Child, answers, free_port
from rl_core.system.machine import python_module

PROGRAMS = Path(f"/var/tmp/winnow-cluster-{os.getuid()}/bin")  # The Makefile installs them there.
# PostgreSQL refuses to run as root, and Slurm would change the machine's cgroups.
UNPRIVILEGED = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.getuid() == 0 else []


@contextmanager
def unprivileged_folder():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if UNPRIVILEGED:
            shutil.chown(folder, "nobody")
        yield Path(folder)


def start_postgres(monitor, folder):
    """Returns `USER@HOST:PORT`. The server has the databases `prefect` and `mlflow`."""
    port, data = free_port(), folder / "data"
    run = partial(subprocess.run, cwd=folder, check=True, capture_output=True, text=True)
    run([*UNPRIVILEGED, PROGRAMS / "initdb", data, "--username=winnow", "--auth=trust", "--encoding=UTF8", "--no-sync"])
    postgres = [*UNPRIVILEGED, str(PROGRAMS / "postgres")]
    run([*postgres, "--single", "-D", data, "postgres"], input="create database prefect\ncreate database mlflow\n")
    settings = ["--listen_addresses=127.0.0.1", f"--port={port}", "--unix_socket_directories=", "--fsync=off"]
    monitor.add(Child("PostgreSQL", [*postgres, "-D", str(data), *settings], folder / "postgres.log", cwd=folder))
    probe = [PROGRAMS / "pg_isready", "--quiet", "--host=127.0.0.1", f"--port={port}"]
    monitor.wait_for(lambda: subprocess.run(probe).returncode == 0, 120, "PostgreSQL")
    return f"winnow@127.0.0.1:{port}"


def start_prefect_and_mlflow(monitor, folder, database):
    """Returns the addresses of Prefect's API and of MLflow."""
    prefect_port, mlflow_port = free_port(), free_port()
    api, mlflow = f"http://127.0.0.1:{prefect_port}/api", f"http://127.0.0.1:{mlflow_port}"
    command = [*python_module("uvicorn"), "--factory", "prefect.server.api.server:create_app", "--log-level=warning"]
    environment = {
        "PREFECT_HOME": str(folder / "prefect"),
        "PREFECT_API_URL": api,
        "PREFECT_UI_ENABLED": "0",
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"postgresql+asyncpg://{database}/prefect",
    }
    monitor.add(Child("Prefect", [*command, f"--port={prefect_port}"], folder / "prefect.log", environment))
    command = [*python_module("mlflow"), "server", "--host=127.0.0.1", f"--port={mlflow_port}", "--workers=1"]
    command += [
        f"--backend-store-uri=postgresql+psycopg2://{database}/mlflow",
        f"--artifacts-destination={folder}/files",
    ]
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    monitor.add(Child("MLflow", command, folder / "mlflow.log", environment, cwd=folder))
    for url in (api, mlflow):
        monitor.wait_for(partial(answers, f"{url}/health"), 300, url)
    return api, mlflow


def start_kubernetes(monitor, folder):
    """Returns a client for the default namespace, and writes `folder/kubeconfig`."""
    key, certificate, token = folder / "server.key", folder / "server.crt", secrets.token_hex(16)
    openssl = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run(
        [*openssl, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    port, etcd, peers = free_port(), f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    server = f"https://127.0.0.1:{port}"
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "local", "cluster": {"server": server, "certificate-authority": str(certificate)}}],
        "users": [{"name": "local", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local", "namespace": "default"}}],
        "current-context": "local",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    def start(program, **flags):
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        monitor.add(Child(program, [str(PROGRAMS / program), *arguments], folder / f"{program}.log", cwd=folder))

    client = httpx.Client(
        base_url=f"{server}/api/v1/namespaces/default",
        headers={"Authorization": f"Bearer {token}"},
        verify=ssl.create_default_context(cafile=certificate),
        timeout=60,
    )

    def has(path):
        with suppress(httpx.TransportError):
            return client.get(path).is_success

    start("etcd", unsafe_no_fsync="true", listen_client_urls=etcd, advertise_client_urls=etcd, listen_peer_urls=peers)
    start(
        "kube-apiserver",
        etcd_servers=etcd,
        bind_address="127.0.0.1",
        advertise_address="127.0.0.1",
        endpoint_reconciler_type="none",
        secure_port=port,
        tls_cert_file=certificate,
        tls_private_key_file=key,
        token_auth_file="tokens.csv",
        authorization_mode="RBAC",
        service_account_key_file=key,
        service_account_signing_key_file=key,
        service_account_issuer=server,
    )
    monitor.wait_for(partial(has, f"{server}/readyz"), 300, "the API server")
    controllers = "job,serviceaccount,garbagecollector"
    start(
        "kube-controller-manager", kubeconfig="kubeconfig", secure_port=0, leader_elect="false", controllers=controllers
    )
    monitor.wait_for(partial(has, "/serviceaccounts/default"), 300, "the controllers")
    return client
