"""Creates and updates Prefect work pools from the job templates in `pools/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.exceptions import ObjectNotFound
from prefect.utilities.templating import find_placeholders

from deployments.process import ALLOCATOR
from rl_core.errors import BadInput

CPU_POOL = "winnow-cpu"
GPU_POOL = "winnow-gpu"
PER_DEPLOYMENT = ("image", "command", "secret", "cpu_request", "memory_request", "grace_period_seconds", "hub_cache")
"""On a pool that a team shares with Winnow, these variables are set by Winnow's deployment, and not by the pool."""
_OWN_POOLS = (CPU_POOL, GPU_POOL)
_SHARED = "x-winnow-shared"
_EXTENDED_WITH = "x-winnow-variables"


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

    An existing pool keeps every setting of its template, and gains what it lacks of `base`. A pool that a team made
    for its own work also gives that work no GPU, and none of Winnow's defaults in `PER_DEPLOYMENT`.
    """
    try:
        pool = client.read_work_pool(name)
    except ObjectNotFound:
        limit = 1 if kind == "docker" else None
        client.create_work_pool(WorkPoolCreate(name=name, type=kind, base_job_template=base, concurrency_limit=limit))
        return
    if pool.type != kind:
        raise BadInput(f"The work pool {name} is of the type {pool.type}, not {kind}. Give --pool-type, or delete it.")
    existing = pool.base_job_template
    is_shared = existing.get("variables", {}).get(_SHARED) or not ("gpus" in _variables(existing) or name in _OWN_POOLS)
    if is_shared:
        base["variables"][_SHARED] = True
        _variables(base)["gpus"]["default"] = 0
        for variable in PER_DEPLOYMENT:
            _variables(base).get(variable, {}).pop("default", None)
        if "secret" in _variables(base):  # A reference needs a name, but the Secret need not exist.
            _variables(base)["secret"]["default"] = "winnow-none"
        defaults = {variable: value for variable, value in defaults.items() if variable not in PER_DEPLOYMENT}
    if not _used_variables(base) <= _offered_variables(existing):
        existing = _extend(existing, base, name)
    client.update_work_pool(name, WorkPoolUpdate(base_job_template=_with_defaults(existing, defaults)))


def _extend(existing: dict[str, Any], base: dict[str, Any], pool: str) -> dict[str, Any]:
    """Adds what a template lacks of Winnow's. A variable that the team's own settings leave no use for is left out."""
    extended: dict[str, Any] = _merged(existing, base)
    unused = _variables(base).keys() - _variables(existing).keys() - _used_variables(extended) - {"env"}
    if needed := unused & {"gpus", "home", "volume_claim"}:
        raise BadInput(
            f"The template of the work pool {pool} has settings of its own where Winnow's {', '.join(sorted(needed))} "
            "would go. It is unchanged. Name a new pool."
        )
    for variable in unused:
        del _variables(extended)[variable]
    extended["variables"][_EXTENDED_WITH] = sorted(_used_variables(base))
    return extended


def _merged(theirs: Any, ours: Any) -> Any:
    """Returns `theirs` with what only `ours` has."""
    if theirs is None or theirs == "{{ env }}":  # The worker adds that variable to Winnow's `env` by itself.
        return ours
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs | {key: _merged(theirs.get(key), value) for key, value in ours.items()}
    if not (isinstance(theirs, list) and isinstance(ours, list)):
        return theirs
    merged = list(theirs)
    places = {_identity(item): place for place, item in enumerate(theirs)}
    for item in ours:
        place = places.get(_identity(item))
        if place is None:
            merged.append(item)
        else:
            merged[place] = _merged(theirs[place], item)
    return merged


def _identity(item: Any) -> str:
    """A pod has one mount at each path, and one container, volume or variable of each name."""
    return str(item.get("mountPath") or item.get("name") or item) if isinstance(item, dict) else str(item)


def _variables(job_template: dict[str, Any]) -> dict[str, Any]:
    variables: dict[str, Any] = job_template.get("variables", {}).get("properties", {})
    return variables


def _used_variables(job_template: dict[str, Any]) -> set[str]:
    return {placeholder.name for placeholder in find_placeholders(job_template.get("job_configuration", {}))}


def _offered_variables(job_template: dict[str, Any]) -> set[str]:
    """A template is offered each variable only once, so that what a team then removes from it stays removed."""
    return {*_variables(job_template), *job_template.get("variables", {}).get(_EXTENDED_WITH, ())}


def _with_defaults(base: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Sets the defaults of a template's variables. The hub's cache follows the home, unless a team has moved it."""
    variables = _variables(base)
    earlier_home = variables.get("home", {}).get("default")
    if variables.get("hub_cache", {}).get("default") == _hub_cache_in(earlier_home):
        defaults = {**defaults, "hub_cache": _hub_cache_in(defaults.get("home"))}
    for name, variable in variables.items():
        if defaults.get(name) is not None:
            variable["default"] = defaults[name]
    return base


def _hub_cache_in(home: str | None) -> str | None:
    return f"{home}/hub" if home else None


def engine_variables(client: SyncPrefectClient, pool: str, base: dict[str, Any]) -> dict[str, Any]:
    """Returns the job variables that an engine's deployment needs on this pool."""
    job_template = client.read_work_pool(pool).base_job_template
    if not job_template["variables"].get(_SHARED):
        return {}
    defaults = {name: _variables(base).get(name, {}).get("default") for name in PER_DEPLOYMENT}
    return {name: value for name, value in defaults.items() if value and name in _variables(job_template)}
