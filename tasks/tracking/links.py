"""Reads a run's `mlflow.json`, which may be damaged. MLflow can find the run again by its tag."""

from rl_core.store.folder import RunFolder
from rl_core.store.manifest import MlflowLink


def readable_link(folder: RunFolder) -> MlflowLink | None:
    """Returns the run's link, or None if it has none that can be read."""
    try:
        return folder.mlflow
    except ValueError:
        return None


def link_damage(folder: RunFolder) -> str | None:
    """Returns a message that names the run, if its link cannot be read."""
    try:
        _ = folder.mlflow
    except ValueError:
        name = folder.path.name
        return f"The mlflow.json of the run {name} cannot be read. `winnow deliver {name}` writes it anew."
    return None
