"""Finds a run's folder for the commands that read one."""

import re
from pathlib import Path

from rl_core.errors import BadInput
from rl_core.store.folder import NoSuchRun, RunFolder, find_run
from tasks.tracking.description import FOLDER_TAG, HOST_TAG
from tasks.tracking.mlflow_client import connect, explain_failure, tracking_uri


def locate_run(name: str) -> RunFolder:
    """Returns the folder of the named run. If no local run matches and the name is an MLflow id, it asks MLflow."""
    try:
        return find_run(name)
    except NoSuchRun as missing:
        if not re.fullmatch("[0-9a-f]{32}", name):
            raise
        try:
            tags = connect(tracking_uri()).get_run(name).data.tags
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise BadInput(f"{missing} {explain_failure(error)}") from None
            tags = {}
        if FOLDER_TAG not in tags:
            raise BadInput(f"{missing} MLflow knows no Winnow run with that id either.") from None
    folder = tags[FOLDER_TAG]
    host = tags[HOST_TAG]
    if (Path(folder) / "manifest.json").exists():
        return find_run(folder)
    raise BadInput(f"The folder of the MLflow run {name} is not here. It was written to {folder} on the host {host}.")
