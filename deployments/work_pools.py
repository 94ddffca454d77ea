"""Creates and updates Prefect work pools from the job templates in `pools/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.exceptions import ObjectNotFound

from deployments.process import ALLOCATOR
from rl_core.errors import BadInput

CPU_POOL = "winnow-cpu"
GPU_POOL = "winnow-gpu"


def template(kind: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Loads the job template for a type of pool, and sets the defaults of its variables."""
    text = (Path(__file__).parent / "pools" / f"{kind}.yaml").read_text()
    return _with_defaults(yaml.safe_load(text), defaults)


def cpu_template() -> dict[str, Any]:
    """Returns the CPU pool's job template.

    The pool's runs see no GPU, so they cannot take one that a run on the GPU pool has claimed.
    """
    process = template("process", {"gpus": 0})
    process["job_configuration"]["env"] |= {"CUDA_VISIBLE_DEVICES": "", "GLIBC_TUNABLES": ALLOCATOR}
    return process


def ensure_pool(
    client: SyncPrefectClient, name: str, kind: str, base: dict[str, Any], defaults: Mapping[str, Any]
) -> None:
    """Creates a work pool with the job template `base`, or updates the pool if it exists.

    An existing pool keeps its template, which a team may have edited, and takes only the new defaults.
    A template without the variable `gpus` is not Winnow's, and is replaced.
    """
    try:
        pool = client.read_work_pool(name)
    except ObjectNotFound:
        limit = 1 if kind == "docker" else None
        client.create_work_pool(WorkPoolCreate(name=name, type=kind, base_job_template=base, concurrency_limit=limit))
        return
    if pool.type != kind:
        raise BadInput(f"The work pool {name} is of the type {pool.type}, not {kind}. Give --pool-type, or delete it.")
    variables = pool.base_job_template.get("variables", {}).get("properties", {})
    is_winnow_template = "gpus" in variables
    updated = _with_defaults(pool.base_job_template, defaults) if is_winnow_template else base
    client.update_work_pool(name, WorkPoolUpdate(base_job_template=updated))


def _with_defaults(base: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    for name, variable in base["variables"]["properties"].items():
        if defaults.get(name) is not None:
            variable["default"] = defaults[name]
    return base
