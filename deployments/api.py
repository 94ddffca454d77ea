"""Trains from a script or a notebook. See docs/python.md."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from rl_core import BadInput, open_run
from rl_core.cluster.network import bypass_proxies_on_loopback
from rl_core.config.references import conceal
from rl_core.config.yaml_text import as_override
from rl_core.envs.workers.pickled import pickle_function
from rl_core.system.machine import home, turn_telemetry_off

if TYPE_CHECKING:
    from rl_core.analysis.opened import OpenedRun
    from rl_core.config.data import Data

_ENVIRONMENT = "python"


def train(
    recipe: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    reward: Callable[..., Any] | None = None,
    resume: "str | os.PathLike[str] | OpenedRun | None" = None,
    step: int | str | None = None,
) -> "OpenedRun":
    """Trains as `winnow train` does, and returns the run as `rl_core.open_run` does.

    Args:
        recipe: A YAML file or a bundled name. A resumed run that is given none uses its stored recipe.
        overrides: Values by their dotted keys, or texts such as `grpo.seed=1`. A `function` key may hold a function.
        reward: A function that scores every dataset, in the place of the recipe's environments.
        resume: A run to continue from its latest checkpoint.
        step: Start a new run from the resumed run's checkpoint of this step, or of its `best`.

    Raises:
        BadInput: The recipe, the data or the reward cannot be used.
        RunFailed: The run began, and could not go on.
    """
    turn_telemetry_off()
    bypass_proxies_on_loopback()
    from deployments.prefect_server import prefect_api
    from flows.grpo import grpo
    from rl_core.run.lineage.stages import find_stages
    from rl_core.run.resume import branch_step_of, recipe_for
    from rl_core.store.folder import find_run

    name = None if recipe is None else os.fspath(recipe)
    resumed = None if resume is None else find_run(str(getattr(resume, "path", resume)))
    changes = conceal(_as_texts(overrides))
    resume_path = str(resumed.path) if resumed else None
    if branch_step_of(resumed, step) is None and find_stages(name, changes, resume_path):
        if reward is not None:
            raise BadInput("`reward` cannot say which stage it is for. Set stages.STAGE.env.NAME.function instead.")
    else:
        data = recipe_for(name, changes, resumed).data  # This refuses a bad recipe before Prefect starts.
        changes += _scored_by(reward, data) if reward else []
    api = prefect_api(meanwhile=lambda: import_module("rl_core.run.starting"))
    # The address of a temporary Prefect server must not stay in the caller's environment.
    with patch.dict(os.environ), api, _only_winnows_messages():
        return open_run(grpo(name, changes, resume_path, step=step))


def _scored_by(reward: Callable[..., Any], data: "Data") -> list[str]:
    """Returns the overrides that give every dataset this reward."""
    changes = []
    for split, datasets in (("train", data.train), ("validation", data.validation)):
        changes += [f"data.{split}.{number}.env_name={_ENVIRONMENT}" for number in range(len(datasets))]
    return changes + _as_texts({f"env.{_ENVIRONMENT}.function": reward})


def _as_texts(overrides: Mapping[str, Any] | Sequence[str]) -> list[str]:
    if isinstance(overrides, Mapping):
        return [as_override(key, _as_setting(key, value)) for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _as_setting(key: str, value: Any) -> Any:
    """Replaces the functions and the paths in a value with the text by which a recipe names them."""
    if isinstance(value, Mapping):
        return {name: _as_setting(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_setting(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return pickle_function(value, home() / "functions")
    if not isinstance(value, str | int | float | None):
        raise BadInput(f"override {key}: a recipe cannot hold a {type(value).__name__}. Data must be in a file.")
    return value


@contextmanager
def _only_winnows_messages() -> Iterator[None]:
    """Keeps Prefect's line for each finished task off the console."""
    from prefect.logging.handlers import PrefectConsoleHandler

    from tasks.runtime.messages import MARK

    def is_for_user(record: logging.LogRecord) -> bool:
        return hasattr(record, MARK) or not record.name.startswith(("prefect", "tasks."))

    with ExitStack() as stack:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, PrefectConsoleHandler):
                handler.addFilter(is_for_user)
                stack.callback(handler.removeFilter, is_for_user)
        yield
