"""Chooses the trackers that a run has beside MLflow. Each needs an extra of the same name as its package."""

from collections.abc import Iterator
from importlib.util import find_spec

from rl_core.config.loading import load_recipe
from rl_core.config.operation.logger import Logger
from rl_core.config.references import REFERENCE
from rl_core.store.folder import RunFolder
from tasks.tracking.sink import Sink
from tasks.tracking.tensorboard_sink import TensorBoardSink
from tasks.tracking.wandb_sink import WandbSink


def extra_sinks(folder: RunFolder, settings: Logger) -> Iterator[Sink]:
    """Yields the trackers that are turned on and installed."""
    if settings.wandb_enabled and find_spec("wandb"):
        yield WandbSink(folder, settings.wandb)
    if settings.tensorboard_enabled and find_spec("tensorboard"):
        yield TensorBoardSink(folder, settings.tensorboard)


def missing_extras(settings: Logger) -> Iterator[str]:
    """Yields a warning for each tracker that is turned on and not installed."""
    for package, enabled in {"wandb": settings.wandb_enabled, "tensorboard": settings.tensorboard_enabled}.items():
        if enabled and not find_spec(package):
            yield (
                f"logger.{package}_enabled needs the package {package}, which the extra winnow-rl[{package}] installs. "
                "Afterwards `winnow deliver RUN` sends what it has missed."
            )


def send_to_extras(folder: RunFolder) -> list[str]:
    """Sends a run that has ended to its trackers beside MLflow, and returns what went wrong."""
    stored = Logger.model_validate(folder.settings["logger"])
    if not (stored.wandb_enabled or stored.tensorboard_enabled):
        return []
    settings = load_recipe(folder.settings).logger  # This fills in the variables that the stored settings refer to.
    problems = list(missing_extras(settings))
    if settings.wandb_enabled and (unset := REFERENCE.search(settings.wandb.model_dump_json())):
        problems.append(f"W&B got nothing, because logger.wandb needs the variable {unset[1]}.")
        settings = settings.model_copy(update={"wandb_enabled": False})
    for sink in extra_sinks(folder, settings):
        try:
            sink.send(folder.status)
        except Exception as error:
            problems.append(sink.explain(error))
    return problems
